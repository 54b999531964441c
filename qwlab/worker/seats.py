"""The device's tables of running sequences, and the writes that a Step makes to them."""

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from qwlab.memory import MemoryPlan
from qwlab.ops.types import GENERATED, IN_PROMPT, SEAT_WIDTH, Field, Seats
from qwlab.step import MAX_STOP_IDS, Row, Seating


def staged(values: Sequence[int], device: torch.device) -> Tensor:
    """int32 host memory that can be copied to `device` without waiting for it."""
    tensor = torch.frombuffer(array("i", values), dtype=torch.int32)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Sequence[int], device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=device.type == "cuda")


def download(tensor: Tensor) -> Tensor:
    """A host copy, which is valid once the current stream has got this far."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=tensor.is_cuda)


def seat_line(seating: Seating) -> list[int]:
    sampling = seating.sampling
    line = [0] * Field.STOP_IDS + [*sampling.stop_ids] + [-1] * (MAX_STOP_IDS - len(sampling.stop_ids))
    line[Field.SLOT], line[Field.LIMIT], line[Field.ADAPTER] = seating.slot, seating.limit, seating.adapter
    line[Field.TOP_K], line[Field.ADJUSTS], line[Field.MASKED] = sampling.top_k, sampling.adjusts_logits, seating.masked
    line[Field.SEED] = (sampling.seed + 2**31) % 2**32 - 2**31
    reals = (sampling.temperature, sampling.top_p, sampling.min_p)
    reals += (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)  # type: ignore[assignment]
    line[Field.TEMPERATURE : Field.FREQUENCY + 1] = struct.unpack("6i", struct.pack("6f", *reals))
    return line


class SeatTables:
    def __init__(self, plan: MemoryPlan, vocab_size: int, device: torch.device) -> None:
        # A multiple of 16, or Triton would compile the kernels again for some lengths.
        self._width = -(-plan.max_sequence_length // (16 * plan.page_size)) * 16
        self._pages_at = plan.seats * SEAT_WIDTH
        # Both tables share a tensor, so that one scatter makes all of a step's writes.
        self._packed = torch.zeros(self._pages_at + plan.seats * self._width, dtype=torch.int32, device=device)
        self.seats = Seats(
            self._packed[: self._pages_at].view(plan.seats, -1),
            self._packed[self._pages_at :].view(plan.seats, -1),
            torch.empty(plan.seats, vocab_size, dtype=torch.float32, device=device),
            torch.empty(plan.seats, vocab_size, dtype=torch.int8, device=device),
            torch.empty(plan.seats, -(-vocab_size // 8), dtype=torch.uint8, device=device),
        )

    def update(self, rows: list[Row]) -> None:
        places: list[int] = []
        values: list[int] = []
        for row in rows:
            if row.seating:
                places += range(row.seat * SEAT_WIDTH, (row.seat + 1) * SEAT_WIDTH)
                values += seat_line(row.seating)
                if row.seating.sampling.adjusts_logits:
                    self._start_penalties(row.seat, row.seating)
            if row.allowed is not None or (row.seating and row.seating.masked):
                self._allow(row.seat, row.allowed)
            if row.pages:
                first = self._pages_at + row.seat * self._width + row.first_page
                places += range(first, first + len(row.pages))
                values += row.pages
        if places:
            where, what = upload(places + values, self._packed.device).chunk(2)
            self._packed[where] = what

    def _allow(self, seat: int, bits: bytes | None) -> None:
        line = self.seats.allowed[seat]
        if not bits:
            line.fill_(255)
            return
        mask = torch.frombuffer(bytearray(bits[: len(line)].ljust(len(line), b"\0")), dtype=torch.uint8)
        line.copy_(mask.pin_memory() if line.is_cuda else mask, non_blocking=line.is_cuda)

    def _start_penalties(self, seat: int, seating: Seating) -> None:
        bias, seen, sampling = self.seats.bias[seat].zero_(), self.seats.seen[seat].zero_(), seating.sampling
        for tokens, mark in ((seating.prompt, IN_PROMPT), (seating.generated, GENERATED)):
            if tokens:
                seen.index_fill_(0, upload(tokens, seen.device).long(), mark)
        amounts = dict(sampling.logit_bias)
        for token in seating.generated:
            amounts[token] = amounts.get(token, 0.0) - sampling.frequency_penalty
        for token in set(seating.generated):
            amounts[token] -= sampling.presence_penalty
        if amounts:
            bits = array("i", array("f", amounts.values()).tobytes())
            where, what = upload([*amounts, *bits], bias.device).chunk(2)
            bias[where] = what.view(torch.float32)
