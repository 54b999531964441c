"""What thinking buys: accuracy on checkable questions against `thinking_budget`, in a run that can be resumed."""

import os
import random
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.errors import ConfigError, EngineError, RequestError
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.text.chat import render_chat
from qwlab.text.tags import END_THINK

__all__ = ["ThinkingStudy", "can_think", "sum_questions", "sweep_budgets"]

ANSWER_TOKENS = 32  # room for a number, but not for going on thinking in the answer
Z = 1.96


def can_think(engine: InferenceEngine) -> bool:
    """Whether the chat template has a thinking block. It says nothing of how well the model uses one."""
    prompt = render_chat(engine.tokenizer, [{"role": "user", "content": "Why?"}], thinking=True)
    return prompt.thinking_open or prompt.may_think


def sum_questions(count: int = 100, seed: int = 0) -> dict[str, int]:
    """Arithmetic that takes a few steps, with the answers."""
    draw, questions = random.Random(seed), dict[str, int]()
    while len(questions) < whole("count", count, 1, 100_000):
        a, b, c, d = (draw.randrange(12, top) for top in (1000, 100, 1000, 100))
        questions[f"What is {a} * {b} + {c} * {d}? Reply with the number only."] = a * b + c * d
    return questions


@dataclass(frozen=True, repr=False)
class ThinkingStudy(Stored):
    """A row for each budget. `low` and `high` are Wilson's 95% interval of the accuracy."""

    seed: int
    trials: Table

    def records(self) -> Table:
        rows = []
        for budget in sorted({trial["budget"] for trial in self.trials}):
            trials = [trial for trial in self.trials if trial["budget"] == budget]
            means = {name: fmean(trial[name] for trial in trials) for name in ("thinking_tokens", "cut_off", "right")}
            n, p = len(trials), means.pop("right")
            spread = Z * (n * p * (1 - p) + Z**2 / 4) ** 0.5
            low, high = ((n * p + Z**2 / 2 + side * spread) / (n + Z**2) for side in (-1, 1))
            rows.append({"budget": budget, "questions": n, **means, "accuracy": p, "low": low, "high": high})
        return rows


def sweep_budgets(
    engine: InferenceEngine,
    questions: Mapping[str, int],
    budgets: Iterable[int] = (0, 64, 256, 1024, 4096),
    *,
    path: Path | str | None = None,
    seed: int = 0,
) -> ThinkingStudy:
    """Ask each question at each budget, with the checkpoint's sampling. A reply is right if its last number is.

    Finished replies are saved to `path` after each budget and on an interrupt, and a later call asks only the rest.
    If the last save fails, the error has the study as its `result`.
    """
    budgets, seed = sorted({whole("A budget", budget, 0) for budget in budgets}), whole("seed", seed, 0)
    if not (budgets and questions and isinstance(questions, Mapping)):
        raise RequestError("sweep_budgets needs a budget, and a dict from questions to whole numbers.")
    answers = {question: whole("An answer", answer, -(10**18)) for question, answer in questions.items()}
    study = ThinkingStudy(Conditions.of(engine), seed, [])
    if not can_think(engine):
        raise RequestError(f"{study.conditions.model} cannot think: its chat template has no thinking block.")
    engine.runtime.parser.check_length(budgets[-1] + ANSWER_TOKENS, 0)
    if path and os.path.exists(os.path.expanduser(path)):
        earlier = ThinkingStudy.load(path)
        if (earlier.conditions.model, earlier.seed) != (study.conditions.model, seed):
            raise ConfigError(f"{path} holds a run of {earlier.conditions.model}, seed {earlier.seed}. Name another.")
        study = earlier
    for budget in budgets:
        done = {trial["question"] for trial in study.trials if trial["budget"] == budget}
        left = {question: seed + index for index, question in enumerate(answers) if question not in done}
        items = [{"messages": [{"role": "user", "content": text}], "seed": own} for text, own in left.items()]
        replies: list[Completion] = []
        try:
            replies = engine.batch(items, thinking=True, thinking_budget=budget, max_new_tokens=budget + ANSWER_TOKENS)
        except KeyboardInterrupt as interrupt:
            replies = getattr(interrupt, "completions", [])
            raise
        finally:
            for question, reply in zip(left, replies, strict=False):
                if reply.finish_reason != "abort":
                    study.trials.append({"question": question} | _mark(engine, reply, budget, answers[question]))
            study.save_so_far(path)
        if failed := next((reply.error for reply in replies if reply.error), None):
            raise EngineError(f"A question failed at a budget of {budget:,}: {failed}")
    if path:
        study.save(path)
    return replace(study, trials=[t for t in study.trials if t["budget"] in budgets and t["question"] in answers])


def _mark(engine: InferenceEngine, reply: Completion, budget: int, answer: int) -> dict[str, int]:
    end = engine.tokenizer.encode(END_THINK, add_special_tokens=False)
    starts = range(len(reply.tokens))
    thought = next((start for start in starts if reply.tokens[start : start + len(end)] == end), len(starts))
    numbers = re.findall(r"-?\d+(?:,\d{3})*(?:\.\d+)?", reply.text)
    right = bool(numbers) and re.sub(r",|\.0+$", "", numbers[-1]) == str(answer)
    return {"budget": budget, "thinking_tokens": min(thought, budget), "cut_off": thought > budget, "right": right}
