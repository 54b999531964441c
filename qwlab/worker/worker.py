"""One device's model, pools and graphs. `protocol.py` says what its methods promise."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qwlab.loader.lora import Pairs
from qwlab.memory import MemoryPlan, adapter_graph_bytes
from qwlab.model.decoder import Decoder
from qwlab.model.module import ModelWatch, without_hooks
from qwlab.ops import TORCH, Ops
from qwlab.ops.attention import rope_table
from qwlab.ops.types import NO_TOKEN, NOT_FINITE, Batch, Field
from qwlab.step import CHUNK, ROUND, SCORE_SLICE, Encoder, Problem, Result, Row, RowResult, Step
from qwlab.worker.banks import install_banks
from qwlab.worker.deferred import DeferredUpdates
from qwlab.worker.device import release_memory
from qwlab.worker.graphs import Graphs, all_padding, shapes_for
from qwlab.worker.images import Images
from qwlab.worker.inputs import Shape, flatten, is_decode, unpack
from qwlab.worker.inspect.prober import Prober, Reduction
from qwlab.worker.offload import Offload
from qwlab.worker.pools import Pools
from qwlab.worker.seats import SeatTables, download, upload
from qwlab.worker.speculate import Speculator


@dataclass
class Pending:
    """A submitted step. Its tensors are on the host, and valid once `events` have passed."""

    rows: list[Row]
    order: list[int]  # the rows as the device saw them
    graphed: bool = False
    chosen: Tensor | None = None
    top: Tensor | None = None
    scores: dict[int, list[Tensor]] = field(default_factory=dict)
    events: list[torch.cuda.Event] = field(default_factory=list)
    host_ms: float = 0.0
    reductions: Sequence[Reduction] = ()
    tally: Tensor | None = None  # of offloaded experts


class DeviceWorker:
    def __init__(self, model: Decoder, ops: Ops, plan: MemoryPlan) -> None:
        self.model, self.spec, self.ops, self.plan = model, model.spec, ops, plan
        self.device = device = model.embedding.device
        self.on_gpu = device.type == "cuda"
        self.description = f"{device} ({torch.cuda.get_device_name(device)})" if self.on_gpu else str(device)
        self.device_parts = {str(device): plan.parts}
        spec = model.spec.share(model.comm.ranks, model.comm.rank)
        self.pools = Pools(spec, plan, self.device)
        self.tables = SeatTables(plan, spec.vocab_size, self.device)
        self._rope = rope_table(spec.attention.rope, plan.max_sequence_length, self.device)
        lines = max(plan.seats, plan.drafting_rows * ROUND)
        self._logits = torch.empty(lines, spec.vocab_size, dtype=torch.float32, device=self.device)
        self._chosen = torch.zeros(lines, 2, dtype=torch.int32, device=self.device)
        self._speculator = Speculator(model, self.pools, self.tables.seats, plan)
        self._prober = Prober(model, self.pools, self.tables.seats)
        self._deferred = DeferredUpdates(self.pools, plan.seats)
        self._images = Images(model.tower, plan.seats, device) if model.tower else None
        self._watch = ModelWatch(model)
        self._offload = Offload(model, plan) if plan.host else None
        self.graphs: Graphs | None = None
        self.spare_bytes: int | None = None  # what a GPU's budget has left after start-up
        if self.on_gpu:
            self._stream, self._workspace = torch.cuda.current_stream(self.device), torch.cuda.MemPool()
            # Every eager step carves its temporaries from this one block, so mixed sizes cannot make it grow.
            with self._running(), self._in_workspace():
                torch.empty(plan.parts["workspace"], dtype=torch.uint8, device=self.device)

    @property
    def graph_count(self) -> int:
        return len(self.graphs or ())

    def each(self, function: Callable[..., Any], /, *args: Any) -> list[Any]:
        return [function(self, *args)]

    @contextmanager
    def settled(self, copies: Step) -> Iterator[None]:
        """Inside, the pools may be read and written: these copies and all deferred updates have been made."""
        with self._running():
            self._deferred.prepare(copies, False, self.ops)
            self.pools.copy(copies)
            with self._in_workspace():
                yield

    def hooks(self) -> tuple[Hashable, ...]:
        return self._watch.hooks()

    def weight_edits(self) -> int:
        count = self._watch.weight_edits()
        if self._offload:
            with self._running():
                self._offload.follow_edits(count)
        return count

    def problem(self) -> Problem | None:
        return None

    def abandon(self) -> None:
        """A step on one device waits for nobody, so it always ends."""

    def warm_up(self) -> None:
        """Compile every kind of step, run each on padding, and capture the graphs."""
        if not self.on_gpu or self.ops is TORCH:
            return
        with self._running():
            with self.model.abridged():
                self._rehearse(self._every_shape())
            with self._in_workspace():
                h = self.model.embedding[:SCORE_SLICE]
                self._score(h, [0] * len(h), 0, self.ops)
            if self.model.comm.capturable:
                self.graphs = Graphs(self.plan, self.device, partial(self.forward, ops=self.ops), self._rehearse)
                self.graphs.capture(self.graphs.shapes)
            if self._offload:
                self._offload.forget_warm_up()

    def set_adapters(self, adapters: dict[int, Pairs]) -> int:
        with self._running():
            nbytes = install_banks(self.model, adapters, self._room_beside(self._prober.encoders.nbytes))
        self._banks_changed()
        return nbytes

    def set_encoders(self, encoders: dict[bytes, Encoder | None], adapter_bytes: int) -> int:
        with self._running():
            return self._prober.encoders.replace(encoders, self._room_beside(adapter_bytes))

    def _room_beside(self, taken: int) -> int | None:
        """Adapters and encoders share what the budget has left, less an allowance for their graphs."""
        if self.spare_bytes is None:
            return None
        return max(self.spare_bytes - taken - adapter_graph_bytes(self.plan.host), 0)

    def _banks_changed(self) -> None:
        """Graphs hold the addresses of the layers' adapter banks. Compile for the new ones, so that no step has to."""
        if self.graphs:
            self.graphs.forget(lambda shape: shape.adapted)
        if self.on_gpu and self.ops is not TORCH:
            with self._running():
                self._rehearse([shape._replace(adapted=True) for shape in self._every_shape()], run=False)

    def submit(self, step: Step, eager: Ops | None = None) -> Pending:
        order = sorted(range(len(step.rows)), key=lambda index: not is_decode(step.rows[index]))
        rows, pending = [step.rows[index] for index in order], Pending(step.rows, order)
        inputs, ops, started = flatten(rows), eager or self.ops, time.perf_counter()
        shape = inputs.shape._replace(adapted=step.adapted)
        with self._running(hooks=eager is not None), ExitStack() as stack:
            self._mark(pending)
            if self._offload:
                stack.push(self._offload.after_step)
            pending.reductions, shape = self._prober.prepare(rows, order, shape)
            shape = self._images.prepare(rows, shape) if self._images else shape
            needs_eager = shape.edited or shape.pictured or any(row.targets for row in rows)
            needs_eager = needs_eager or bool(pending.reductions and not shape.probed)
            if self.graphs and not (eager or needs_eager) and (padded := self.graphs.fit(shape)):
                shape, pending.graphed = padded, True
            deferring = not (eager or pending.reductions) and self._deferred.suits(shape)
            self._deferred.prepare(step, deferring, self.ops)
            self.pools.copy(step)
            self.tables.update(rows)
            if self.graphs and pending.graphed:
                self.graphs.replay(inputs, shape)
            top = max(row.top_logprobs if row.sample else 0 for row in rows)
            if not eager and (top or pending.reductions or not pending.graphed):
                stack.enter_context(self._in_workspace())
            if self._images and shape.pictured:
                self._images.look(rows, step.weights, hooked=eager is not None)
            if not pending.graphed:
                h = self.forward(upload(inputs.pack(shape), self.device), shape, ops, pending.reductions, deferring)
                for index, row, mine in zip(order, rows, h.split([row.n for row in rows]), strict=True):
                    if row.targets:
                        scores = self._score(mine, row.targets, row.top_logprobs, ops)
                        pending.scores[index] = [download(tensor) for tensor in scores]
            self._prober.finish(pending.reductions, pending.graphed, ops)
            if count := len(inputs.sampled):
                pending.chosen = download(self._chosen[:count])
            if top:
                pending.top = download(ops.likeliest(self._logits[:count], top))
            if self._offload:
                pending.tally = self._offload.tally()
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
            each = range(1 + len(pending.rows[0].drafts or ()))
            sampled = (index for index in pending.order if pending.rows[index].sample for _ in each)
            for line, (index, token) in enumerate(zip(sampled, tokens, strict=True)):
                result, top = results[index], pending.rows[index].top_logprobs
                result.failed |= token == NOT_FINITE
                if token >= 0:
                    result.tokens.append(token)
                    result.logprobs.append(logprobs[line])
                    if top and pending.top is not None:
                        best = pending.top[line, :top]
                        ids, values = best[:, 0].tolist(), best.view(torch.float32)[:, 1].tolist()
                        result.top_logprobs = [*(result.top_logprobs or ()), dict(zip(ids, values, strict=True))]
        for index, (scores, *tops) in pending.scores.items():
            results[index].target_logprobs = scores.tolist()
            if tops:
                lines = zip(tops[1].tolist(), tops[0].tolist(), strict=True)
                results[index].target_top_logprobs = [dict(zip(*line, strict=True)) for line in lines]
            results[index].failed |= bool(scores.isnan().any())
        for reduction in pending.reductions:
            reduction.deliver(results)
        experts = self._offload.news(pending.tally) if self._offload and pending.tally is not None else (0, 0)
        return Result(results, device_ms, pending.graphed, experts)

    def close(self) -> None:
        """Drop every tensor, whoever still refers to this object. What describes it stays, for reports."""
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        if self._offload:
            self._offload.close()
        for name in vars(self).keys() - {"spec", "plan", "ops", "on_gpu", "description", "device_parts", "graphs"}:
            delattr(self, name)
        self.graphs = None
        release_memory()

    def forward(
        self, packed: Tensor, shape: Shape, ops: Ops, reductions: Sequence[Reduction] = (), defer: bool = True
    ) -> Tensor:
        """From packed inputs to the next tokens. Returns the residual stream."""
        with self._invariant(ops, "prefill" if shape.prefills else "decode"):
            return self._forward(packed, shape, ops, reductions, defer)

    def _invariant(self, ops: Ops, kind: str) -> AbstractContextManager[Any]:
        return ops.invariant(kind if self.plan.invariant else "")

    def _forward(self, packed: Tensor, shape: Shape, ops: Ops, reductions: Sequence[Reduction], defer: bool) -> Tensor:
        tokens, positions, seat_ids, prefills, chunks, sampled = unpack(packed, shape)
        seats = self.tables.seats
        tokens, positions, slots = ops.read_cursors(tokens, positions, seat_ids, seats)
        prefills, chunks = prefills.view(-1, 4), chunks.view(-1, 4)
        batch = Batch(tokens, positions, seat_ids, slots, seats.pages, self._rope, shape.decodes, prefills, chunks)
        if self.pools.wide_pages:
            batch = replace(batch, wide_pages=self.pools.wide_pages)
        if self._images and shape.shifted:
            batch = self._images.place(batch, shape)
        if shape.adapted:
            batch = replace(batch, adapters=seats.table[:, Field.ADAPTER][seat_ids])
        if defer and self._deferred.suits(shape):
            batch = self._deferred.count(batch)
        if reductions or shape.inspected:
            batch = replace(batch, taps=self._prober.taps(shape, batch, reductions, ops))
        logits, chosen = self._logits[: shape.sampled], self._chosen[: shape.sampled]
        if shape.width > 1:
            return self._speculator.run(batch, shape.width, ops, logits, chosen)
        _ = batch.decode_positions  # made now, since a kernel reads it while the one before is still running
        h = last = self.model(ops, batch, self.pools.caches)
        if shape.sampled:
            if shape.sampled < shape.tokens or shape.prefills:
                last = h[sampled]
                positions, seat_ids = (t[sampled].masked_fill_(sampled < 0, -1) for t in (positions, seat_ids))
            ops.sample(self.model.logits(last, ops, logits), positions, seat_ids, seats, chosen)
        self._speculator.follow(h, batch, ops, sampled, chosen)
        return h

    def _every_shape(self) -> list[Shape]:
        sizes = {min(n, self.plan.step_tokens) for n in (2048, 4096, 8192, self.plan.step_tokens)}
        return shapes_for(self.plan) + [Shape(n, 0, 1, -(-n // CHUNK), 1) for n in sizes]

    def _rehearse(self, shapes: list[Shape], run: bool = True) -> None:
        """Compile on all cores, then run on padding."""

        def idle(ops: Ops) -> None:
            for shape in shapes:
                self.forward(upload(all_padding(shape), self.device), shape, ops)
            ops.likeliest(self._logits[:1], 1)
            self._deferred.flush([self.plan.seats] if self.plan.defers else [], ops)

        with self._in_workspace():
            with self.ops.compiling():  # no kernel runs, so whatever serves as an index has to come from elsewhere
                idle(replace(self.ops, read_cursors=TORCH.read_cursors, sample=self._compile_sample))
            if run:
                idle(self.ops)

    def _compile_sample(self, *arguments: Any) -> None:
        self.ops.sample(*arguments)
        arguments[-1].fill_(NO_TOKEN)

    def _score(self, h: Tensor, targets: list[int], top: int, ops: Ops) -> list[Tensor]:
        """The targets' values, then any `top` values and ids. In slices: 8,192 tokens' logits would take 7.6 GiB."""

        def score(x: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
            with self._invariant(ops, "prefill"):
                logprobs = self.model.logits(x, ops).log_softmax(-1)
            return logprobs.gather(1, wanted)[:, 0], *(logprobs.topk(top) if top else ())

        ids = upload(targets, self.device).long()[:, None]
        pieces = zip(h[: len(targets)].split(SCORE_SLICE), ids.split(SCORE_SLICE), strict=True)
        return [torch.cat(column) for column in zip(*(score(*piece) for piece in pieces), strict=True)]

    def _mark(self, pending: Pending) -> None:
        if self.on_gpu:
            pending.events.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))

    @contextmanager
    def _running(self, hooks: bool = False) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            if not hooks:
                stack.enter_context(without_hooks())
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
