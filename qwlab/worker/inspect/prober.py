"""Probes on the device.

An eager step reduces what it is asked for at each layer, so nothing piles up. A graph cannot know what will be asked:
it ends by stacking all that its layers showed into fixed buffers, which are reduced after the replay.
"""

from collections import Counter, defaultdict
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
from qwlab.ops.types import Batch, Seats
from qwlab.probes import KINDS
from qwlab.step import OF_THE_STATE, SCORE_SLICE, ProbeSpec, Row, RowResult
from qwlab.worker.inputs import Shape
from qwlab.worker.inspect.edits import MASKED, SeatEdits
from qwlab.worker.inspect.encoders import DeviceEncoders
from qwlab.worker.inspect.reductions import QUERIES_AT_ONCE, attention_mass, decays, features, lens, logits, scores
from qwlab.worker.inspect.token_edits import TokenEdits, own_heads
from qwlab.worker.pools import Pools
from qwlab.worker.seats import download, upload

GRAPH_ROWS = 32  # a capture holds every layer's tensors until its end: about 1 MiB a row for the 35B model
BUFFERED = ("hidden", "attention", "routing", "decay")  # what a graph keeps
SOURCES = dict.fromkeys(("lens", "logits", "scores", "features"), "hidden") | {"router": "routing"}
PIECES = {"attention": QUERIES_AT_ONCE, "logits": SCORE_SLICE // 2}  # the most tokens of a row in one reduction

Show = Callable[[str, int, Tensor, Tensor | None], None]  # a kind, a layer, its tensor, and any to subtract from that


@dataclass
class Reduction:
    """Tokens of a step that one reduction serves."""

    probe: ProbeSpec
    seat: int  # of the first row; those that read a cache have no other
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)  # of scores
    owners: list[tuple[int, int]] = field(default_factory=list)  # each row of the step, and how many tokens are its
    index: Tensor | None = None  # `tokens` on the device, during the step
    pieces: list[list[Tensor]] = field(default_factory=list)  # on the host, for some layers each

    @cached_property
    def source(self) -> str:
        return SOURCES.get(self.probe.kind, self.probe.kind)

    def deliver(self, results: list[RowResult]) -> None:
        """Once the step is over."""
        wholes = [torch.cat(column, 1) for column in zip(*self.pieces, strict=True)]
        arrays, first = [(t.float() if t.is_floating_point() else t).numpy() for t in wholes], 0
        broken = wholes[0].isnan().numpy() if wholes and self.targets else None
        for row, count in self.owners:
            mine = slice(first, first + count)
            results[row].readings += ((self.probe.name, tuple(array[mine] for array in arrays)),)
            results[row].failed |= broken is not None and bool(broken[mine].any())
            first += count


class PassTaps:
    """The `Taps` of one pass through the layers. A row's edits are all in `by_seat` or all in `by_token`."""

    def __init__(
        self, show: Show, routes: bool, shape: Shape, batch: Batch, by_seat: SeatEdits, by_token: TokenEdits | None
    ) -> None:
        self.routes, self._show, self._shape, self._layer = routes, show, shape, 0
        self._by_seat, self._by_token = by_seat, by_token
        self._seats = batch.seats.clamp(min=0) if shape.steered or shape.masked else batch.seats

    def see(self, kind: str, x: Tensor) -> None:
        self._show(kind, self._layer, x, None)

    def mask(self, logits: Tensor) -> None:
        if self._shape.masked:
            self._by_seat.mask(logits, self._layer, self._seats)
        self._edit("router", logits)

    def heads(self, y: Tensor) -> Tensor:
        self.see("heads", y := self._edit("heads", y))
        return y

    def end_part(self, kind: str, before: Tensor, h: Tensor) -> Tensor:
        """The kernels add a branch as they compute it, so it is found as a difference: just what the stream got."""
        self._show(kind, self._layer, h := self._edit(kind, h, before), before)
        return h

    def end_block(self, h: Tensor) -> Tensor:
        if self._shape.steered:
            h = self._by_seat.steer(h, self._layer, self._seats, projected=self._shape.projected)
        self.see("hidden", h := self._edit("hidden", h))
        self._layer += 1
        return h

    def _edit(self, kind: str, x: Tensor, base: Tensor | None = None) -> Tensor:
        return self._by_token.apply(kind, self._layer, x, base) if self._by_token else x


class Prober:
    def __init__(self, model: Decoder, pools: Pools, seats: Seats) -> None:
        self.model, self.pools, self.seats, self.device = model, pools, seats, model.embedding.device
        self.encoders = DeviceEncoders(model)
        blocks = list(enumerate(model.spec.blocks))
        self._layers = {
            kind: [layer for layer, block in blocks if part in (None, block.mixer, block.ffn)]
            for kind, (part, *_) in KINDS.items()
        }
        self._slots: dict[int, int] = {}  # by seat
        self._by_seat = SeatEdits(model, len(seats.table))
        self._by_token: TokenEdits | None = None  # the current step's

    def prepare(self, rows: list[Row], order: list[int], shape: Shape) -> tuple[list[Reduction], Shape]:
        """Take in the rows' edits. Returns the step's reductions, and the shape of the graph that could run it."""
        inspected, seated, self._by_token = False, self._by_seat.seated, None
        for row in rows:
            if row.seating:
                self._slots[row.seat] = row.seating.slot
            if row.probed or row.edits or row.seat in seated:
                inspected = True
        if not inspected:
            return [], shape
        actions, first = set(), 0
        for row in rows:
            if self._by_seat.take(row):
                actions |= {edit.action for edit in row.edits}
            else:
                self._by_token = self._by_token or TokenEdits(self.model)
                self._by_token.take(row, first, self._slots[row.seat])
            first += row.n
        steered = "add" in actions or "project" in actions
        shape = shape._replace(steered=steered, projected="project" in actions, masked="mask" in actions)
        shape = shape._replace(edited=self._by_token is not None)
        reductions = _reductions(rows, order, self.device)
        buffered = all(each.source in BUFFERED + OF_THE_STATE for each in reductions)
        if reductions and buffered and not shape.prefills and shape.tokens <= GRAPH_ROWS:
            shape, _ = shape._replace(probed=True), self._buffers  # made here, outside the graphs' pool
        return reductions, shape

    def taps(self, shape: Shape, batch: Batch, reductions: Sequence[Reduction], ops: Ops) -> PassTaps:
        """With `reductions` the step is eager."""
        kept: dict[str, list[Tensor]] = defaultdict(list)
        readers: dict[tuple[str, int], list[Reduction]] = defaultdict(list)
        for reduction in reductions:
            for layer in reduction.probe.layers:
                readers[reduction.source, layer].append(reduction)

        def show(kind: str, layer: int, x: Tensor, base: Tensor | None) -> None:
            for reduction in readers.get((kind, layer), ()):
                assert reduction.index is not None
                mine = x.index_select(0, reduction.index)
                if base is not None:
                    mine = mine.float() - base.index_select(0, reduction.index)
                self._read(reduction, mine[:, None], (layer,), ops)
            if shape.probed and not reductions and kind in BUFFERED:
                kept[kind].append(x)
                if len(kept[kind]) == len(self._layers[kind]):
                    torch.stack(kept.pop(kind), 1, out=self._buffers[kind][: len(x)])

        routes = shape.probed or shape.masked or any(reduction.source == "routing" for reduction in reductions)
        if by_token := self._by_token if shape.edited else None:
            routes, by_token.positions = routes or by_token.routes, batch.positions
        return PassTaps(show, routes, shape, batch, self._by_seat, by_token)

    def finish(self, reductions: Sequence[Reduction], graphed: bool, ops: Ops) -> None:
        """After the pass. The scheduler ends a row wherever its recurrent state is to be written or read."""
        # Probes and edits touch `pools.slots.states` here and nowhere else. It must be the true state of each row that
        # has an edit or a probe whose kind is in OF_THE_STATE.
        states = self.pools.slots.states
        if self._by_token:
            self._by_token.write_states(states, self._layers["recurrent"])
            self._by_token = None
        for reduction in reductions:
            source, layers = reduction.source, reduction.probe.layers
            if source in OF_THE_STATE:
                x = states[None, :, self._slots[reduction.seat]]
                x = torch.linalg.vector_norm(x, dim=(-2, -1)) if source == "state" else x.mT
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
        results = self._reduce(reduction, x, layers, ops)
        if self.model.comm.rank == 0:
            reduction.pieces.append([download(tensor) for tensor in results])

    def _reduce(self, reduction: Reduction, x: Tensor, layers: tuple[int, ...], ops: Ops) -> list[Tensor]:
        """The values, and any ids."""
        model, probe = self.model, reduction.probe
        match probe.kind:
            case "routing":
                assert model.spec.experts
                ids, shares = route(x.flatten(0, 1), replace(model.spec.experts, shared_width=0))
                return [t.unflatten(0, x.shape[:2]) for t in (shares, ids.int())]
            case "router":
                return [x.masked_fill(x < MASKED / 2, -torch.inf)]
            case "lens":
                return lens(x, probe.top, model, ops)
            case "logits":
                return logits(x, upload(probe.ids, self.device) if probe.ids else None, model, ops)
            case "scores":
                return scores(x, upload(reduction.targets, self.device), model, ops)
            case "features":
                return features(x, probe.top, *self.encoders.loaded[probe.encoder])
            case "attention":
                at, length = upload(reduction.positions, self.device), reduction.positions[-1] + 1
                pages = self.seats.pages[reduction.seat]
                each = zip(x.unbind(1), (self.pools.caches[layer][0] for layer in layers), strict=True)
                x = torch.stack([attention_mass(q, at, length, keys, pages, probe.bins) for q, keys in each], 1)
            case "decay":
                x = decays(x, [model.blocks[layer].mixer.weights for layer in layers])  # type: ignore[union-attr, misc]
            case "heads":
                x = x.unflatten(2, (len(own_heads(model, layers[0])[0]), -1))
            case "hidden" | "mixer" | "ffn":
                return [x]
        return [self._all_heads(x, layers[0])]

    def _all_heads(self, x: Tensor, layer: int) -> Tensor:
        """From x [tokens, layers, this rank's heads, ...]."""
        if self.model.comm.ranks == 1:
            return x
        mine, count = own_heads(self.model, layer)
        return self.model.comm.sum(F.pad(x, (0, 0) * (x.ndim - 3) + (mine.start, count - mine.stop)).contiguous())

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
    reductions: dict[Any, Reduction] = {}
    first, counts = 0, Counter[ProbeSpec]()
    for index, row in zip(order, rows, strict=True):
        for probe, positions in (row.probed or {}).items():
            step = PIECES.get(probe.kind, len(positions))
            for start in range(0, len(positions), step):
                piece = positions[start : start + step]
                key: Any = "scores" if probe.kind == "scores" else probe
                if probe.kind in ("attention", *OF_THE_STATE):
                    key = probe, index, start
                elif probe.kind == "logits":  # so that few tokens' logits exist at once
                    key, counts[probe] = (probe, counts[probe] // step), counts[probe] + len(piece)
                if (reduction := reductions.get(key)) is None:
                    reduction = reductions[key] = Reduction(probe, row.seat)
                reduction.tokens += [first + position - row.start for position in piece]
                reduction.positions += piece
                reduction.targets += probe.ids if probe.kind == "scores" else ()
                reduction.owners.append((index, len(piece)))
        first += row.n
    for reduction in reductions.values():
        reduction.index = upload(reduction.tokens, device)
    return list(reductions.values())
