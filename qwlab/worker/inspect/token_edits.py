"""One step's edits of single tokens. They index its flat tokens from the host, so that step runs without a graph."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwlab.model.decoder import Decoder
from qwlab.step import Edit, Row
from qwlab.worker.inspect.edits import MASKED, project_out


class Piece(NamedTuple):
    """What one edit does to one row in one layer."""

    tokens: np.ndarray  # of the step
    heads: tuple[int, ...]
    values: np.ndarray  # [tokens, heads if any, width], where an axis of length 1 stands for all


def own_heads(model: Decoder, layer: int) -> tuple[range, int]:
    """This rank's heads of a layer's mixer, and how many there are in all."""
    spec, rank, ranks = model.spec, model.comm.rank, model.comm.ranks
    if spec.blocks[layer].mixer == "attention":
        return spec.attention.heads_of(rank, ranks)[0], spec.attention.heads
    assert spec.delta
    count = spec.delta.value_heads
    return range(count * rank // ranks, count * (rank + 1) // ranks), count


class TokenEdits:
    def __init__(self, model: Decoder) -> None:
        self.routes = False  # whether any masks experts
        self.positions: Tensor | None = None  # the step's, once it runs
        self._model, self._device = model, model.embedding.device
        # By kind and layer, then by place in a row's order and action. All rows' pieces of one list go in together.
        self._pieces: dict[tuple[str, int], dict[tuple[int, str], list[Piece]]] = defaultdict(lambda: defaultdict(list))
        self._states: list[tuple[Edit, int, list[int]]] = []  # with the row's last token, and the slots to write

    def take(self, row: Row, first: int, slot: int) -> None:
        """`first` is the row's first token in the step."""
        for turn, edit in enumerate(row.edits):
            self.routes |= edit.kind == "router"
            if edit.kind == "recurrent":
                # A snapshot at the row's end is filed under a key that includes this edit.
                snapshots = [kept for length, kept in row.snapshots if length == row.start + row.n]
                self._states.append((edit, first + row.n - 1, [slot, *snapshots]))
                continue
            tokens = np.array(edit.positions) + (first - row.start)
            for index, layer in enumerate(edit.layers):
                values = edit.values[:, index % edit.values.shape[1]]
                self._pieces[edit.kind, layer][turn, edit.action].append(Piece(tokens, edit.heads, values))

    def apply(self, kind: str, layer: int, x: Tensor, base: Tensor | None) -> Tensor:
        """x [tokens, width] with its edits. What is written is added to any `base`. Only a router's x is changed."""
        if not (turns := self._pieces.pop((kind, layer), None)):
            return x
        x = x if kind == "router" else x.clone()  # a hook may have kept it
        mine = own_heads(self._model, layer)[0] if kind == "heads" else range(1)
        parts = x.unflatten(1, (len(mine), -1))
        for (_, action), pieces in sorted(turns.items()):
            (tokens, heads, lines), table = map(self._upload, _flatten(pieces, mine, parts.shape[2]))
            if action == "write":
                new = table[lines] if base is None else table[lines] + base[tokens]
            else:
                old, values = parts[tokens, heads], table.to(x.dtype)[lines]
                if action == "mask":
                    new = old.masked_fill(values != 0, MASKED)
                else:
                    new = old + values if action == "add" else project_out(old, values)
            parts[tokens, heads] = new.to(x.dtype)
        return x

    def write_states(self, states: Tensor, delta_layers: list[int]) -> None:
        """After the pass, into `states` [delta layers, slots, heads, value dim, key dim]."""
        assert self.positions is not None
        for edit, token, slots in self._states:
            kept, heads = _among(edit.heads, own_heads(self._model, edit.layers[0])[0])
            values = self._upload(edit.values[0][:, kept % edit.values.shape[2]]).mT
            layers = self._upload(np.array([[delta_layers.index(layer)] for layer in edit.layers]))
            own, ran = self._upload(heads), self.positions[token] >= 0  # a seat that has halted keeps its state
            for slot in slots:
                state = states[:, slot]
                state[layers, own] = torch.where(ran, values, state[layers, own])

    def _upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        if self._device.type == "cuda" and tensor.numel():
            return tensor.pin_memory().to(self._device, non_blocking=True)
        return tensor.to(self._device)


def _among(heads: tuple[int, ...], mine: range) -> tuple[np.ndarray, np.ndarray]:
    """Which of these heads are this rank's, and their numbers on it."""
    every = np.array(heads)
    kept = np.flatnonzero((every >= mine.start) & (every < mine.stop))
    return kept, every[kept] - mine.start


def _flatten(pieces: list[Piece], mine: range, width: int) -> tuple[np.ndarray, np.ndarray]:
    """[3, places]: each place's token, its head and its line of the table; and that table [lines, width]."""
    places, tables, done = [], [], 0
    for tokens, heads, values in pieces:
        kept, own = _among(heads or (0,), mine)
        values = values[:, kept % values.shape[1]] if heads else values[:, None]
        tables.append(np.broadcast_to(values, (len(values), len(own), width)).reshape(-1, width))
        lines = np.arange(len(tokens) * len(own)) % max(len(tables[-1]), 1) + done
        places.append([tokens.repeat(len(own)), np.tile(own, len(tokens)), lines])
        done += len(tables[-1])
    return np.concatenate(places, 1), np.concatenate(tables)
