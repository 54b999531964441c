"""Each op's time in the eager steps that prefill one prompt, on any device."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.bench.costs import Limits, cost_of, timed
from qwlab.lab.check.layers import layers_of
from qwlab.lab.stored import Table


def time_ops(engine: InferenceEngine, limits: Limits, prefill: Callable[[], object]) -> Table:
    """Call `prefill`, and give a row for each op of each kind of layer in each chunk."""
    device = engine.model.embedding.device
    layer: str | None = None  # the kind that is running
    context = tokens = place = 0
    costs: dict[tuple[str, int], tuple[str, int, int]] = {}
    calls: dict[tuple[int, int, str, str], list[tuple[Callable[[], float], float]]] = defaultdict(list)

    def begin_chunk(_: object, args: tuple[Any, ...]) -> None:
        nonlocal context, tokens
        tokens = len(args[0])
        context += tokens
        costs.clear()

    def enter(kind: str | None, *_: object) -> None:
        nonlocal layer, place
        layer, place = kind, 0

    def time_op(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        nonlocal place
        if layer is None:
            return op(*args, **options)
        # Working out a cost waits for the device, so only a chunk's first layer of each kind does it.
        if (layer, place) not in costs:
            costs[layer, place] = cost_of(name, *args)
        label, size, work = costs[layer, place]
        place += 1
        result, read_ms = timed(partial(op, *args, **options), device)
        calls[context, tokens, layer, label].append((read_ms, limits.ms(size, work)))
        return result

    with ExitStack() as stack:
        stack.enter_context(engine.model.blocks[0].register_forward_pre_hook(begin_chunk))
        for kind, module in layers_of(engine).values():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, kind)))
            stack.enter_context(module.register_forward_hook(partial(enter, None)))
        with engine.eager(ops=engine.runtime.worker.ops.wrapped(time_op)):
            prefill()
    rows = []
    for key, timings in calls.items():
        row = dict(zip(("context", "tokens", "layer", "op"), key, strict=True))
        ms, limit_ms = sum(read_ms() for read_ms, _ in timings), sum(limit for _, limit in timings)
        rows.append(row | {"calls": len(timings), "ms": ms, "limit_ms": limit_ms})
    return rows
