"""Each seat's steering vectors and masks on experts, in tables that are made on first use. The plan counts them."""

from functools import cached_property

import torch
from torch import Tensor

from qwlab.model.decoder import Decoder
from qwlab.step import Edit

MASKED = -30_000.0  # added to a router's logit; finite in float16


class Edits:
    def __init__(self, model: Decoder, seats: int) -> None:
        self.by_seat: dict[int, Edit] = {}  # the other seats' lines of the tables are zero
        self._model, self._seats = model, seats

    @cached_property
    def vectors(self) -> Tensor:
        """[layers, seats, hidden]."""
        return self._table(self._model.spec.hidden_size)

    @cached_property
    def offsets(self) -> Tensor:
        """[layers, seats, experts]."""
        assert self._model.spec.experts
        return self._table(self._model.spec.experts.count)

    def seat(self, seat: int, edit: Edit | None) -> None:
        if old := self.by_seat.pop(seat, None):
            if old.vectors:
                self.vectors[:, seat].zero_()
            if old.masks:
                self.offsets[:, seat].zero_()
        if edit:
            self.by_seat[seat] = edit
            if edit.vectors:
                lines = {layer: torch.frombuffer(v, dtype=torch.float32) for layer, v in edit.vectors.items()}
                _write(self.vectors[:, seat], lines)
            if edit.masks:
                blank = torch.zeros(self.offsets.shape[2], device="cpu")
                lines = {
                    layer: blank.index_fill(0, blank.new_tensor([*ids], dtype=torch.long), MASKED)
                    for layer, ids in edit.masks.items()
                }
                _write(self.offsets[:, seat], lines)

    def _table(self, width: int) -> Tensor:
        return self._model.embedding.new_zeros(len(self._model.blocks), self._seats, width)


def _write(table: Tensor, lines: dict[int, Tensor]) -> None:
    host = torch.zeros(table.shape, dtype=table.dtype, device="cpu", pin_memory=table.is_cuda)
    for layer, line in lines.items():
        host[layer] = line
    table.copy_(host.to(table.device, non_blocking=table.is_cuda))
