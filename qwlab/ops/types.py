"""The tensors that describe a step and the caches, as the worker hands them to the model and the ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from qwlab.step import MAX_STOP_IDS

NO_TOKEN, NOT_FINITE = -1, -2  # what sampling reports for padding or a halted seat, and for NaN logits


class Field(IntEnum):
    """Columns of the seat table. Those from TEMPERATURE to FREQUENCY hold the bits of an fp32."""

    POSITION = 0  # the cursor: where TOKEN goes
    TOKEN = 1
    HALTED = 2
    SLOT = 3
    LIMIT = 4
    SEED = 5
    TOP_K = 6
    ADJUSTS = 7  # whether this seat's lines of `bias` and `seen` are in use
    TEMPERATURE = 8
    TOP_P = 9
    MIN_P = 10
    REPETITION = 11
    PRESENCE = 12
    FREQUENCY = 13
    MASKED = 14  # whether its line of `allowed` is in use
    ADAPTER = 15
    STOP_IDS = 16


SEAT_WIDTH = Field.STOP_IDS + MAX_STOP_IDS
IN_PROMPT, GENERATED = 1, 2


class Seats(NamedTuple):
    """What the device knows of the running sequences, a line each."""

    table: Tensor  # int32 [seats, SEAT_WIDTH]
    pages: Tensor  # int32 [seats, most pages]
    bias: Tensor  # fp32 [seats, vocabulary]: logit_bias less the presence and frequency penalties so far
    seen: Tensor  # int8 [seats, vocabulary]: 0, IN_PROMPT or GENERATED
    allowed: Tensor  # uint8 [seats, vocabulary / 8]: a bit for each id


class Pages(NamedTuple):
    """One attention block's cache."""

    keys: Tensor  # [pages, page size, kv heads, head dim]
    values: Tensor


class Slots(NamedTuple):
    """One delta block's cache. A sequence at position 0 ignores what its slot holds."""

    states: Tensor  # fp32 [slots, value heads, value dim, key dim]
    rings: Tensor  # [slots, 4, channels]: the convolution's input at position p is in line p % 4
    journal: Tensor | None = None  # fp32 [tokens of a speculative step, DeltaSpec.journal_parts]
    updates: Tensor | None = None  # fp32 [seats, DEFERRED_STEPS, DeltaSpec.update_parts]


class RowView(NamedTuple):
    """A live row in host numbers, for the plain torch ops."""

    tokens: slice
    position: int
    seat: int
    slot: int
    chunks: list[list[int]]


class Taps(Protocol):
    """Where probes and edits meet one pass through the layers."""

    routes: bool  # whether the routers' logits are wanted

    def see(self, kind: str, x: Tensor) -> None:
        """What a kind of probe is made from, [tokens, ...]. It may be kept, so it must not change afterwards."""

    def mask(self, logits: Tensor) -> None:
        """Add to a router's logits [tokens, experts], in place."""

    def heads(self, y: Tensor) -> Tensor:
        """The input of a mixer's output projection."""

    def end_part(self, kind: str, before: Tensor, h: Tensor) -> Tensor:
        """The residual stream after the "mixer" or the "ffn", which took it from `before` to h."""

    def end_block(self, h: Tensor) -> Tensor:
        """The residual stream for the next block."""


class Places(NamedTuple):
    """Lines of a pool of pages laid end to end, for the plain torch ops."""

    context: list[Tensor]  # for each live row, those of all its tokens so far
    written: Tensor  # those of the step's live tokens
    live: Tensor | None  # which tokens those are, unless all


@dataclass(frozen=True)
class Batch:
    """A step's tokens, flat: first the decode rows, of one token each, then the prefills, then any padding."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]; -1 marks padding and halted seats, for which an op writes to no cache
    seats: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    page_table: Tensor  # [seats, most pages]
    rope: Tensor  # fp32 [longest sequence, 2, pairs]: cos and sin
    decodes: int  # at most this many: a graph has room for more than most steps bring
    prefills: Tensor  # [rows, 4]: first token, tokens (0 for padding), first chunk, chunks
    chunks: Tensor  # [chunks, 4]: first token, tokens (0 for padding), the row's first token, snapshot slot or -1
    # Above 1, the decodes form rows of this many drafted tokens, the last of which may be padding.
    width: int = 1
    adapters: Tensor | None = None  # [tokens]: slots, 0 for none. None if no row has an adapter.
    taps: Taps | None = None
    deferred: Tensor | None = None  # [decodes]: updates that each one's state lacks. None if this step defers none.
    wide_pages: Pages | None = None  # with 8-bit pages, room for one block's in the activations' type
    shifts: Tensor | None = None  # [seats]: a token's line in `rope` is its position plus this. None if all are 0.
    # Each is a token and host rows [n, hidden], which stand in for n embeddings from that token on.
    images: Sequence[tuple[int, Tensor]] = ()
    next_images: Sequence[tuple[int, Tensor]] = ()  # the same for the tokens that follow, which the draft head reads

    def embed(self, table: Tensor) -> Tensor:
        h = torch.nn.functional.embedding(self.tokens, table)
        for first, rows in self.images:
            h[first : first + len(rows)].copy_(rows, non_blocking=h.is_cuda)
        return h

    @cached_property
    def decode_positions(self) -> Tensor:
        """[decodes]: `positions`, but -1 from the first prefill on."""
        positions = self.positions[: self.decodes]
        if not (self.decodes and len(self.prefills)):
            return positions
        return positions.masked_fill(torch.arange(self.decodes, device=positions.device) >= self.prefills[0, 0], -1)

    @cached_property
    def rows(self) -> list[RowView]:
        """Reads the device, so kernels never use it."""
        positions, seats, slots, chunks = (t.tolist() for t in (self.positions, self.seats, self.slots, self.chunks))
        long = [prefill for prefill in self.prefills.tolist() if prefill[1]]
        firsts = range(0, long[0][0] if long else self.decodes, self.width)
        short = [[first, sum(p >= 0 for p in positions[first : first + self.width]), 0, 0] for first in firsts]
        return [
            RowView(
                slice(first, first + n), positions[first], seats[first], slots[first], chunks[chunk : chunk + count]
            )
            for first, n, chunk, count in short + long
            if positions[first] >= 0
        ]

    @cached_property
    def rotations(self) -> Tensor:
        if self.shifts is None:
            return self.rope[self.positions]
        return self.rope[(self.positions + self.shifts[self.seats]).masked_fill_(self.positions < 0, 0)]

    def places(self, page_size: int) -> Places:
        """Worked out once for all blocks."""
        if "_places" not in vars(self):
            offsets, context, written = torch.arange(page_size, device=self.tokens.device), [], []
            for row in self.rows:
                length = row.position + row.tokens.stop - row.tokens.start
                pages = self.page_table[row.seat, : -(-length // page_size), None].long()
                context.append((pages * page_size + offsets).flatten()[:length])
                written.append(context[-1][row.position :])
            lines = torch.cat([offsets[:0], *written])
            vars(self)["_places"] = Places(
                context, lines, None if len(lines) == len(self.tokens) else self.positions >= 0
            )
        return vars(self)["_places"]
