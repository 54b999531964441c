"""The pool under load: a crowd that overfills it, and a recording of what followed."""

import random
from dataclasses import dataclass
from typing import Any

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import BudgetError, EngineError
from qwlab.lab.footprint import Footprint, Gauge
from qwlab.lab.stored import Conditions, Stored, Table

__all__ = ["Footprint", "Gauge", "Recording", "crowd"]

MOST_AT_ONCE = 48


@dataclass(frozen=True, repr=False)
class Recording(Stored):
    """An engine's trace and the division of its first device's memory. Times start at the first step."""

    budget_bytes: int | None
    parts: dict[str, int]
    pages: int
    high_watermark: float
    low_watermark: float
    steps: Table
    events: Table

    @classmethod
    def of(cls, engine: "InferenceEngine | Recording") -> "Recording":
        if isinstance(engine, Recording):
            return engine
        memory, steps = engine.memory(), engine.trace.records()
        events, device = [event._asdict() for event in list(engine.trace.events)], memory.devices[0]
        start = steps[0]["time_s"] - steps[0]["step_ms"] / 1000 if steps else 0
        steps, events = ([row | {"time_s": row["time_s"] - start} for row in rows] for rows in (steps, events))
        marks = memory.high_watermark, memory.low_watermark
        return cls(Conditions.of(engine), device.budget_bytes, device.parts, device.pages, *marks, steps, events)

    def headline(self) -> str:
        return f"{len(self.steps):,} steps of {self.conditions.line}."

    def records(self) -> Table:
        return self.steps

    def some_steps(self) -> Any:
        """As `to_frame`, but refuses an empty trace."""
        if not self.steps:
            raise EngineError("The trace is empty, so there is nothing to plot. Generate something first.")
        return self.to_frame()

    def shown(self) -> Table:
        kinds = [event["kind"] for event in self.events]
        return [{"event": kind, "times": kinds.count(kind)} for kind in dict.fromkeys(kinds)]


def crowd(engine: InferenceEngine, seed: int | None = None) -> Table:
    """Items for `engine.batch`: random prompts that fill the pool one and a half times, with replies that overfill it.

    With a seed they are the same each time, and so hit the prefix cache from the second time on.
    """
    status, page_size, draw = engine.status(), engine.config.block_size, random.Random(seed)
    pool = engine.memory().devices[0].pages * page_size
    at_once = min(MOST_AT_ONCE, status.max_num_seqs * 3 // 4, pool // (8 * page_size))
    prompt = pool // max(at_once, 1)
    reply = max(prompt // 12, 3 * page_size)
    if at_once < 2 or (prompt + reply) * 5 // 4 > status.max_sequence_length:
        raise BudgetError(
            f"No crowd fills a pool of {pool:,} tokens with {status.max_num_seqs} sequences of up to "
            f"{status.max_sequence_length:,}. Set NUM_GPU_BLOCKS=128 and MAX_NUM_SEQS=16, for example."
        )
    ids = range(engine.model.spec.vocab_size)
    return [
        {
            "prompt": draw.choices(ids, k=int(prompt * draw.uniform(0.75, 1.25))),
            "max_new_tokens": int(reply * draw.uniform(0.75, 1.25)),
            "ignore_eos": True,
        }
        for _ in range(at_once * 3 // 2)
    ]
