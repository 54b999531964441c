"""The sweep of thinking budgets. No model here can reason, so right answers are scripted."""

from dataclasses import replace

import pytest

from qwlab import ConfigError, InferenceEngine, RequestError
from qwlab.lab import plots
from qwlab.lab.stored import Conditions
from qwlab.lab.thinking import ThinkingStudy, sum_questions, sweep_budgets
from tests.lab.test_drafting import MINIATURE

TRIALS = [{"budget": 9, "thinking_tokens": 4, "cut_off": n < 1, "right": n < 5} for n in range(10)]


@pytest.fixture(scope="module")
def thinker():
    """The miniature has the tags and the template of a model that thinks."""
    with InferenceEngine(MINIATURE) as engine:
        yield engine


def test_the_answers_are_what_python_makes_of_the_questions():
    questions = sum_questions(20)
    assert [eval(text.removeprefix("What is").split("?")[0]) for text in questions] == list(questions.values())
    assert len(questions) == 20


def test_thinking_is_counted_whether_the_budget_or_the_model_ends_it(thinker, monkeypatch):
    batch, [end] = thinker.batch, thinker.tokenizer.encode("</think>")
    monkeypatch.setattr(thinker, "batch", lambda items, **options: batch(items, logit_bias={65: 100}, **options))
    rows = sweep_budgets(thinker, {"1 + 1?": 2}, [5, 0]).records()
    assert [(row["budget"], row["thinking_tokens"], row["cut_off"]) for row in rows] == [(0, 0, 1), (5, 5, 1)]
    monkeypatch.setattr(thinker, "batch", lambda items, **options: batch(items, logit_bias={end: 100}, **options))
    [row] = sweep_budgets(thinker, {"1 + 1?": 2}, [5]).records()
    assert (row["thinking_tokens"], row["cut_off"]) == (0, 0)


def test_the_last_number_is_marked_and_an_interrupted_run_resumes(thinker, monkeypatch, tmp_path):
    said = {"a": "12 * 100 = **1,200**.", "b": "1200.0", "c": "1200 or 7", "d": "-1200", "e": "1200.5", "f": "no"}
    blank, asked = thinker.complete("Hi", max_new_tokens=1), []

    def batch(items, **options):
        asked.append("".join(item["messages"][0]["content"] for item in items))
        replies = [replace(blank, text=said[question]) for question in asked[-1]]
        if len(asked) == 2:
            interrupt = KeyboardInterrupt()
            interrupt.completions = replies[:4] + [replace(blank, finish_reason="abort")] * 2
            raise interrupt
        return replies

    monkeypatch.setattr(thinker, "batch", batch)
    questions, path = dict.fromkeys(said, 1200), tmp_path / "run.json"
    with pytest.raises(KeyboardInterrupt):
        sweep_budgets(thinker, questions, [0, 8], path=path)
    study = sweep_budgets(thinker, questions, [0, 8], path=path)
    assert asked == ["abcdef", "abcdef", "", "ef"]
    assert "".join(trial["question"] for trial in study.trials if trial["right"]) == "abab"
    with pytest.raises(ConfigError, match="seed 0"):
        sweep_budgets(thinker, questions, [0], path=path, seed=1)
    assert ThinkingStudy.load(path) == study


def test_the_interval_is_wilsons_and_is_drawn(engine):
    study = ThinkingStudy(Conditions.of(engine), 0, TRIALS)
    [row] = study.records()
    assert (row["low"], row["high"]) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    [[bar]] = (lines.get_segments() for lines in plots.plot_thinking(study).collections)
    assert bar.tolist() == [[4, pytest.approx(row["low"])], [4, pytest.approx(row["high"])]]


def test_a_model_that_cannot_think_is_refused(engine):
    with pytest.raises(RequestError, match="cannot think"):
        sweep_budgets(engine, {"1 + 1?": 2})
    with pytest.raises(RequestError, match="a dict from questions"):
        sweep_budgets(engine, ["1 + 1?"])
