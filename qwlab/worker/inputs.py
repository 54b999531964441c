"""A step's rows as one flat run of int32, which is all that a pass through the model needs from the host."""

from typing import NamedTuple

from torch import Tensor

from qwlab.step import CHUNK, Row


class Shape(NamedTuple):
    """How many of each. A CUDA graph has one Shape, and takes any step that it can pad to it."""

    tokens: int
    decodes: int
    prefills: int
    chunks: int
    sampled: int
    width: int = 1  # tokens in each decode row
    adapted: bool = False
    probed: bool = False  # it leaves what probes are made from in their buffers
    steered: bool = False
    projected: bool = False
    masked: bool = False  # some row has masks on experts
    edited: bool = False  # it has edits of single tokens, which no graph can make
    shifted: bool = False  # some row has an image, or comes after one
    pictured: bool = False  # it has tokens of an image, which no graph can take

    @property
    def inspected(self) -> bool:
        return self.probed or self.steered or self.masked or self.edited

    def holds(self, need: "Shape") -> bool:
        """Whether a step of that shape can be padded to this one."""
        if self.width != need.width or (not self.prefills and need.sampled < need.tokens):
            return False  # a graph with no prefills samples after every token
        return bool(self.prefills) == bool(need.prefills) and all(
            mine >= theirs for mine, theirs in zip(self[:5], need[:5], strict=True)
        )

    @property
    def lengths(self) -> list[int]:
        return [self.tokens, self.tokens, self.tokens, 4 * self.prefills, 4 * self.chunks, self.sampled]


class Inputs(NamedTuple):
    """The host's lists. `ops.types.Batch` describes them; `sampled` indexes the tokens that a token is chosen after."""

    tokens: list[int]
    positions: list[int]
    seats: list[int]
    prefills: list[int]
    chunks: list[int]
    sampled: list[int]
    width: int = 1

    @property
    def shape(self) -> Shape:
        decodes = self.prefills[0] if self.prefills else len(self.tokens)
        prefills, chunks = len(self.prefills) // 4, len(self.chunks) // 4
        return Shape(len(self.tokens), decodes, prefills, chunks, len(self.sampled), self.width)

    def pack(self, shape: Shape) -> list[int]:
        packed: list[int] = []
        for values, length, padding in zip(self[:6], shape.lengths, (0, 0, -1, 0, 0, -1), strict=True):
            packed += values + [padding] * (_aligned(length) - len(values))
        return packed


def _aligned(length: int) -> int:
    """Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes."""
    return -(-length // 4) * 4


def unpack(packed: Tensor, shape: Shape) -> list[Tensor]:
    """Views of what `Inputs.pack` wrote, in the order of its fields."""
    views, first = [], 0
    for length in shape.lengths:
        views.append(packed[first : first + length])
        first += _aligned(length)
    return views


def is_decode(row: Row) -> bool:
    """Only the chunked kernels store snapshots, so a row with one is a prefill even if it has one token."""
    return not row.tokens or (row.n == 1 and not (row.snapshots or row.chunked))


def flatten(rows: list[Row]) -> Inputs:
    """The decode rows must come first."""
    inputs = Inputs([], [], [], [], [], [], rows[0].n if rows[0].drafts else 1)
    tokens, positions, seats, prefills, chunks, sampled, width = inputs
    for row in rows:
        first, n = len(tokens), row.n
        tokens += row.tokens or (-1, *(row.drafts or ()))
        positions += range(row.start, row.start + n) if row.tokens else (-1,) * n
        seats += [row.seat] * n
        if row.sample:
            sampled += range(first + n - width, first + n)
        if is_decode(row):
            continue
        first_chunk, done = len(chunks) // 4, 0
        for length, slot in (*row.snapshots, (row.start + n, -1)):
            end = length - row.start
            for start in range(done, end, CHUNK):
                chunks += (first + start, min(CHUNK, end - start), first, slot if start + CHUNK >= end else -1)
            done = end
        prefills += (first, n, first_chunk, len(chunks) // 4 - first_chunk)
    return inputs
