"""Probes on the device.

An eager step reduces what it is asked for at each layer, so nothing piles up. A graph cannot know what will be asked:
it ends by stacking all that its layers showed into fixed buffers, which are reduced after the replay.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.model.decoder import Decoder
from qwlab.model.layers import DeltaNet
from qwlab.ops import Ops
from qwlab.ops.moe import route
from qwlab.ops.types import Seats
from qwlab.probes import KINDS
from qwlab.step import Row, RowResult, Tap
from qwlab.worker.inputs import Shape
from qwlab.worker.inspect.edits import Edits
from qwlab.worker.inspect.reductions import QUERIES_AT_ONCE, attention_mass, decays, lens
from qwlab.worker.pools import Pools
from qwlab.worker.seats import download, upload

GRAPH_ROWS = 32  # a capture holds every layer's tensors until its end: about 1 MiB a row for the 35B model

Show = Callable[[str, int, Tensor], None]  # a kind, a layer, and its tensor


@dataclass
class Job:
    """Tokens of a step that one reduction serves."""

    tap: Tap
    seat: int  # of the first row; attention and state have no other
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[tuple[int, int]] = field(default_factory=list)  # each row of the step, and how many tokens are its
    index: Tensor | None = None  # `tokens` on the device, during the step
    pieces: list[list[Tensor]] = field(default_factory=list)  # on the host, for some layers each

    @property
    def source(self) -> str:
        return "hidden" if self.tap.kind == "lens" else self.tap.kind

    def deliver(self, results: list[RowResult]) -> None:
        """Once the step is over."""
        wholes = [torch.cat(column, 1) for column in zip(*self.pieces, strict=True)]
        arrays, first = [(t.float() if t.is_floating_point() else t).numpy() for t in wholes], 0
        for row, count in self.owners:
            results[row].readings += ((self.tap.kind, tuple(array[first : first + count] for array in arrays)),)
            first += count


class Taps:
    """One pass through the layers, as `ops.types.Taps`."""

    def __init__(self, show: Show, routes: bool, seats: Tensor, vectors: Tensor | None, offsets: Tensor | None) -> None:
        self.routes, self._show, self._vectors, self._offsets, self._layer = routes, show, vectors, offsets, 0
        self._seats = seats if vectors is None and offsets is None else seats.clamp(min=0)

    def see(self, kind: str, x: Tensor) -> None:
        self._show(kind, self._layer, x)

    def mask(self, logits: Tensor) -> None:
        if self._offsets is not None:
            logits += self._offsets[self._layer].index_select(0, self._seats)

    def end_block(self, h: Tensor) -> Tensor:
        if self._vectors is not None:
            h = h + self._vectors[self._layer].index_select(0, self._seats)
        self.see("hidden", h)
        self._layer += 1
        return h


class Prober:
    def __init__(self, model: Decoder, pools: Pools, seats: Seats) -> None:
        self.model, self.pools, self.seats, self.device = model, pools, seats, model.embedding.device
        blocks = list(enumerate(model.spec.blocks))
        self._layers = {
            kind: [layer for layer, block in blocks if part in (None, block.mixer, block.ffn)]
            for kind, (part, *_) in KINDS.items()
        }
        if deltas := [part.weights for part in model.modules() if isinstance(part, DeltaNet)]:
            self._gates = torch.stack([torch.stack([each.decay_rate, each.dt_bias]) for each in deltas], 1)
        self._slots: dict[int, int] = {}  # by seat
        self._edits = Edits(model, len(seats.table))

    def prepare(self, rows: list[Row], order: list[int], shape: Shape) -> tuple[list[Job], Shape]:
        """Seat the rows' edits. Returns the step's jobs, and the shape of the graph that could run it."""
        probed = False
        for row in rows:
            if row.seating:
                self._slots[row.seat] = row.seating.slot
                self._edits.seat(row.seat, row.edit)
            if row.watches:
                probed = True
        if (seated := self._edits.by_seat) and (edits := [seated[row.seat] for row in rows if row.seat in seated]):
            shape = shape._replace(steered=any(e.vectors for e in edits), masked=any(e.masks for e in edits))
        if not probed:
            return [], shape
        if not shape.spans and shape.tokens <= GRAPH_ROWS:
            shape, _ = shape._replace(probed=True), self._buffers  # made here, outside the graphs' pool
        return _jobs(rows, order, self.device), shape

    def taps(self, shape: Shape, seats: Tensor, jobs: Sequence[Job], ops: Ops) -> Taps:
        """With `jobs` the step is eager."""
        kept: dict[str, list[Tensor]] = defaultdict(list)

        def show(kind: str, layer: int, x: Tensor) -> None:
            for job in jobs:
                if job.source == kind and layer in job.tap.layers:
                    self._read(job, x.index_select(0, job.index)[:, None], (layer,), ops)  # type: ignore[arg-type]
            if shape.probed and not jobs:
                kept[kind].append(x)
                if len(kept[kind]) == len(self._layers[kind]):
                    torch.stack(kept.pop(kind), 1, out=self._buffers[kind][: len(x)])

        vectors, offsets = self._edits.vectors if shape.steered else None, self._edits.offsets if shape.masked else None
        routes = shape.probed or shape.masked or any(job.source == "routing" for job in jobs)
        return Taps(show, routes, seats, vectors, offsets)

    def finish(self, jobs: Sequence[Job], graphed: bool, ops: Ops) -> None:
        """After the pass. A state can only be seen here, so the scheduler ends a row where one is asked for."""
        for job in jobs:
            if job.source == "state":
                x = torch.linalg.vector_norm(self.pools.states[:, self._slots[job.seat]], dim=(-2, -1))[None]
                self._read(job, self._choose(x, "state", job.tap.layers), job.tap.layers, ops)
            elif graphed:
                x = self._buffers[job.source].index_select(0, job.index)  # type: ignore[arg-type]
                self._read(job, self._choose(x, job.source, job.tap.layers), job.tap.layers, ops)
            job.index = None

    def _choose(self, x: Tensor, kind: str, layers: tuple[int, ...]) -> Tensor:
        """From x [any, the layers that have this kind, ...]."""
        if len(layers) == x.shape[1]:
            return x
        return x.index_select(1, upload([self._layers[kind].index(layer) for layer in layers], self.device))

    def _read(self, job: Job, x: Tensor, layers: tuple[int, ...], ops: Ops) -> None:
        """Reduce x [the job's tokens, layers, ...], and start its copy to the host."""
        spec, comm, tap = self.model.spec, self.model.comm, job.tap
        results = [x]
        if tap.kind == "routing":
            assert spec.experts
            ids, shares = route(x.flatten(0, 1), replace(spec.experts, shared_width=0))
            results = [t.unflatten(0, x.shape[:2]) for t in (shares, ids.int())]
        elif tap.kind == "lens":
            results = lens(x, tap.top, self.model, ops)
        elif tap.kind == "attention":
            at, length, pages = upload(job.positions, self.device), job.positions[-1] + 1, self.seats.pages[job.seat]
            each = zip(x.unbind(1), (self.pools.caches[layer][0] for layer in layers), strict=True)
            mass = torch.stack([attention_mass(q, at, length, keys, pages, tap.bins) for q, keys in each], 1)
            heads = spec.attention.heads_of(comm.rank, comm.ranks)[0]
            results = [comm.sum(F.pad(mass, (0, 0, heads.start, spec.attention.heads - heads.stop)))]
        elif tap.kind in ("decay", "state"):
            x = decays(x, self._choose(self._gates, "decay", layers)) if tap.kind == "decay" else x
            results = [comm.sum(F.pad(x, (x.shape[2] * comm.rank, x.shape[2] * (comm.ranks - 1 - comm.rank))))]
        if comm.rank == 0:
            job.pieces.append([download(tensor) for tensor in results])

    @cached_property
    def _buffers(self) -> dict[str, Tensor]:
        spec = self.model.spec.share(self.model.comm.ranks, self.model.comm.rank)
        sizes = {
            "hidden": (spec.hidden_size,),
            "attention": (spec.attention.heads, spec.attention.head_dim),
            "routing": (spec.experts.count if spec.experts else 0,),
            "decay": (spec.delta.value_heads if spec.delta else 0,),
        }
        zeros = self.model.embedding.new_zeros
        return {kind: zeros(GRAPH_ROWS, len(self._layers[kind]), *size) for kind, size in sizes.items()}


def _jobs(rows: list[Row], order: list[int], device: torch.device) -> list[Job]:
    """Rows that ask the same share a job, unless it reads their own cache."""
    jobs: dict[tuple[Any, ...], Job] = {}
    first = 0
    for index, row in zip(order, rows, strict=True):
        for tap, positions in (row.watches or {}).items():
            step = QUERIES_AT_ONCE if tap.kind == "attention" else len(positions)
            for start in range(0, len(positions), step):
                key = (tap, index, start) if tap.kind in ("attention", "state") else (tap,)
                job, piece = jobs.setdefault(key, Job(tap, row.seat)), positions[start : start + step]
                job.tokens += [first + position - row.start for position in piece]
                job.positions += piece
                job.owners.append((index, len(piece)))
        first += row.n
    for job in jobs.values():
        job.index = upload(job.tokens, device)
    return list(jobs.values())
