"""The memory view, the planner and the profiler in the kernel, and what all widgets share."""

import gc
import json
import re
import time
import weakref

import pytest

from qwlab import Config, ConfigError, EngineError, InferenceEngine, RequestError, plan
from qwlab.lab import plots
from qwlab.lab.context import ContextProfile, profile_context
from qwlab.lab.watermarks import crowd
from tests.support.engines import MINIATURE
from tests.support.paths import DATA


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_memory_view_shows_what_the_trace_holds(widgets, engine):
    view = widgets.MemoryView(engine)
    engine.batch(crowd(engine, seed=0), progress=False)
    with engine.stream([1] * 40, max_new_tokens=9, ignore_eos=True) as stream:
        next(stream)
        view.close()
        (device,) = engine.memory().devices
    _, running, _, preempted, _ = zip(*view.frame["points"], strict=True)
    assert max(running) == max(step.occupancy for step in engine.trace.steps) == 1
    assert sum(preempted) == engine.trace.count("preempt") > 0
    assert (view.frame["map"].count("2"), view.frame["map"].count("1")) == (3, device.evictable_pages)
    assert sum(size for *_, size in view.frame["devices"][0]["parts"]) == device.total_bytes


def test_the_memory_views_counts_are_those_of_its_marks(widgets, engine):
    view, preemptions = widgets.MemoryView(engine), 0
    for seed in (0, 1):
        engine.trace.clear()
        engine.batch(crowd(engine, seed=seed), progress=False)
        preemptions += engine.trace.count("preempt")
        wait_for(lambda: view._step_s == engine.trace.steps[-1].time_s)
    view.close()
    assert view.frame["preempt"] == sum(point[3] for point in view.frame["points"]) == preemptions


def test_the_view_and_the_figure_show_the_expert_cache(widgets, engine):
    with InferenceEngine(Config(env_file=False, model_path=MINIATURE, device="cpu", expert_offload="on")) as small:
        small.complete("import os", max_new_tokens=12, temperature=0)
        view, steps = widgets.MemoryView(small), small.trace.to_frame()
        view.close()
        so_far = plots.plot_expert_cache(small).lines[-1].get_ydata()
    (device,), rate = view.frame["devices"], 1 - steps.experts_fetched.sum() / steps.experts_wanted.sum()
    assert 0 < rate == device["expert_hit_rate"] == so_far[-1] and f"hit rate is {rate:.0%}" in view._static()[0]
    assert device["host_bytes"] > 0 and "expert cache" in [part[0] for part in device["parts"]]
    engine.complete("Hi", max_new_tokens=1)
    with pytest.raises(EngineError, match="EXPERT_OFFLOAD=on"):
        plots.plot_expert_cache(engine)


def test_widgets_go_on_with_the_engine_that_takes_their_variable(widgets, engine, monkeypatch):
    variables = {"engine": engine}
    monkeypatch.setattr("qwlab.lab.widgets.base._variables", lambda: variables)
    chat, view = widgets.Chat(engine, max_new_tokens=3).ask("One").wait(), widgets.MemoryView(engine)
    profiler, inspector = widgets.Profiler(engine, [64]), widgets.Inspector(engine, "def f(").wait()
    engine.close()
    wait_for(lambda: view.frame.get("closed"))
    assert "is closed" in profiler.run().wait().progress["status"]
    with InferenceEngine(Config(env_file=False, model_path=MINIATURE, device="cpu")) as variables["engine"]:
        with pytest.raises(RequestError, match="miniature is loaded"):
            chat.branch(0, "x")
        assert len(chat.ask("Two").wait().replies) == 2 and [turn["plain"] for turn in chat.turns] == [True, False]
        assert profiler.latest().conditions.model == "miniature"
        assert len(inspector.select(0).wait().grid["cells"]) == 4
        wait_for(lambda: not view.frame.get("closed") and view.source.startswith("miniature"))
    engine.initialize()


def test_the_planner_opens_on_the_plan_of_the_settings(widgets, tmp_path):
    from qwlab.lab.synthetic.presets import PRESETS

    (tmp_path / "config.json").write_text(json.dumps(PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"]))
    (tmp_path / ".env").write_text(f"MODEL_PATH={tmp_path}\nCUDA_VISIBLE_DEVICES=2,3\nNUM_GPU_BLOCKS=9000\n")
    config = Config(env_file=tmp_path / ".env")
    planner = widgets.Planner(config)
    assert planner.plan == plan(config) and planner.choices["tensor_parallel_size"] == 2
    small = {"max_gpu_memory_gb": 8, "max_num_seqs": 8, "speculation": "mtp", "expert_offload": "off"}
    for change in ({"max_sequence_length": 250_000}, small):
        planner.choices = planner.choices | change | {"max_sequence_length": change.get("max_sequence_length")}
        advised = {name.lower() for name in re.findall(r"[A-Z]+_[A-Z_]+|QUANTIZE", planner.verdict["headline"])}
        assert advised and advised - {"block_size"} <= set(planner.stops)  # which is named, but not advised


def test_the_planner_agrees_with_the_plan_of_the_published_config(widgets, real_configs):
    (folder,) = real_configs.glob("*35B-A3B-GPTQ-Int4")
    planner = widgets.Planner(Config(env_file=False, safety_margin_gb=3))
    settings = {"max_gpu_memory_gb": 32, "max_sequence_length": 250_000, "max_num_seqs": 4}
    planner.choices = planner.choices | settings
    assert planner.plan == plan(Config(env_file=False, model_path=folder, safety_margin_gb=3, **settings))
    assert planner.verdict["fits"] and "room for 1 of the 4" in planner.verdict["headline"]
    planner.choices = planner.choices | {"tensor_parallel_size": 2}
    assert planner.plan.ranks == 2


def test_the_planner_says_why_it_has_no_plan(widgets, tmp_path):
    planner = widgets.Planner(Config(env_file=False, model_path=tmp_path))
    assert planner.plan is None and f"{tmp_path} has no" in planner.verdict["headline"]
    planner.choices = planner.choices | {"model_path": "Qwen/Qwen3-0.6B", "max_sequence_length": 200_000}
    assert "only 40,960 positions" in planner.verdict["headline"]


def test_a_stopped_profile_keeps_its_finished_lengths(widgets, engine):
    profiler = widgets.Profiler(engine, [64, 900])
    profiler.observe(lambda change: change.new.get("of") == 900 and profiler.stop(), "progress")
    profiler.run().wait()
    assert profiler.progress == {"status": "Stopped."}
    assert [row["length"] for row in profiler.profile.lengths] == [64]
    assert max(step.context for step in engine.trace.steps) <= 256


def test_the_latest_profile_is_not_made_twice(widgets, engine):
    profiler = widgets.Profiler(engine, [64])
    first = profiler.run().latest()
    assert profiler.latest() is first and profiler.profiles == [first]
    assert widgets.Profiler(engine, [64]).latest().lengths[0]["length"] == 64
    with pytest.raises(EngineError, match="Give a list"):
        profiler.lengths, profiler.profile = [], None
        profiler.latest()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_profiled_cold_on_its_own_tokens(widgets, engine, tmp_path, monkeypatch, encoding):
    text, prompts, create = "café\n" * 25, [], engine.create_sequence
    (tmp_path / "my.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    monkeypatch.setattr(engine, "create_sequence", lambda prompt: create(prompts.append(list(prompt)) or prompt))
    h100 = ContextProfile.load(DATA / "h100" / "context.json")
    profiler = widgets.Profiler(engine, [64, 150], file=tmp_path / "my.txt", compare=h100)
    profile = profiler.latest()
    assert prompts[3][4:] == prompts[-1][4:] == list(text.encode())[4:]
    assert sum(chunk["tokens"] for chunk in profile.chunks) == 64 + 150
    assert [run.prompt for run in profiler.profiles] == ["random tokens", "my.txt"] and len(profiler.runs) == 2


def test_a_text_that_cannot_be_profiled_says_why(widgets, engine, tmp_path):
    for given, cause in (({"text": "short"}, "has 5 tokens"), ({"file": tmp_path / "absent"}, "Cannot read")):
        with pytest.raises(RequestError, match=cause):
            widgets.Profiler(engine, **given)
    with pytest.raises(RequestError, match="only 40 tokens"):
        profile_context(engine, [64], text="a" * 40)


def test_a_trace_has_every_step_and_op_in_slices_that_nest(tmp_path):
    profile = ContextProfile.load(DATA / "h100" / "context.json")
    profile.save_trace(tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    last, open_ends = max(event["tid"] for event in events), {}
    for event in events:
        ends = open_ends[event["tid"]] = [end for end in open_ends.get(event["tid"], []) if end > event["ts"]]
        assert not ends or event["ts"] + event["dur"] <= ends[-1]
        ends.append(event["ts"] + event["dur"])
    attend = sum(event["dur"] for event in events if event["name"] == "attend")
    assert attend == pytest.approx(1000 * profile.by_op().ms["attention", "attend"], rel=1e-4)
    assert sum(event["tid"] < last for event in events) == len(profile.chunks)


def test_closed_widgets_are_freed(widgets, engine):
    import ipywidgets

    before = set(ipywidgets.widgets.widget._instances)
    made = [widgets.Chat(engine, max_new_tokens=2).ask("Hi").wait(), widgets.MemoryView(engine)]
    made += [widgets.Planner(Config(env_file=False)), widgets.Profiler(engine), widgets.Inspector(engine, made[0])]
    references = list(map(weakref.ref, made))
    del made
    widgets.close_all()
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
    assert set(ipywidgets.widgets.widget._instances) == before


def test_a_widget_says_what_it_takes_first(widgets, engine):
    for kind in (widgets.Chat, widgets.Inspector, widgets.MemoryView, widgets.Profiler):
        with pytest.raises(RequestError, match=f"{kind.__name__} takes an InferenceEngine first, not Config"):
            kind(engine.config)
    with pytest.raises(ConfigError, match="Expected a Config, not InferenceEngine"):
        widgets.Planner(engine)
