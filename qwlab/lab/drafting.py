"""How many drafts a model accepts, read from the trace, and whether its tokens stay the same."""

import itertools
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from qwlab.checks import whole
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import find_model, require_config
from qwlab.errors import RequestError
from qwlab.lab.describe import count
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.loader.metadata import read_metadata
from qwlab.step import ROUND

__all__ = ["DraftStudy", "code_prompts", "compare_drafts", "draft_kinds"]

# Files of the standard library that the miniature was not trained on. A published model has surely read them.
HELD_OUT = (
    "calendar.py", "json/decoder.py", "asyncio/subprocess.py", "wsgiref/handlers.py", "sched.py", "glob.py",
    "modulefinder.py", "hmac.py", "bisect.py", "types.py", "ctypes/__init__.py", "importlib/_bootstrap.py",
)  # fmt: skip
SAMPLINGS: dict[str, dict[str, Any]] = {"greedy": {"temperature": 0}, "sampled": {}}
LOOP = 8  # a token counts as repeated if it ends a run of this many that the reply already has


def code_prompts(characters: int = 800) -> list[str]:
    """The text before the middle line of each held-out file of this Python's standard library."""
    characters, root = whole("characters", characters, 1), Path(sysconfig.get_path("stdlib"))
    files = [(root / name).read_text("utf-8").splitlines(keepends=True) for name in HELD_OUT]
    # The tokenizer joins a line break to the indentation after it, so a prompt must not end between them.
    return ["".join(lines[: len(lines) // 2]).rstrip()[-characters:] for lines in files]


def draft_kinds(config: Config) -> list[str]:
    """The values of SPECULATION that draft for this checkpoint, best last."""
    require_config(config)
    metadata = read_metadata(find_model(config, weights=False)[1], config.quantize)
    return ["ngram", "mtp"] if metadata.has_draft_head else ["ngram"]


@dataclass(frozen=True, repr=False)
class DraftStudy(Stored):
    """In `runs`, `draft_n` is the share of rounds that kept their first n drafts. With no round it is None."""

    prompts: int
    new_tokens: int
    runs: Table

    def headline(self) -> str:
        replies = f"{count(self.prompts, 'prompt')}, one at a time, and {self.new_tokens} new tokens for each"
        return f"{self.conditions.line}.\n{replies}, with backing off disabled."

    def shown(self) -> Table:
        return [{name.replace("_", " "): "" if v is None else v for name, v in run.items()} for run in self.runs]


def compare_drafts(
    config: Config, prompts: Iterable[str] | None = None, *, new_tokens: int = 128, seed: int = 0
) -> DraftStudy:
    """Load the model with speculation off and then with each kind of draft, and continue the same prompts.

    Each is continued greedily, and with the checkpoint's own sampling. Backing off would hide the bad stretches, so
    every step drafts that can. The prompts are `code_prompts()` unless given.
    """
    if isinstance(prompts, str) or not (prompts := code_prompts() if prompts is None else list(prompts)):
        raise RequestError("compare_drafts takes a list of one or more prompts.")
    new_tokens, seed = whole("new_tokens", new_tokens, 2 * LOOP), whole("seed", seed, 0)
    runs: Table = []
    plain: dict[str, list[list[int]]] = {}
    for kind in ["off", *draft_kinds(config)]:
        with InferenceEngine(config.replace(speculation=kind, prefix_cache=False)) as engine:
            engine.runtime.drafting = "always"
            if kind == "off":
                conditions = Conditions.of(engine)
            for sampling, options in SAMPLINGS.items():
                results = [
                    _reply(engine, prompt, new_tokens, seed=seed + index, **options)
                    for index, prompt in enumerate(prompts)
                ]
                replies, steps, rounds = (list(column) for column in zip(*results, strict=True))
                same = sum(a == b for a, b in zip(replies, plain.setdefault(sampling, replies), strict=True))
                runs.append(
                    {"sampling": sampling, "drafts": kind, "same_replies": same}
                    | {"tokens_a_step": len(prompts) * (new_tokens - 1) / sum(steps)}
                    | _acceptance(list(itertools.chain(*rounds)))
                    | {"repeated": fmean(map(_repeated, replies))}
                )
    return DraftStudy(conditions, len(prompts), new_tokens, sorted(runs, key=lambda run: run["sampling"]))


def _reply(engine: InferenceEngine, prompt: str, new_tokens: int, **options: Any) -> tuple[list[int], int, list[int]]:
    """Its tokens, its decoding steps, and the tokens of each round of three that the limit could not cut short."""
    engine.trace.clear()
    tokens = engine.complete(prompt, max_new_tokens=new_tokens, ignore_eos=True, **options).tokens
    if len(tokens) < new_tokens:
        raise RequestError(f"A prompt leaves room for {len(tokens)} of {new_tokens} new tokens. Shorten either.")
    steps = [step for step in engine.trace.steps if step.new_tokens and not step.prompt_tokens]
    starts = itertools.accumulate((step.new_tokens for step in steps), initial=1)
    pairs = zip(steps, starts, strict=False)
    whole_rounds = (step for step, start in pairs if step.drafts == ROUND - 1 and start + ROUND <= new_tokens)
    return tokens, len(steps), [step.new_tokens for step in whole_rounds]


def _acceptance(rounds: list[int]) -> dict[str, float | None]:
    kept = {f"draft_{n}": fmean(size > n for size in rounds) if rounds else None for n in range(1, ROUND)}
    return {"rounds": len(rounds), "tokens_a_round": fmean(rounds) if rounds else None} | kept


def _repeated(tokens: list[int]) -> float:
    runs = [tuple(tokens[start : start + LOOP]) for start in range(len(tokens) - LOOP + 1)]
    return (len(runs) - len(set(runs))) / len(tokens)
