"""Two small experiments: can a model find a fact in a long text, and does a batch change its answer?"""

import itertools
import random
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.options import real, whole
from qwlab.engine.replies import Completion
from qwlab.errors import RequestError
from qwlab.lab.check import bundled_text
from qwlab.lab.stored import Conditions, Stored, Table

__all__ = ["BatchStudy", "Recall", "compare_batches", "find_fact", "sample_text"]


def sample_text(engine: InferenceEngine, tokens: int) -> str:
    """About this many tokens of plain English: the bundled text, over and over."""
    return engine.tokenizer.decode(_filler(engine, whole("tokens", tokens, 1)))


def _filler(engine: InferenceEngine, tokens: int) -> list[int]:
    text = bundled_text() + "\n"
    return list(itertools.islice(itertools.cycle(engine.tokenizer.encode(text, add_special_tokens=False)), tokens))


@dataclass(frozen=True, repr=False)
class Recall(Stored):
    control: float  # the answer's log-probability in the shortest text, with no fact in it
    trials: Table

    def headline(self) -> str:
        return f"{self.conditions.line}.\nWith no fact in the text, the answer's log-probability is {self.control:.2f}."

    def records(self) -> Table:
        return self.trials


def find_fact(
    engine: InferenceEngine,
    lengths: Iterable[int],
    depths: Iterable[float] = (0, 0.5, 1),
    *,
    fact: str = " The key to the attic is kept in the green teapot. ",
    question: str = "\n\nThe key to the attic is kept in the",
    answer: str = " green teapot",
) -> Recall:
    """Plant `fact` at each depth (0 is the start) of a text of each length, and score `answer` after `question`."""
    planted, asked, wanted = (engine.tokenizer.encode(s, add_special_tokens=False) for s in (fact, question, answer))
    extra = len(planted) + len(asked) + len(wanted)
    lengths = sorted({whole("A length", length, extra + 1) for length in lengths})
    depths = sorted({real("A depth", depth, 0, 1) for depth in depths})
    if not (lengths and depths and wanted):
        raise RequestError("find_fact needs a length, a depth and an answer.")
    engine._ready().check_length(lengths[-1], 0)

    def score(text: list[int]) -> float:
        return float(engine.score(text + asked + wanted)[-len(wanted) :].sum())

    trials = []
    for length, depth in itertools.product(lengths, depths):
        text = _filler(engine, length - extra)
        cut = round(depth * len(text))
        trials.append({"length": length, "depth": depth, "logprob": score(text[:cut] + planted + text[cut:])})
    return Recall(Conditions.of(engine), score(_filler(engine, lengths[0] - extra)), trials)


@dataclass(frozen=True, repr=False)
class BatchStudy(Stored):
    runs: Table  # the first is the prompt alone, with which the others are compared
    drift: Table

    def records(self) -> Table:
        return self.runs


def compare_batches(
    engine: InferenceEngine, prompt: str, sizes: Iterable[int] = (2, 8, 64), *, new_tokens: int = 32, seed: int = 0
) -> BatchStudy:
    """Sample one seeded prompt alone, in batches of these sizes, and last from its cached prefix."""
    sizes = sorted({whole("A batch size", size, 2, engine.status().max_num_seqs) for size in sizes})
    new_tokens, tokens = whole("new_tokens", new_tokens, 4), engine._ready().prompt_ids(prompt)
    options = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 1.0, "seed": seed, "logprobs": 0}
    draw, ids = random.Random(seed), range(engine.model.spec.vocab_size)

    def among(others: int) -> tuple[Completion, dict[str, float | None]]:
        with ExitStack() as stack:
            longer = options | {"max_new_tokens": new_tokens + len(tokens)}  # so that they stay to its end
            company = [stack.enter_context(engine.stream(draw.choices(ids, k=8), **longer)) for _ in range(others)]
            # Scoring the prompt keeps the prefix cache from answering for it.
            stream = stack.enter_context(engine.stream(tokens, prompt_logprobs=True, **options))
            times = [time.perf_counter() for piece in stream for _ in piece.tokens]
            gaps = np.diff(times) * 1000
            return stream.completion, {
                "tokens_per_s": (1 + len(company)) * 1000 / float(gaps.mean()),
                "median_gap_ms": float(np.median(gaps)),
                "p99_gap_ms": float(np.percentile(gaps, 99)),
            }

    results = {"alone": among(0)} | {f"batch of {size}": among(size - 1) for size in sizes}
    alone, speed = results["alone"]
    if (cached := engine.complete(tokens, **options)).cached_tokens:
        results[f"{cached.cached_tokens} tokens cached"] = cached, dict.fromkeys(speed)
    runs, drift = [], []
    for name, (reply, speed) in results.items():
        changed = first_changed(alone.tokens, reply.tokens)
        runs.append({"run": name, **speed, "first_changed": changed})
        differences = np.abs(np.subtract(reply.logprobs or [], alone.logprobs or []))[:changed].tolist()
        drift += [{"run": name, "token": index, "difference": value} for index, value in enumerate(differences)]
    return BatchStudy(Conditions.of(engine), runs, drift)


def first_changed(tokens: list[int], others: list[int]) -> int | None:
    """The index of the first of `tokens` that `others` lacks in its place."""
    return next((index for index, token in enumerate(tokens) if others[index : index + 1] != [token]), None)
