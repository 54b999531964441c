"""One device's model, pools and graphs. `submit` never waits for a GPU; `collect` does."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from qwlab.memory import SCORE_SLICE, MemoryPlan
from qwlab.model.decoder import Decoder
from qwlab.ops import TORCH, Ops
from qwlab.ops.attention import rope_table
from qwlab.ops.types import NOT_FINITE, Batch
from qwlab.step import CHUNK, Result, Row, RowResult, Step
from qwlab.worker.device import release_memory
from qwlab.worker.graphs import Graphs, idle_words, shapes_for
from qwlab.worker.inputs import Shape, flatten, is_single, unpack
from qwlab.worker.pools import Pools
from qwlab.worker.seats import SeatTables, upload


@dataclass
class Pending:
    """A submitted step. Its tensors are on the host, and valid once `events` have passed."""

    rows: list[Row]
    order: list[int]  # the rows as the device saw them
    graphed: bool = False
    chosen: Tensor | None = None
    top: tuple[Tensor, Tensor] | None = None
    scores: dict[int, list[Tensor]] = field(default_factory=dict)
    events: list[torch.cuda.Event] = field(default_factory=list)
    host_ms: float = 0.0


class Worker:
    def __init__(self, model: Decoder, ops: Ops, plan: MemoryPlan) -> None:
        self.model, self.ops, self.plan = model, ops, plan
        self.device, self.dtype = model.embedding.device, model.embedding.dtype
        self.on_gpu = self.device.type == "cuda"
        spec = model.spec.share(model.comm.ranks, model.comm.rank)
        self.pools = Pools(spec, plan, self.device, self.dtype)
        self.tables = SeatTables(plan, spec.vocab_size, self.device)
        self._rope = rope_table(spec.attention.rope, plan.max_sequence_length, self.device)
        self._logits = torch.empty(plan.seats, spec.vocab_size, dtype=torch.float32, device=self.device)
        self._chosen = torch.zeros(plan.seats, 2, dtype=torch.int32, device=self.device)
        self.graphs: Graphs | None = None
        if self.on_gpu:
            self._stream, self._workspace = torch.cuda.current_stream(self.device), torch.cuda.MemPool()
            # Every eager step carves its temporaries from this one block, so mixed sizes cannot make it grow.
            with self._running(), self._in_workspace():
                torch.empty(plan.parts["workspace"], dtype=torch.uint8, device=self.device)

    @property
    def description(self) -> str:
        return f"{self.device} ({torch.cuda.get_device_name(self.device)})" if self.on_gpu else str(self.device)

    def choose_ops(self, kernels: bool) -> Ops:
        return self.ops if kernels else TORCH

    def warm_up(self) -> None:
        """Compile every kind of step, run each on padding, and capture the graphs."""
        if not self.on_gpu or self.ops is TORCH:
            return
        tokens = self.plan.step_tokens
        sizes = {min(n, tokens) for n in (2048, 4096, 8192, tokens)}
        shapes = shapes_for(self.plan) + [Shape(n, 0, 1, -(-n // CHUNK), 1) for n in sizes]
        with self._running():
            with self.ops.compiling():  # no kernel runs, so the embedding needs its ids from elsewhere
                self._run_idle(shapes, replace(self.ops, read_cursors=TORCH.read_cursors))
            self._run_idle(shapes, self.ops)
            if self.model.comm.capturable:
                self.graphs = Graphs(self.plan, self.device)
                self.graphs.capture(lambda words, shape: self.forward(words, shape, self.ops))

    def submit(self, step: Step, eager: Ops | None = None) -> Pending:
        """With `eager`, run those ops and no graph, so that hooks fire and may keep what they see."""
        order = sorted(range(len(step.rows)), key=lambda index: not is_single(step.rows[index]))
        rows, pending = [step.rows[index] for index in order], Pending(step.rows, order)
        inputs, ops, started = flatten(rows), eager or self.ops, time.perf_counter()
        with self._running(), ExitStack() as stack:
            self._mark(pending)
            self.pools.copy(step)
            self.tables.update(rows)
            if self.graphs and not eager and not any(row.targets for row in rows):
                pending.graphed = self.graphs.replay(inputs)
            top = max(row.top_logprobs if row.sample else 0 for row in rows)
            if not eager and (top or not pending.graphed):
                stack.enter_context(self._in_workspace())
            if not pending.graphed:
                h = self.forward(upload(inputs.pack(inputs.shape), self.device), inputs.shape, ops)
                for index, row, mine in zip(order, rows, h.split([row.n for row in rows]), strict=True):
                    if row.targets:
                        scores = self._score(mine, row.targets, row.top_logprobs, ops)
                        pending.scores[index] = [self._to_host(tensor) for tensor in scores]
            if count := len(inputs.sampled):
                pending.chosen = self._to_host(self._chosen[:count])
            if top:
                best = [piece.log_softmax(-1).topk(top) for piece in self._logits[:count].split(SCORE_SLICE)]
                values, ids = (self._to_host(torch.cat(pieces)) for pieces in zip(*best, strict=True))
                pending.top = ids, values
            self._mark(pending)
        pending.host_ms = (time.perf_counter() - started) * 1000
        return pending

    def collect(self, pending: Pending) -> Result:
        device_ms = pending.host_ms
        if pending.events:
            pending.events[1].synchronize()
            device_ms = pending.events[0].elapsed_time(pending.events[1])
        results = [RowResult([], []) for _ in pending.rows]
        if pending.chosen is not None:
            tokens, logprobs = pending.chosen[:, 0].tolist(), pending.chosen.view(torch.float32)[:, 1].tolist()
            sampled = (index for index in pending.order if pending.rows[index].sample)
            for line, (index, token) in enumerate(zip(sampled, tokens, strict=True)):
                result, top = results[index], pending.rows[index].top_logprobs
                result.failed = token == NOT_FINITE
                if token >= 0:
                    result.tokens, result.logprobs = [token], [logprobs[line]]
                    if top and pending.top:
                        ids, values = (table[line, :top].tolist() for table in pending.top)
                        result.top_logprobs = [dict(zip(ids, values, strict=True))]
        for index, (scores, *best) in pending.scores.items():
            results[index].target_logprobs = scores.tolist()
            if best:
                lines = zip(best[1].tolist(), best[0].tolist(), strict=True)
                results[index].target_top_logprobs = [dict(zip(*line, strict=True)) for line in lines]
            results[index].failed |= bool(scores.isnan().any())
        return Result(results, device_ms, pending.graphed)

    def close(self) -> None:
        """Drop every tensor, whoever still refers to this object."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        vars(self).clear()
        release_memory()

    def forward(self, words: Tensor, shape: Shape, ops: Ops) -> Tensor:
        """From packed inputs to the next tokens. Returns the residual stream."""
        tokens, positions, seat_ids, spans, chunks, sampled = unpack(words, shape)
        seats = self.tables.seats
        tokens, positions, slots = ops.read_cursors(tokens, positions, seat_ids, seats)
        spans, chunks = spans.view(-1, 4), chunks.view(-1, 4)
        batch = Batch(tokens, positions, seat_ids, slots, seats.pages, self._rope, shape.singles, spans, chunks)
        h = last = self.model(ops, batch, self.pools.caches)
        if shape.sampled:
            if shape.sampled < shape.tokens:
                last, positions, seat_ids = (t.index_select(0, sampled) for t in (h, positions, seat_ids))
            logits = self.model.logits(last, ops, self._logits[: shape.sampled])
            ops.sample(logits, positions, seat_ids, seats, self._chosen)
        return h

    def _run_idle(self, shapes: list[Shape], ops: Ops) -> None:
        with self._in_workspace():
            for shape in shapes:
                self.forward(upload(idle_words(shape), self.device), shape, ops)
            h = self.model.embedding[:SCORE_SLICE]
            self._score(h, [0] * len(h), 0, ops)

    def _score(self, h: Tensor, targets: list[int], top: int, ops: Ops) -> list[Tensor]:
        """The targets' values, then any `top` values and ids. In slices: 8,192 tokens' logits would take 7.6 GiB."""

        def score(x: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
            logprobs = self.model.logits(x, ops).log_softmax(-1)
            return logprobs.gather(1, wanted)[:, 0], *(logprobs.topk(top) if top else ())

        ids = upload(targets, self.device).long()[:, None]
        pieces = zip(h[: len(targets)].split(SCORE_SLICE), ids.split(SCORE_SLICE), strict=True)
        return [torch.cat(column) for column in zip(*(score(*piece) for piece in pieces), strict=True)]

    def _to_host(self, tensor: Tensor) -> Tensor:
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=self.on_gpu)
        return host.copy_(tensor, non_blocking=self.on_gpu)

    def _mark(self, pending: Pending) -> None:
        if self.on_gpu:
            pending.events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            if self.on_gpu:
                stack.enter_context(torch.cuda.device(self.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    @contextmanager
    def _in_workspace(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.on_gpu:
                torch.cuda.current_blas_handle()  # a new thread's cuBLAS workspace outlives us, so keep it out of ours
                stack.enter_context(torch.cuda.use_mem_pool(self._workspace, self.device))
            yield
