"""Each op's time in an engine's eager steps, against what the hardware would allow."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.bench.profile import cost_of, limits_of
from qwlab.lab.check.layers import layers_of
from qwlab.lab.stored import Table
from qwlab.lab.twins import using


class OpClock:
    """Marks the device's own time before and after every op of the layers, and reads the marks at the end."""

    def __init__(self, engine: InferenceEngine, bytes_per_s: float, flops: float) -> None:
        self._engine, self._rates, self._device = engine, (bytes_per_s, flops), engine.model.embedding.device
        self._layer: str | None = None
        self._context = self._tokens = self._place = 0
        self._costs: dict[tuple[str, int], tuple[str, int, int]] = {}
        self._calls: dict[tuple[int, int, str, str], list[tuple[Any, Any, float]]] = defaultdict(list)

    @contextmanager
    def running(self) -> Iterator["OpClock"]:
        model, plain = self._engine.model, self._engine.runtime.worker.ops
        with ExitStack() as stack:
            stack.enter_context(
                model.blocks[0].register_forward_pre_hook(lambda _, args: self._new_chunk(len(args[0])))
            )
            for kind, layer in layers_of(self._engine).values():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, kind)))
                stack.enter_context(layer.register_forward_hook(partial(self._enter, None)))
            stack.enter_context(using(self._engine, plain.wrapped(self._time)))
            yield self

    def rows(self) -> Table:
        return [
            dict(zip(("context", "tokens", "layer", "op"), key, strict=True))
            | {
                "calls": len(calls),
                "ms": sum(_between(start, end) for start, end, _ in calls),
                "limit_ms": sum(limit for *_, limit in calls),
            }
            for key, calls in self._calls.items()
        ]

    def _new_chunk(self, tokens: int) -> None:
        self._context, self._tokens, self._costs = self._context + tokens, tokens, {}

    def _enter(self, kind: str | None, *_: object) -> None:
        self._layer, self._place = kind, 0

    def _time(self, name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._layer is None:
            return op(*args, **options)
        # Working out a cost waits for the device, so only a chunk's first layer of each kind does it.
        key = self._layer, self._place
        label, size, work = self._costs[key] = self._costs.get(key) or cost_of(name, *args)
        self._place += 1
        start, result, end = _mark(self._device), op(*args, **options), _mark(self._device)
        limit_ms = 1000 * max(size / self._rates[0], work / self._rates[1])
        self._calls[self._context, self._tokens, self._layer, label].append((start, end, limit_ms))
        return result


def _mark(device: torch.device) -> Any:
    if device.type == "cuda":
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))
    if device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def _between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return (end - start) * 1000
    end.synchronize()
    return float(start.elapsed_time(end))


def hardware_limits(engine: InferenceEngine, machine: str) -> tuple[float, float]:
    """Bytes and operations a second: a known card's, or else the best of many plain copies and large products."""
    like = engine.model.embedding
    if known := limits_of(machine):
        return known
    side = 4096 if like.is_cuda else 512
    matrix, source = torch.randn(side, side, dtype=like.dtype, device=like.device), like.new_zeros(2**25)
    target = torch.empty_like(source)

    def seconds(work: Callable[[], object], runs: int) -> float:
        marks = [(_mark(like.device), work() is None, _mark(like.device)) for _ in range(runs)]
        return min(_between(start, end) for start, _, end in marks) / 1000

    copy_s, product_s = seconds(lambda: target.copy_(source), 8), seconds(lambda: matrix @ matrix.T, 64)
    return 2 * source.nbytes / copy_s, 2 * side**3 / product_s
