"""The profiler, the recordings and the studies measure what they say, and their figures show it."""

import json
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

from qwlab import BudgetError, Config, ConfigError, EngineError, InferenceEngine, RequestError, plan
from qwlab.engine.planning import plan_for
from qwlab.lab import plots, record
from qwlab.lab.bench import Benchmark, run_bench
from qwlab.lab.check import run_check
from qwlab.lab.context import ContextProfile, profile_context
from qwlab.lab.drafting import compare_drafts
from qwlab.lab.frames import replies_frame, tokens_frame
from qwlab.lab.inside import compare_experts, find_directions, sweep_patching, sweep_steering
from qwlab.lab.plots.canvas import memory_parts
from qwlab.lab.ranks import answer, compare_answers
from qwlab.lab.stored import Conditions
from qwlab.lab.studies import compare_batches, find_fact
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.lab.thinking import ThinkingStudy
from qwlab.lab.tiny import reference_model
from qwlab.lab.twins import SideBySide, swap_each, write_small_model
from qwlab.lab.watermarks import Footprint, Recording, crowd
from qwlab.ops import TORCH
from tests.lab.conftest import HOSTILE, HOSTILE_ID
from tests.lab.test_drafting import FEATURES
from tests.lab.test_thinking import TRIALS
from tests.support.paths import DATA

KINDS = {"context": ContextProfile, "watermarks": Recording, "footprint": Footprint}


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEVICE", "cpu")
        patch.setattr("sys.argv", ["record", str(tiny), str(folder), "--lengths", "100", "1100"])
        record.main()
    return folder


def load(folder, name):
    return KINDS[name].load(folder / f"{name}.json")


def scaled(ops, name, factor):
    return replace(ops, name="scaled", **{name: lambda *args: getattr(ops, name)(*args) * factor})


def test_a_recording_names_its_source_and_crosses_the_watermarks(recorded):
    for name in KINDS:
        conditions = load(recorded, name).conditions
        assert (conditions.model, conditions.weights) == ("a$$b", "random") and "CPU" in conditions.machine
    assert {"high_watermark", "preempt", "low_watermark"} <= {e["kind"] for e in load(recorded, "watermarks").events}
    assert load(recorded, "context").lengths[-1]["reused_tokens"] == (1100 - 256) // 16 * 16  # its snapshot
    assert load(recorded, "footprint").stages[-1]["stage"] == "closed"


def test_a_file_is_saved_as_it_was_loaded(recorded, tmp_path):
    for name in KINDS:
        load(recorded, name).save(tmp_path / "copy")
        assert (tmp_path / "copy").read_text() == (recorded / f"{name}.json").read_text()
    with pytest.raises(ConfigError, match="Cannot write"):
        load(recorded, "context").save(tmp_path / "absent" / "copy")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.replace('"version": 2', '"version": 3'), "later qwlab"),
        (lambda text: text.replace("ContextProfile", "Recording"), "holds a Recording"),
        (lambda text: text[:500], "cannot be read"),
        (lambda text: text.replace('"chunks"', '"other"'), "cannot be read"),
        (lambda text: json.dumps([text]), "cannot be read"),
    ],
)
def test_a_wrong_file_is_refused(recorded, tmp_path, spoil, cause):
    (tmp_path / "context.json").write_text(spoil((recorded / "context.json").read_text()))
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, "context")


def test_a_profile_counts_every_token_and_leaves_the_engine_as_it_was(engine):
    before = engine.complete([1, 2, 3], temperature=0, max_new_tokens=8).tokens
    profile = profile_context(engine, [300, 64])
    assert [(row["length"], row["context"], row["tokens"]) for row in profile.chunks] == [
        (64, 64, 64), (300, 128, 128), (300, 256, 128), (300, 300, 44),
    ]  # fmt: skip
    ops = profile.by_op()
    assert (ops.calls["attention", "attend"], ops.calls["experts", "experts"]) == (3, 6)
    assert ops.ms.sum() < sum(step.step_ms for step in list(engine.trace.steps)[-3:])
    # Two products, of a multiplication and an addition, for 4 heads of 32 and each pair of a query and an earlier key.
    assert ops.limit_ms["attention", "attend"] >= 0.999 * 1000 * 4 * 4 * 32 * (300 * 301 / 2) / profile.flops
    assert list(profile.by_layer().index) == [128, 256, 300]
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in engine.model.modules())
    assert engine.complete([1, 2, 3], temperature=0, max_new_tokens=8).tokens == before


@pytest.mark.parametrize("lengths", [[], 512, "512", [512.5], [3], [64, 5000]])
def test_bad_lengths_are_refused_before_anything_runs(engine, lengths):
    with pytest.raises((RequestError, BudgetError)):
        profile_context(engine, lengths)
    assert engine.trace.count("step") == 0


def test_a_pool_that_no_crowd_can_fill_says_what_to_set(tiny):
    with InferenceEngine(Config(env_file=False, model_path=tiny, device="cpu", max_num_seqs=1)) as engine:
        with pytest.raises(BudgetError, match="MAX_NUM_SEQS"):
            crowd(engine)


def test_a_planted_fact_is_scored_as_transformers_scores_it(engine, tiny):
    recall = find_fact(engine, [20], [0, 1], fact="XY", question="?", answer="ab")
    filler = (Path(plots.__file__).parents[1] / "check_text.txt").read_bytes()[:15]
    for text, trial in zip((b"XY" + filler, filler + b"XY"), recall.trials, strict=True):
        with torch.no_grad():
            logprobs = reference_model(tiny)(torch.tensor([[*text, *b"?ab"]])).logits[0].log_softmax(-1)
        assert trial["logprob"] == pytest.approx(float(logprobs[-3, ord("a")] + logprobs[-2, ord("b")]), abs=1e-4)


def test_the_batch_study_finds_a_change_only_where_there_is_one(engine, monkeypatch):
    study = compare_batches(engine, "a" * 40, [2, 5], new_tokens=8)
    assert [run["run"] for run in study.runs] == ["alone", "batch of 2", "batch of 5", "32 tokens cached"]
    assert {run["first_changed"] for run in study.runs} == {None} and max(r["difference"] for r in study.drift) < 1e-4
    assert max(step.rows for step in engine.trace.steps) == 5

    def attend(q, *args):
        return TORCH.attend(q, *args) * (100 if len(q) == 5 else 1)

    monkeypatch.setattr(engine.runtime.worker, "ops", replace(TORCH, attend=attend))
    study = compare_batches(engine, "b" * 40, [2, 5], new_tokens=8)
    assert [run["first_changed"] is None for run in study.runs] == [True, True, False, True]
    assert [line.get_marker() for line in plots.plot_drift(study).lines].count("X") == 1


def test_swapping_ops_singles_out_a_wrong_one(engine, monkeypatch):
    with pytest.raises(ConfigError, match="KERNELS=triton"):
        swap_each(engine)
    monkeypatch.setattr(engine.runtime.worker, "ops", scaled(TORCH, "attend", 1.1))
    assert [swap["op"] for swap in swap_each(engine).swaps if swap["difference"] > 0] == ["attend", "all"]
    assert "-&gt; Tensor" in SideBySide(TORCH.attend)._repr_html_()


@pytest.mark.kernels
def test_each_kernel_can_stand_in_for_its_twin_alone(tmp_path):
    pytest.importorskip("triton")
    config = Config(env_file=False, model_path=write_small_model(tmp_path), kernels="triton", max_num_seqs=2)
    with InferenceEngine(config) as engine:
        twins = swap_each(engine, tokens=5)
    assert twins.to_frame().difference.max() < (0.25 if torch.cuda.is_available() else 1e-4), twins


def test_replies_become_frames(engine):
    reply = engine.complete("Hi", max_new_tokens=2, logprobs=3, logit_bias={HOSTILE_ID: 100})
    assert list(tokens_frame(engine, reply).text) == [HOSTILE] * 2
    assert replies_frame({"one": reply}).loc["one", ["prompt_tokens", "new_tokens"]].tolist() == [2, 2]
    with pytest.raises(RequestError, match="logprobs="):
        tokens_frame(engine, engine.complete("Hi", max_new_tokens=1))
    with pytest.raises(RequestError, match="list of Completions"):
        replies_frame(reply)


def test_every_figure_can_be_drawn_and_names_its_model_and_machine(engine, tiny, recorded, monkeypatch):
    reply = engine.complete("Hi", max_new_tokens=3, logprobs=0, logit_bias={HOSTILE_ID: 100})
    study, profile = compare_batches(engine, "Hi", [2], new_tokens=4), load(recorded, "context")
    directions = find_directions(engine, ["ab", "cb"], ["x", "y"])
    arguments = {
        **dict.fromkeys(["experts", "masking"], [compare_experts(engine, {"$$": "abcd", "b": "1234"}, "$$", [0.5])]),
        "directions": [directions],
        "patching": [sweep_patching(engine, "ab", "cb", "x", "y")],
        "sweep": [sweep_steering(engine, "Hi", directions, 0, [0, 1], samples=1, new_tokens=2)],
        "reading": [engine, engine.complete([HOSTILE_ID], max_new_tokens=0, probes="lens").probes["lens"]],
        **dict.fromkeys(["latency", "batching", "memory", "pool"], [load(recorded, "watermarks")]),
        **dict.fromkeys(["first_token", "chunks", "ops"], [profile]),
        **dict.fromkeys(["gaps", "drift"], [study]),
        "footprint": [load(recorded, "footprint")],
        "plan": [plan(engine.config), "a$$b"],
        "replies": [engine, {"$$": reply}],
        "tokens": [engine, reply],
        "recall": [find_fact(engine, [120])],
        "check": [engine, run_check(engine, tokens=16)],
        "bench": [run_bench(engine.config, cases=["1x8+2"], repeats=1)],
        "acceptance": [compare_drafts(engine.config, ["ababab"], new_tokens=16)],
        "thinking": [ThinkingStudy(Conditions.of(engine), 0, TRIALS)],
        "agreement": [compare_answers(answer(engine, ["Hi"], 2), engine)],
        **dict.fromkeys(["ranks", "rounds"], [engine]),
    }
    arguments["payoff"] = [replace(Benchmark.load(FEATURES), conditions=Conditions.of(engine)), "1x1024+256"]
    monkeypatch.setattr(engine.runtime.worker, "ops", scaled(TORCH, "attend", 1))
    with InferenceEngine(engine.config.replace(expert_offload="on")) as offloading:
        offloading.complete("Hi", max_new_tokens=3)
        arguments["expert_cache"] = [Recording.of(offloading)]
    arguments["twins"] = [swap_each(engine)]
    elsewhere = ["picture"]  # it needs a vision tower, which test_pictures.py has
    assert sorted(f"plot_{name}" for name in [*arguments, *elsewhere]) == plots.__all__
    for name, given in arguments.items():
        figure, ax = plt.subplots()
        assert getattr(plots, f"plot_{name}")(*given, ax) is ax
        figure.canvas.draw()
        model, machine = ax.texts[0].get_text().split("\n")
        assert model.startswith("a$$b") and (name == "plan" or "(random weights)" in model)
        assert machine in (Conditions.of(engine).machine, "Computed, on no device")
        plt.close(figure)


def test_every_op_has_a_row_with_a_name_of_its_own():
    ax = plots.plot_ops(ContextProfile.load(DATA / "h100" / "context.json"))
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert len(set(names)) == len(names) and "delta: linear 2,048 x 4,096" in names


def test_the_figures_show_what_was_recorded(engine):
    with pytest.raises(EngineError, match="Generate something first"):
        plots.plot_latency(engine)
    engine.batch([letter * 20 for letter in "abc"], max_new_tokens=4, ignore_eos=True, progress=False)
    times = [step.step_ms for step in engine.trace.steps]
    assert [list(line.get_ydata()) for line in plots.plot_latency(engine).lines] == [times[:1], times[1:]]
    together = plots.plot_batching(engine).lines[0].get_xydata().tolist()
    assert together == [[3, pytest.approx(3000 / sorted(times[1:])[1])]]
    drawn = sum(bar.get_width() for bar in plots.plot_memory(engine).patches)
    assert drawn * 2**20 == pytest.approx(engine.memory().total_bytes)
    assert plots.plot_pool(engine).patches[0].get_data().values.tolist() == [6] * 4

    engine.batch(crowd(engine, seed=0), progress=False)
    high, low, preemptions, *_ = plots.plot_pool(engine).lines
    assert (high.get_ydata()[0], low.get_ydata()[0]) == (64 * 0.95, 64 * 0.85)
    assert len(preemptions.get_xdata()) == engine.trace.count("preempt") > 0


def test_a_model_in_another_process_is_profiled_without_its_ops(engine):
    with InferenceEngine(engine.config.replace(worker_process=True)) as remote:
        profile = profile_context(remote, [64])
        with pytest.raises(ConfigError, match="WORKER_PROCESS=off"):
            swap_each(remote)
    assert [row["length"] for row in profile.lengths] == [64] and profile.ops == []
    with pytest.raises(RequestError, match="WORKER_PROCESS=off"):
        profile.by_op()


def test_each_part_of_memory_has_a_colour_of_its_own():
    model = preset_metadata("Qwen3.5-35B-A3B-GPTQ-Int4")
    plans = [plan_for(Config(device="cuda", max_gpu_memory_gb=gib, env_file=False), model) for gib in (16, 48)]
    parts = plans[0].parts | plans[1].parts | {"adapters": 1, "encoders": 1}
    assert len({colour for _, colour, _ in memory_parts(parts)}) == len(parts) > 11
