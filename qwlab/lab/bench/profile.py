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
from qwlab.lab.bench.costs import Limits, cost_of, timed
from qwlab.lab.stored import Table
from qwlab.ops.types import Field
from qwlab.step import Row
from qwlab.worker.inputs import flatten
from qwlab.worker.ranks.comm import capture
from qwlab.worker.seats import upload
from qwlab.worker.worker import DeviceWorker


def require_graphs(engine: InferenceEngine) -> None:
    if not isinstance(engine.runtime.worker, DeviceWorker):
        raise ConfigError("Ops are timed in this process, so set TENSOR_PARALLEL_SIZE=1 and WORKER_PROCESS=off.")
    if not engine.status().graphs:
        raise ConfigError("The profile needs the Triton kernels on a GPU.")


def profile_cases(engine: InferenceEngine, cases: list[tuple[int, int]]) -> dict[str, Table]:
    """For each (sequences, prompt tokens): a decode step and, for one sequence, its last prefill step."""
    worker, limits = engine.runtime.worker, Limits.of(engine)
    assert isinstance(worker, DeviceWorker)
    steps = {f"{rows} decoding at {length:,} tokens": (rows, length, 1) for rows, length in cases}
    for length in (length for rows, length in cases if rows == 1):
        n = min(length, worker.plan.step_tokens)
        steps[f"{n:,} prompt tokens after {length - n:,}"] = 1, length - n, n
    with torch.no_grad():
        return {name: _profile(worker, stage_step(worker, *step), limits) for name, step in steps.items()}


def stage_step(worker: DeviceWorker, rows: int, position: int, n: int) -> Callable[..., Tensor]:
    """A function of the ops that runs n random tokens for each row, on random keys in scattered pages."""
    seats, each = worker.tables.seats, -(-(position + n) // worker.plan.page_size)
    for pages in worker.pools.pages:
        pages[:, : rows * each].normal_()
    worker.pools.slots.states[:, :rows].zero_()
    worker.pools.slots.rings[:, :rows].zero_()
    seats.pages[:rows, :each] = torch.randperm(rows * each).view(rows, each)
    seats.table.zero_()[:rows, Field.SLOT] = torch.arange(rows)
    tokens = torch.randint(worker.model.spec.vocab_size, (rows, n), generator=torch.Generator().manual_seed(0))
    inputs = flatten([Row(seat, position, mine) for seat, mine in enumerate(tokens.tolist())])
    return partial(worker.forward, upload(inputs.pack(inputs.shape), worker.device), inputs.shape)


def milliseconds(graph: torch.cuda.CUDAGraph, budget_ms: float = 40) -> float:
    """One replay's time, from as many as fit in the budget."""

    def mean_of(count: int) -> float:
        return timed(partial(_run_all, [graph.replay] * count), torch.device("cuda"))[1]() / count

    return mean_of(max(int(budget_ms / mean_of(1)), 1))


def _profile(worker: DeviceWorker, step: Callable[..., Tensor], limits: Limits) -> Table:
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
    whole, rows = milliseconds(capture(lambda: step(worker.ops))), []
    for label, group in calls.items():
        graph = capture(partial(_run_all, group))
        rows.append(_row(label, len(group), milliseconds(graph), moved[label], operations[label], limits))
    rows.sort(key=lambda row: -row["ms"])
    return [*rows, _row("whole step", 1, whole, moved.total(), operations.total(), limits)]


def _run_all(calls: list[Callable[[], object]]) -> None:
    for call in calls:
        call()


def _row(op: str, calls: int, ms: float, size: int, work: int, limits: Limits) -> dict[str, Any]:
    rates = {"TB/s": round(size / ms / 1e9, 2), "TFLOP/s": round(work / ms / 1e9)}
    share = round(100 * limits.ms(size, work) / ms)
    return {"op": op, "calls": calls, "ms": round(ms, 3), **rates, "% of limit": share}
