"""Edits that a graph can make: those that steer, project or mask every token of a row alike.

They stand in tables with a line for each seat, which are made on first use. The plan counts them.
"""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from qwlab.model.decoder import Decoder
from qwlab.step import Edit, Row

MASKED = -30_000.0  # added to a router's logit; finite in float16


def project_out(h: Tensor, unit: Tensor) -> Tensor:
    """In fp32, h [..., hidden] less its part along `unit`."""
    return h - (h.float() * unit).sum(-1, keepdim=True) * unit


class SeatEdits:
    def __init__(self, model: Decoder, seats: int) -> None:
        self.seated: dict[int, list[Edit]] = {}  # the other seats' lines of the tables are zero
        self._model, self._seats = model, seats

    def take(self, row: Row) -> bool:
        """Make the row's seat hold its edits. False if the tables cannot hold them all; they then hold none."""
        old = self.seated.get(row.seat, [])
        whole = all(len(edit.positions) == row.n for edit in row.edits)
        if whole and [edit.digest for edit in old] == [edit.digest for edit in row.edits]:
            return True
        fits = whole and _fit_tables(row)
        new = self.seated[row.seat] = list(row.edits) if fits else []
        self._write(row.seat, new, {edit.action for edit in old + new})
        if not new:
            del self.seated[row.seat]
        return fits

    def steer(self, h: Tensor, layer: int, seats: Tensor, *, projected: bool) -> Tensor:
        vectors = self._vectors[layer].index_select(0, seats)
        if not projected:
            return h + vectors
        projects = self._projects[layer].index_select(0, seats).bool()
        return torch.where(projects, project_out(h, vectors).to(h.dtype), h + vectors)

    def mask(self, logits: Tensor, layer: int, seats: Tensor) -> None:
        logits += self._offsets[layer].index_select(0, seats)

    def _write(self, seat: int, edits: list[Edit], actions: set[str]) -> None:
        """The seat's lines in the tables that these actions use."""

        def total(table: Tensor, *which: str) -> Tensor:
            lines = torch.zeros(table[:, seat].shape, dtype=torch.float32, device="cpu")
            for edit in edits:
                if edit.action in which:
                    lines[list(edit.layers)] += 1 if table.shape[2] == 1 else torch.from_numpy(edit.values[0])
            return lines

        def put(table: Tensor, lines: Tensor) -> None:
            lines = lines.to(table.dtype)
            table[:, seat] = lines.pin_memory().to(table.device, non_blocking=True) if table.is_cuda else lines

        if actions & {"add", "project"}:
            put(self._vectors, total(self._vectors, "add", "project"))
        if "project" in actions:
            put(self._projects, total(self._projects, "project"))
        if "mask" in actions:
            put(self._offsets, total(self._offsets, "mask").clamp(max=1) * MASKED)

    @cached_property
    def _vectors(self) -> Tensor:
        return self._table(self._model.spec.hidden_size)

    @cached_property
    def _projects(self) -> Tensor:
        """1 where the vector is a direction to remove."""
        return self._table(1)

    @cached_property
    def _offsets(self) -> Tensor:
        assert self._model.spec.experts
        return self._table(self._model.spec.experts.count)

    def _table(self, width: int) -> Tensor:
        return self._model.embedding.new_zeros(len(self._model.blocks), self._seats, width)


def _fit_tables(row: Row) -> bool:
    """A layer has one vector: a sum to add, or a single direction to remove."""
    if any(edit.action == "write" for edit in row.edits):
        return False
    users = Counter(layer for edit in row.edits if edit.kind == "hidden" for layer in edit.layers)
    return all(users[layer] == 1 for edit in row.edits if edit.action == "project" for layer in edit.layers)
