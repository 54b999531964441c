"""What each op must move and compute, and the least time in which the hardware could do it."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.stored import Conditions
from qwlab.ops.linear import linear
from qwlab.ops.moe import route
from qwlab.ops.weights import named_tensors
from qwlab.step import CHUNK


class Limits(NamedTuple):
    """The rates that a plain copy and a large matrix product reach."""

    bytes_per_s: float
    flops: float

    @classmethod
    def of(cls, engine: InferenceEngine) -> "Limits":
        """Stored for an H100 with HBM3, and measured on the spot elsewhere."""
        if "H100 80GB HBM3" in Conditions.of(engine).machine:
            return cls(3.0e12, 798e12)
        like = engine.model.embedding
        side = 4096 if like.is_cuda else 512
        matrix, source = torch.randn(side, side, dtype=like.dtype, device=like.device), like.new_zeros(2**25)
        target = torch.empty_like(source)

        def best_s(work: Callable[[], object], runs: int) -> float:
            timers = [timed(work, like.device)[1] for _ in range(runs)]
            return min(read_ms() for read_ms in timers) / 1000

        copy_s, product_s = best_s(lambda: target.copy_(source), 8), best_s(lambda: matrix @ matrix.T, 64)
        return cls(2 * source.nbytes / copy_s, 2 * side**3 / product_s)

    def ms(self, size_bytes: int, operations: int) -> float:
        return 1000 * max(size_bytes / self.bytes_per_s, operations / self.flops)


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], float]]:
    """The work's result, and a function that gives its milliseconds. On a GPU only that function waits for it."""
    start = _mark(device)
    result = work()
    end = _mark(device)

    def read_ms() -> float:
        if device.type != "cuda":
            return (end - start) * 1000
        end.synchronize()
        return float(start.elapsed_time(end))

    return result, read_ms


def _mark(device: torch.device) -> Any:
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
    if device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def _size(weights: object) -> int:
    return sum(tensor.nbytes for _, tensor in named_tensors(weights))


def cost_of(name: str, x: Tensor, *args: Any) -> tuple[str, int, int]:
    """A label, the bytes of weights and caches that a call must move, and its operations on the matrix units."""
    if name == "linear":
        n, k = args[0].outputs, args[0].parts[0].shape[1]
        return f"linear {n:,} x {k:,}", _size(args[0]), 2 * len(x) * n * k
    if name == "moe":
        weights, spec = args
        used = len(route(linear(x, weights.inputs, norm=weights.norm), spec)[0].unique())
        routed = _size((weights.gate, weights.up, weights.down)) * used // spec.count
        widths = 3 * (spec.picks * spec.width + spec.shared_width) + spec.count
        return "experts", routed + _size((weights.inputs, weights.shared_down)), 2 * x.numel() * widths
    if name == "attend":
        _, pages, batch = args
        keys = sum(row.position + row.tokens.stop - row.tokens.start for row in batch.rows)
        return name, 2 * keys * pages.keys[0, 0].nbytes, 4 * x[0].numel() * int((batch.positions + 1).sum())
    if name in ("delta_step", "delta_defer", "delta_scan"):
        _, spec, slots, batch, _ = args
        each = 6 * spec.key_dim * spec.value_dim + 4 * CHUNK * (spec.key_dim + spec.value_dim)
        passes = 1 if name == "delta_defer" else 2
        return name, passes * len(batch.rows) * slots.states[0].nbytes, len(x) * spec.value_heads * each
    return name, x.nbytes, 0
