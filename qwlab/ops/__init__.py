"""The model's operations in plain torch: the specification, the CPU path, and the oracle for `qwlab.kernels`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from torch import Tensor

from qwlab.ops import attention, delta, delta_deferred, delta_scan, likeliest, linear, lora, moe, norm, sample


@dataclass(frozen=True)
class Ops:
    """One implementation of each operation. Swap a single one with `dataclasses.replace` to corner a fault."""

    name: str
    read_cursors: Callable[..., tuple[Tensor, Tensor, Tensor]]
    rms_norm: Callable[..., Tensor]
    linear: Callable[..., Tensor]
    lora: Callable[..., Tensor]
    rotate_and_store: Callable[..., Tensor]
    attend: Callable[..., Tensor]
    delta_step: Callable[..., None]
    delta_scan: Callable[..., None]
    delta_commit: Callable[..., None]
    moe: Callable[..., Tensor]
    sample: Callable[..., None]
    compiling: Callable[[], AbstractContextManager[None]] = nullcontext  # inside, ops may compile instead of running
    # A caller's own Ops may leave these out.
    likeliest: Callable[..., Tensor] = likeliest.likeliest
    delta_defer: Callable[..., None] = delta_deferred.delta_defer
    delta_flush: Callable[..., None] = delta_deferred.delta_flush
    invariant: Callable[[str], AbstractContextManager[Any]] = nullcontext  # see kernels/launch.py

    def wrapped(self, around: Callable[..., Any]) -> "Ops":
        """Ops that each call `around(name, op, *args, **keywords)`."""
        changes: dict[str, Any] = {name: partial(around, name, getattr(self, name)) for name in OP_NAMES}
        return replace(self, **changes)


OP_NAMES = [field.name for field in fields(Ops) if field.name not in ("name", "compiling", "invariant")]


TORCH = Ops(
    "torch",
    sample.read_cursors,
    norm.rms_norm,
    linear.linear,
    lora.lora,
    attention.rotate_and_store,
    attention.attend,
    delta.delta_step,
    delta_scan.delta_scan,
    delta.delta_commit,
    moe.moe,
    sample.sample,
)
