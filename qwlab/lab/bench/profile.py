"""Where a step's time goes on a GPU, op by op, against what its bytes and operations would allow.

Each op's calls in all layers are replayed as one graph, so no weight is served from the cache. This overwrites the
engine's pages and state: close the engine afterwards.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.ops.linear import linear
from qwlab.ops.moe import route
from qwlab.ops.types import Field
from qwlab.ops.weights import named_tensors
from qwlab.step import CHUNK, Row
from qwlab.worker.inputs import flatten
from qwlab.worker.ranks.comm import capture
from qwlab.worker.seats import upload
from qwlab.worker.worker import Worker

LIMITS = {"H100": (3.0e12, 798e12)}  # bytes and operations a second, as a plain copy and a large product reach them


def limits_of(machine: str) -> tuple[float, float] | None:
    return next((pair for card, pair in LIMITS.items() if card in machine), None)


def profile_cases(engine: InferenceEngine, cases: list[tuple[int, int]]) -> dict[str, list[dict[str, Any]]]:
    """For each (sequences, prompt tokens): a decoding step and, for one sequence, its prompt's last step."""
    worker = engine.runtime.worker
    if worker.graphs is None:
        raise ConfigError("The profile needs the Triton kernels on a GPU.")
    steps = {f"{rows} decoding at {length:,} tokens": (rows, length, 1) for rows, length in cases}
    for length in (length for rows, length in cases if rows == 1):
        n = min(length, worker.plan.step_tokens)
        steps[f"{n:,} prompt tokens after {length - n:,}"] = 1, length - n, n
    with torch.no_grad():
        return {name: _profile(worker, stage_step(worker, *step)) for name, step in steps.items()}


def stage_step(worker: Worker, rows: int, position: int, n: int) -> Callable[..., Tensor]:
    """A function of the ops that runs n random tokens for each row, on random keys in scattered pages."""
    seats, each = worker.tables.seats, -(-(position + n) // worker.plan.page_size)
    worker.pools.pages[:, :, : rows * each].normal_()
    worker.pools.states[:, :rows].zero_()
    worker.pools.rings[:, :rows].zero_()
    seats.pages[:rows, :each] = torch.randperm(rows * each).view(rows, each)
    seats.table.zero_()[:rows, Field.SLOT] = torch.arange(rows)
    tokens = torch.randint(worker.model.spec.vocab_size, (rows, n), generator=torch.Generator().manual_seed(0))
    inputs = flatten([Row(seat, position, mine) for seat, mine in enumerate(tokens.tolist())])
    return partial(worker.forward, upload(inputs.pack(inputs.shape), worker.device), inputs.shape)


def milliseconds(graph: torch.cuda.CUDAGraph, budget_ms: float = 40) -> float:
    """One replay's time, from as many as fit in the budget."""
    count, each = 1, 0.0
    for _ in range(2):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(count):
            graph.replay()
        end.record()
        end.synchronize()
        each = start.elapsed_time(end) / count
        count = max(int(budget_ms / each), 1)
    return each


def _profile(worker: Worker, step: Callable[..., Tensor]) -> list[dict[str, Any]]:
    calls: dict[str, list[Callable[[], object]]] = defaultdict(list)
    moved: Counter[str] = Counter()
    operations: Counter[str] = Counter()
    kept: dict[Any, Tensor] = {}

    def record(name: str, op: Callable[..., Any], *args: Any, **options: Any) -> Any:
        label, size, work = cost_of(name, *args)
        moved[label] += size
        operations[label] += work
        # The layers share their activations, which would not all fit; experts keep theirs, which decide the routing.
        shared = [
            kept.setdefault((label, i), a) if isinstance(a, Tensor) and name != "moe" else a for i, a in enumerate(args)
        ]
        calls[label].append(partial(op, *shared, **options))
        return op(*args, **options)

    step(worker.ops.wrapped(record))
    limits = limits_of(worker.description)
    whole, rows = milliseconds(capture(lambda: step(worker.ops))), []
    for label, group in calls.items():
        graph = capture(partial(_run_all, group))
        rows.append(_row(label, len(group), milliseconds(graph), moved[label], operations[label], limits))
        rows[-1]["kernels_us"] = _kernel_times(graph, len(group))
    rows.sort(key=lambda row: -row["ms"])
    total = _row("whole step", 1, whole, moved.total(), operations.total(), limits)
    return [*rows, total | {"kernels_us": ""}]


def _run_all(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _row(op: str, calls: int, ms: float, size: int, work: int, limits: tuple[float, float] | None) -> dict[str, Any]:
    row = {"op": op, "calls": calls, "ms": round(ms, 3), "TB/s": round(size / ms / 1e9, 2)}
    row["TFLOP/s"] = round(work / ms / 1e9)
    return row | ({"% of limit": round(max(size / limits[0], work / limits[1]) * 1e5 / ms)} if limits else {})


def _kernel_times(graph: torch.cuda.CUDAGraph, calls: int) -> str:
    """Microseconds a call. Kernels overlap, so each is charged from the end of the one before it to its own end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type == torch.autograd.DeviceType.CUDA]
    times: dict[str, float] = defaultdict(float)
    clock = min((event.time_range.start for event in kernels), default=0.0)
    each = max(len(kernels) // calls, 1)
    for index, event in enumerate(sorted(kernels, key=lambda event: event.time_range.end)):
        times[f"{index % each}{event.name.removeprefix('void ').strip('_')[:16]:>16}"] += event.time_range.end - clock
        clock = event.time_range.end
    return ", ".join(f"{name[-16:].strip()} {us / calls:.1f}" for name, us in times.items())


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
    if name in ("delta_step", "delta_scan"):
        _, spec, slots, batch, _ = args
        each = 6 * spec.key_dim * spec.value_dim + 4 * CHUNK * (spec.key_dim + spec.value_dim)
        return name, 2 * len(batch.rows) * slots.states[0].nbytes, len(x) * spec.value_heads * each
    return name, x.nbytes, 0
