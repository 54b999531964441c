"""The study of drafts counts what the engine did, and its figures show those counts."""

import json
from dataclasses import replace

import matplotlib.pyplot as plt
import pytest

from qwlab import Config, ConfigError, EngineError, InferenceEngine, RequestError
from qwlab.engine.drafts import Drafter
from qwlab.lab import drafting, plots
from qwlab.lab.bench import Benchmark
from qwlab.lab.drafting import DraftStudy, code_prompts, compare_drafts, draft_kinds
from tests.support.paths import DATA

FEATURES = DATA / "benchmarks" / "qwen3.5-35b-features.json"
MINIATURE = Config(env_file=False, model_path=DATA / "miniature", device="cpu")


def test_the_prompts_come_from_files_that_the_miniature_never_read():
    held_out = json.loads((DATA / "miniature" / "provenance.json").read_text())["held_out"]["files"]
    assert set(drafting.HELD_OUT) <= set(held_out)
    assert [len(prompt) for prompt in set(code_prompts(300))] == [300] * len(drafting.HELD_OUT)


def test_scripted_drafts_are_counted_by_position(engine, monkeypatch):
    prompt = engine.tokenizer.encode("Hi")
    tokens = prompt + engine.complete(prompt, max_new_tokens=20, temperature=0, ignore_eos=True).tokens
    turns = iter([3, None, 0, None, 1, None, 2, None, 3])  # right drafts; a plain step between lets the host catch up

    def propose(self, known, position):
        if (right := next(turns, None)) is not None:
            return [tokens[position + 1 + index] ^ (index >= right) for index in range(3)]

    monkeypatch.setattr(Drafter, "propose", propose)
    study = compare_drafts(engine.config, ["Hi"], new_tokens=18)
    off, greedy, _, sampled = study.runs
    assert (off["tokens_a_step"], off["rounds"], sampled["tokens_a_round"]) == (1, 0, None)
    # The last round has room for three tokens only, so it is left out.
    assert list(greedy.values())[:-1] == ["greedy", "ngram", 1, 17 / 9, 4, 2.5, 0.75, 0.5, 0.25]
    assert [list(line.get_ydata()) for line in plots.plot_acceptance(study).lines] == [[0.75, 0.5, 0.25]]


def test_the_miniature_gives_the_same_replies_with_every_kind(tmp_path):
    study = compare_drafts(MINIATURE, code_prompts(200)[:1], new_tokens=24)
    assert [(run["drafts"], run["same_replies"]) for run in study.runs] == [("off", 1), ("ngram", 1), ("mtp", 1)] * 2
    assert study.runs[2]["tokens_a_step"] > 1 and repr(study).startswith("miniature")
    study.save(tmp_path / "study.json")
    assert repr(DraftStudy.load(tmp_path / "study.json")) == repr(study)


def test_a_changed_reply_is_not_counted_as_the_same(engine, monkeypatch):
    complete = InferenceEngine.complete

    def biased(self, prompt, **options):
        return complete(self, prompt, logit_bias={7: 100 * (self.config.speculation != "off")}, **options)

    monkeypatch.setattr(InferenceEngine, "complete", biased)
    runs = compare_drafts(engine.config, ["Hi"], new_tokens=16).runs
    assert [run["same_replies"] for run in runs] == [1, 0, 1, 0]
    assert (runs[1]["repeated"], runs[2]["repeated"]) == (0.5, 0)


def test_bad_input_is_refused(engine):
    assert draft_kinds(engine.config) == ["ngram"]
    for prompts in ("one string", []):
        with pytest.raises(RequestError, match="list of one or more"):
            compare_drafts(engine.config, prompts)
    with pytest.raises(RequestError, match="leaves room for"):
        compare_drafts(engine.config.replace(max_sequence_length=16), ["Hello there"])
    with pytest.raises(ConfigError, match="Expected a Config"):
        compare_drafts(engine)
    engine.complete("Hi", max_new_tokens=1)
    with pytest.raises(EngineError, match="no decoding step"):
        plots.plot_rounds(engine)


def test_the_bars_of_the_rounds_add_up_to_the_reply():
    with InferenceEngine(MINIATURE.replace(speculation="mtp", draft_vocab_size=1)) as engine:
        engine.complete("def read(self", max_new_tokens=16, temperature=0, ignore_eos=True)
        rounds, plain = plots.plot_rounds(engine).containers
    assert sum(rounds.datavalues) + sum(plain.datavalues) == 15
    assert rounds[0].get_x() < plain[-1].get_x()
    plt.close("all")


def test_the_payoff_calls_its_line_assumed_and_crosses_at_the_ratio_of_the_times():
    rows = [
        {"case": "c, always drafting", "round_ms": 4, "tokens_a_round": 1, "decode_tokens_per_s": 250},
        {"case": "c, never drafting", "decode_tokens_per_s": 400},
    ]
    benchmark = replace(Benchmark.load(FEATURES), rows=rows)
    assumed, _, _, even = plots.plot_payoff(benchmark, "c").lines
    assert assumed.get_label().startswith("assumed") and list(assumed.get_ydata()) == [250, 1000]
    assert even.get_xdata()[0] == 1.6
    with pytest.raises(ConfigError, match="needs the rows"):
        plots.plot_payoff(benchmark)
    plt.close("all")
