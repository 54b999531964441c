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
from qwlab.ops import Ops
from qwlab.ops.moe import route
from qwlab.ops.types import Seats
from qwlab.probes import KINDS
from qwlab.step import ProbeSpec, Row, RowResult
from qwlab.worker.inputs import Shape
from qwlab.worker.inspect.edits import Edits
from qwlab.worker.inspect.reductions import QUERIES_AT_ONCE, attention_mass, decays, lens
from qwlab.worker.pools import Pools
from qwlab.worker.seats import download, upload

GRAPH_ROWS = 32  # a capture holds every layer's tensors until its end: about 1 MiB a row for the 35B model

Show = Callable[[str, int, Tensor], None]  # a kind, a layer, and its tensor


@dataclass
class Reduction:
    """Tokens of a step that one reduction serves."""

    probe: ProbeSpec
    seat: int  # of the first row; attention and state have no other
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    owners: list[tuple[int, int]] = field(default_factory=list)  # each row of the step, and how many tokens are its
    index: Tensor | None = None  # `tokens` on the device, during the step
    pieces: list[list[Tensor]] = field(default_factory=list)  # on the host, for some layers each

    @property
    def source(self) -> str:
        return "hidden" if self.probe.kind == "lens" else self.probe.kind

    def deliver(self, results: list[RowResult]) -> None:
        """Once the step is over."""
        wholes = [torch.cat(column, 1) for column in zip(*self.pieces, strict=True)]
        arrays, first = [(t.float() if t.is_floating_point() else t).numpy() for t in wholes], 0
        for row, count in self.owners:
            results[row].readings += ((self.probe.kind, tuple(array[first : first + count] for array in arrays)),)
            first += count


class PassTaps:
    """The `Taps` of one pass through the layers."""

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
        self._slots: dict[int, int] = {}  # by seat
        self._edits = Edits(model, len(seats.table))

    def prepare(self, rows: list[Row], order: list[int], shape: Shape) -> tuple[list[Reduction], Shape]:
        """Seat the rows' edits. Returns the step's reductions, and the shape of the graph that could run it."""
        probed = False
        for row in rows:
            if row.seating:
                self._slots[row.seat] = row.seating.slot
                self._edits.seat(row.seat, row.edit)
            if row.probed:
                probed = True
        if (seated := self._edits.by_seat) and (edits := [seated[row.seat] for row in rows if row.seat in seated]):
            shape = shape._replace(steered=any(e.vectors for e in edits), masked=any(e.masks for e in edits))
        if not probed:
            return [], shape
        if not shape.prefills and shape.tokens <= GRAPH_ROWS:
            shape, _ = shape._replace(probed=True), self._buffers  # made here, outside the graphs' pool
        return _reductions(rows, order, self.device), shape

    def taps(self, shape: Shape, seats: Tensor, reductions: Sequence[Reduction], ops: Ops) -> PassTaps:
        """With `reductions` the step is eager."""
        kept: dict[str, list[Tensor]] = defaultdict(list)

        def show(kind: str, layer: int, x: Tensor) -> None:
            for reduction in reductions:
                if reduction.source == kind and layer in reduction.probe.layers:
                    self._read(reduction, x.index_select(0, reduction.index)[:, None], (layer,), ops)  # type: ignore[arg-type]
            if shape.probed and not reductions:
                kept[kind].append(x)
                if len(kept[kind]) == len(self._layers[kind]):
                    torch.stack(kept.pop(kind), 1, out=self._buffers[kind][: len(x)])

        vectors, offsets = self._edits.vectors if shape.steered else None, self._edits.offsets if shape.masked else None
        routes = shape.probed or shape.masked or any(reduction.source == "routing" for reduction in reductions)
        return PassTaps(show, routes, seats, vectors, offsets)

    def finish(self, reductions: Sequence[Reduction], graphed: bool, ops: Ops) -> None:
        """After the pass. A state can only be seen here, so the scheduler ends a row where one is asked for."""
        for reduction in reductions:
            source, layers = reduction.source, reduction.probe.layers
            if source == "state":
                states = self.pools.slots.states[:, self._slots[reduction.seat]]
                x = torch.linalg.vector_norm(states, dim=(-2, -1))[None]
                self._read(reduction, self._choose(x, source, layers), layers, ops)
            elif graphed:
                x = self._buffers[source].index_select(0, reduction.index)  # type: ignore[arg-type]
                self._read(reduction, self._choose(x, source, layers), layers, ops)
            reduction.index = None

    def _choose(self, x: Tensor, kind: str, layers: tuple[int, ...]) -> Tensor:
        """From x [any, the layers that have this kind, ...]."""
        if len(layers) == x.shape[1]:
            return x
        return x.index_select(1, upload([self._layers[kind].index(layer) for layer in layers], self.device))

    def _read(self, reduction: Reduction, x: Tensor, layers: tuple[int, ...], ops: Ops) -> None:
        """Reduce x [the reduction's tokens, layers, ...], and start its copy to the host."""
        spec, comm, probe = self.model.spec, self.model.comm, reduction.probe
        results = [x]
        if probe.kind == "routing":
            assert spec.experts
            ids, shares = route(x.flatten(0, 1), replace(spec.experts, shared_width=0))
            results = [t.unflatten(0, x.shape[:2]) for t in (shares, ids.int())]
        elif probe.kind == "lens":
            results = lens(x, probe.top, self.model, ops)
        elif probe.kind == "attention":
            at, length = upload(reduction.positions, self.device), reduction.positions[-1] + 1
            pages = self.seats.pages[reduction.seat]
            each = zip(x.unbind(1), (self.pools.caches[layer][0] for layer in layers), strict=True)
            mass = torch.stack([attention_mass(q, at, length, keys, pages, probe.bins) for q, keys in each], 1)
            heads = spec.attention.heads_of(comm.rank, comm.ranks)[0]
            results = [comm.sum(F.pad(mass, (0, 0, heads.start, spec.attention.heads - heads.stop)))]
        elif probe.kind in ("decay", "state"):
            if probe.kind == "decay":
                x = decays(x, [self.model.blocks[layer].mixer.weights for layer in layers])  # type: ignore[union-attr, misc]
            results = [comm.sum(F.pad(x, (x.shape[2] * comm.rank, x.shape[2] * (comm.ranks - 1 - comm.rank))))]
        if comm.rank == 0:
            reduction.pieces.append([download(tensor) for tensor in results])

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


def _reductions(rows: list[Row], order: list[int], device: torch.device) -> list[Reduction]:
    """Rows that ask the same share a reduction, unless it reads their own cache."""
    reductions: dict[tuple[Any, ...], Reduction] = {}
    first = 0
    for index, row in zip(order, rows, strict=True):
        for probe, positions in (row.probed or {}).items():
            step = QUERIES_AT_ONCE if probe.kind == "attention" else len(positions)
            for start in range(0, len(positions), step):
                key = (probe, index, start) if probe.kind in ("attention", "state") else (probe,)
                reduction = reductions.setdefault(key, Reduction(probe, row.seat))
                piece = positions[start : start + step]
                reduction.tokens += [first + position - row.start for position in piece]
                reduction.positions += piece
                reduction.owners.append((index, len(piece)))
        first += row.n
    for reduction in reductions.values():
        reduction.index = upload(reduction.tokens, device)
    return list(reductions.values())
