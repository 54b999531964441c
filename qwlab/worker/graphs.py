"""CUDA graphs from embedding to next token: for each size of decode step, and of a short step with prefills."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from qwlab.memory import FEW_GRAPHS, GRAPH_PREFILLS, MemoryPlan
from qwlab.step import CHUNK, MAX_ROW_SNAPSHOTS, ROUND
from qwlab.worker.inputs import Inputs, Shape
from qwlab.worker.seats import staged

Forward = Callable[[Tensor, Shape], Tensor]
Rehearse = Callable[[list[Shape]], None]


def shapes_for(plan: MemoryPlan) -> list[Shape]:
    """Smallest first, within each kind."""
    rows = [n for n in (1, 2, 4, 8, 16, 24, 32, 48, *range(64, plan.seats, 32)) if n < plan.seats] + [plan.seats]
    shapes = [Shape(n, n, 0, 0, n) for n in rows]
    for n in sorted({min(n, plan.drafting_rows) for n in (1, 2, 4, plan.drafting_rows)} - {0}):
        shapes += [Shape(n * width, n * width, 0, 0, n * width, width) for width in (2, ROUND)]
    for n in plan.lone_graphs:
        shapes.append(Shape(n, 0, 1, -(-n // CHUNK) + MAX_ROW_SNAPSHOTS, 1))
    for n in plan.mixed_graphs:
        most, prefills = min(n, plan.seats), min(GRAPH_PREFILLS, plan.seats)
        shapes.append(Shape(n, most, prefills, n // CHUNK + 2 * prefills, most))
    return shapes


def all_padding(shape: Shape) -> list[int]:
    """Inputs that are all padding."""
    return Inputs([], [], [], [], [], []).pack(shape)


class Graphs:
    """Plain steps are captured at start-up. A variant, such as one with adapters, is captured when first needed."""

    def __init__(self, plan: MemoryPlan, device: torch.device, forward: Forward, rehearse: Rehearse) -> None:
        """`rehearse` compiles the kernels of some shapes and runs them once, which a capture cannot do."""
        self.shapes, self._forward, self._rehearse = shapes_for(plan), forward, rehearse
        longest = max(len(all_padding(shape)) for shape in self.shapes)
        self._packed = torch.zeros(longest, dtype=torch.int32, device=device)
        self._variant_sizes = {*FEW_GRAPHS, plan.graph_tokens}
        self._uploaded: list[int] = []
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._pool: Any = None

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, shapes: list[Shape]) -> None:
        """The largest goes first, so that the others reuse its memory."""
        self._pool, stream = self._pool or torch.cuda.graph_pool_handle(), _capture_stream(self._packed.device)
        torch.cuda.synchronize(self._packed.device)
        with torch.cuda.stream(stream):
            torch.cuda.current_blas_handle()  # cuBLAS takes a lasting workspace for each stream: not from this pool
            for shape in sorted(shapes, reverse=True):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    self._forward(self._packed, shape)
                finally:
                    graph.capture_end()
                self._graphs[shape] = graph

    def forget(self, stale: Callable[[Shape], bool]) -> None:
        if self._pool:
            torch.cuda.synchronize(self._packed.device)  # a step in flight may be replaying one
        self._graphs = {shape: graph for shape, graph in self._graphs.items() if not stale(shape)}

    def fit(self, need: Shape) -> Shape | None:
        """The graph that a step can be padded to, if any. Variants come in fewer sizes, to bound their memory."""
        variant = need.adapted or need.inspected or need.shifted
        for plain in self.shapes:
            if plain.holds(need) and not (variant and plain.prefills and plain.tokens not in self._variant_sizes):
                return Shape._make(plain[:5] + need[5:])
        return None

    def replay(self, inputs: Inputs, shape: Shape) -> None:
        if shape not in self._graphs:
            self._rehearse([shape])
            self.capture([shape])
        packed = inputs.pack(shape)
        if packed != self._uploaded:  # while the same rows decode, it does not change
            self._uploaded = packed
            self._packed[: len(packed)].copy_(staged(packed, self._packed.device), non_blocking=True)
        self._graphs[shape].replay()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all engines, since each new stream would leave a cuBLAS workspace behind."""
    return torch.cuda.Stream(device)
