"""What the engine asks of whoever holds the tensors: a `DeviceWorker` in this process, or a `RankGroup` of several."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from qwlab.loader.lora import Pairs
from qwlab.memory import MemoryPlan
from qwlab.ops import Ops
from qwlab.spec import ModelSpec
from qwlab.step import Encoder, Problem, Result, Step


class Worker(Protocol):
    """Calls come one at a time, except for `problem` and `abandon`."""

    spec: ModelSpec
    plan: MemoryPlan
    ops: Ops
    model: Any  # the torch module, if it is in this process
    on_gpu: bool
    description: str
    device_parts: dict[str, dict[str, int]]  # for each device, the bytes of each part of the plan

    @property
    def graph_count(self) -> int: ...

    def submit(self, step: Step, eager: Ops | None = None) -> Any:
        """Start a step without waiting for a GPU, and return what `collect` takes.

        With `eager`, run those ops and no graph, and let the model's hooks fire. They fire in no other step.
        """

    def collect(self, pending: Any, /) -> Result:
        """Wait for a step. Steps are collected in the order in which they were submitted."""

    def set_adapters(self, adapters: dict[int, Pairs]) -> int:
        """All of them, by slot; no step may be in flight. Returns the bytes that they take."""

    def set_encoders(self, encoders: dict[bytes, Encoder | None], adapter_bytes: int) -> int:
        """The same for the encoders of features probes, by digest. None stands for one that it has already."""

    def each(self, function: Callable[..., Any], /, *args: Any) -> list[Any]:
        """`function(worker, *args)` for each rank's `DeviceWorker`; no step may be in flight."""

    def hooks(self) -> tuple[Hashable, ...]:
        """Identifies the torch hooks that are registered on the model."""

    def weight_edits(self) -> int:
        """A count that rises whenever a weight is written to."""

    def problem(self) -> Problem | None:
        """Why no step can run, if that is so."""

    def abandon(self) -> None:
        """The caller will not wait much longer: make a step that is stuck fail."""

    def close(self) -> None:
        """Give back all memory."""
