"""Does a batch change an answer, and what does it cost each reader in waiting?"""

import random
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.lab.stored import Conditions, Stored, Table


@dataclass(frozen=True, repr=False)
class BatchStudy(Stored):
    runs: Table  # the first is the prompt alone, with which the others are compared
    drift: Table


def compare_batches(
    engine: InferenceEngine, prompt: str, sizes: Iterable[int] = (2, 8, 64), *, new_tokens: int = 32, seed: int = 0
) -> BatchStudy:
    """Sample one seeded prompt alone, in batches of these sizes, and last from its cached prefix."""
    sizes = sorted({whole("A batch size", size, 2, engine.status().max_num_seqs) for size in sizes})
    new_tokens, tokens = whole("new_tokens", new_tokens, 4), engine.runtime.parser.prompt_ids(prompt)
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
