"""The pool under load: a crowd that overfills it, and a recording of what followed."""

import gc
import random
from dataclasses import dataclass
from typing import Any

import torch

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import plan
from qwlab.errors import BudgetError, EngineError
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.report import GIB
from qwlab.worker.device import choose_device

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


@dataclass(frozen=True, repr=False)
class Footprint(Stored):
    """What `qwlab.plan` foresaw, and what was held at each stage."""

    measure: str
    budget_bytes: int | None
    planned: dict[str, int]
    stages: Table

    def headline(self) -> str:
        return (
            f"{self.conditions.line}.\nPlanned: {sum(self.planned.values()) / GIB:.2f} GiB. Measured, {self.measure}:"
        )

    def records(self) -> Table:
        return [row | {"GiB": row["bytes"] / GIB} for row in self.stages]


class Gauge:
    """Reads the first device's memory as the driver or the operating system counts it. Make it before loading."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine, self._device = engine, choose_device(engine.config)
        self._plan = plan(engine.config.replace(device=self._device.type))
        self._conditions: Conditions | None = None
        self._stages: Table = []
        self.note("before loading")

    def note(self, stage: str) -> None:
        if self._engine.status().state == "ready":
            self._conditions = Conditions.of(self._engine)
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            held = total - free
        else:
            import psutil

            gc.collect()
            held = psutil.Process().memory_info().rss
        self._stages.append({"stage": stage, "bytes": held})

    def footprint(self) -> Footprint:
        measure = "in use on the card" if self._device.type == "cuda" else "resident in this process"
        conditions = self._conditions or Conditions.of(self._engine)
        return Footprint(conditions, measure, self._plan.budget_bytes, dict(self._plan.parts), list(self._stages))
