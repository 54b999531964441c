"""The memory plan against what the device really holds."""

import gc
from dataclasses import dataclass

import torch

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import plan
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.report import GIB
from qwlab.worker.device import choose_device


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
