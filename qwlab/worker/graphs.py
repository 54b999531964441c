"""CUDA graphs from embedding to next token: one for each size of decoding batch, and for short prompts."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from qwlab.memory import GRAPH_TOKENS, MemoryPlan
from qwlab.step import CHUNK, MAX_ROW_SNAPSHOTS
from qwlab.worker.inputs import Inputs, Shape
from qwlab.worker.seats import staged

Forward = Callable[[Tensor, Shape], Tensor]


def shapes_for(plan: MemoryPlan) -> list[Shape]:
    """Smallest first, within each kind."""
    rows = [n for n in (1, 2, 4, 8, 16, 24, 32, 48, *range(64, plan.seats, 32)) if n < plan.seats] + [plan.seats]
    lengths = [n for n in (16, 64, 128, 256, 512, 768, GRAPH_TOKENS) if n <= plan.step_tokens]
    return [Shape(n, n, 0, 0, n) for n in rows] + [
        Shape(n, 0, 1, -(-n // CHUNK) + MAX_ROW_SNAPSHOTS, 1) for n in lengths
    ]


def idle_words(shape: Shape) -> list[int]:
    """Inputs that are all padding."""
    return Inputs([], [], [], [], [], []).pack(shape)


class Graphs:
    def __init__(self, plan: MemoryPlan, device: torch.device) -> None:
        self._shapes = shapes_for(plan)
        longest = max(len(idle_words(shape)) for shape in self._shapes)
        self._words = torch.zeros(longest, dtype=torch.int32, device=device)
        self._uploaded: list[int] = []
        self._graphs: dict[Shape, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def capture(self, forward: Forward) -> None:
        """The kernels must be compiled already. The largest graph goes first, so that the others reuse its memory."""
        pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(self._words.device)
        torch.cuda.synchronize(self._words.device)
        with torch.cuda.stream(stream):
            torch.cuda.current_blas_handle()  # cuBLAS takes a lasting workspace for each stream: not from this pool
            for shape in sorted(self._shapes, reverse=True):
                graph = self._graphs[shape] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    forward(self._words, shape)
                finally:
                    graph.capture_end()

    def replay(self, inputs: Inputs) -> bool:
        """False if no graph fits."""
        need = inputs.shape
        if need.sampled != need.singles + need.spans or (need.spans and need.singles):
            return False
        fitting = (s for s in self._shapes if s.spans == need.spans and s.tokens >= need.tokens)
        if (shape := next(fitting, None)) is None:
            return False
        words = inputs.pack(shape)
        if words != self._uploaded:  # while the same rows decode, it does not change
            self._uploaded = words
            self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)
        self._graphs[shape].replay()
        return True


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all engines, since each new stream would leave a cuBLAS workspace behind."""
    return torch.cuda.Stream(device)
