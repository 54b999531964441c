"""Experts that live in host memory, and the least-recently-used cache of them on the device.

Blocks whose experts are stored alike share a pool of lines, an expert to a line. A block never evicts its own experts
or those of the block before it, so one can be fetched while the other computes. A pool therefore has room for two.
"""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from qwlab.ops.quant import Matrix
from qwlab.ops.weights import named_tensors

Stacks = tuple[Matrix, ...]  # gate, up and down
PIECE_BYTES = 2**15  # what a program of the copying kernel moves at once
EMPTY, PASSING = -1, 0  # the stamps of the lines that go first


class ExpertPool:
    def __init__(self, blocks: Sequence[Stacks], lines: int, tally: Tensor) -> None:
        """`tally` is int64 [2]: how many experts have been wanted, which is also the clock, and how many fetched."""
        self.tally, self.count = tally, blocks[0][0].shape[0]
        self.stacks = tuple(_with_lines(matrix, lines) for matrix in blocks[0])
        self.stamps = tally.new_empty(lines)  # when each line was last wanted
        self.owners = tally.new_empty(lines, dtype=torch.int32)  # each line's place in the flattened table, or -1
        self.table = tally.new_empty(len(blocks), self.count, dtype=torch.int32)  # each expert's line, or -1
        self.clear()

    def clear(self) -> None:
        self.stamps.fill_(EMPTY)
        self.owners.fill_(-1)
        self.table.fill_(-1)


class ExpertCache:
    """One block's view of its pool."""

    def __init__(self, pool: ExpertPool, index: int, stacks: Stacks) -> None:
        self.pool, self.index, self.lines = pool, index, pool.table[index]
        pairs = zip(named_tensors(stacks), named_tensors(pool.stacks), strict=True)
        self.copies = [(source, target) for (_, source), (_, target) in pairs]
        # For the kernels. Each piece of an expert: its two addresses, the bytes from one expert to the next, its own.
        self.pieces = pool.tally.new_tensor(
            [
                (source.data_ptr() + at, target.data_ptr() + at, size, min(size - at, PIECE_BYTES))
                for source, target in self.copies
                for size in [source.nbytes // len(source)]
                for at in range(0, size, PIECE_BYTES)
            ]
        )
        self.missed = self.lines.new_zeros(1 + pool.count)  # how many experts are to be copied, then which
        # In a step of more than `long_step` tokens, every expert is fetched, on `stream`, while the block before runs.
        self.long_step = 2**31
        self.stream: Any = None
        self.leads = False
        self.following: ExpertCache | None = None

    def keeps(self, tokens: int, picks: int) -> bool:
        """A step that wants more experts than fit would evict each before its next use, so its own go first instead."""
        share = 1 - (1 - picks / self.pool.count) ** tokens
        return share * self.pool.table.numel() <= len(self.pool.stamps)


def fetch(cache: ExpertCache, experts: Tensor, keep: bool) -> None:
    """Bring these experts, in rising order, into the pool. `cache.lines` then says where each is."""
    pool, first = cache.pool, cache.index * cache.pool.count
    missed = experts[cache.lines[experts] < 0]
    guarded = (pool.owners >= max(first - pool.count, 0)) & (pool.owners < first + pool.count)
    lines = pool.stamps.masked_fill(guarded, 2**62).argsort(stable=True)[: len(missed)]
    evicted = pool.owners[lines]
    pool.table.view(-1)[evicted[evicted >= 0]] = -1
    pool.owners[lines], cache.lines[missed], pool.stamps[lines] = (first + missed).int(), lines.int(), PASSING
    pool.tally += pool.tally.new_tensor([len(experts), len(missed)])
    if keep:
        pool.stamps[cache.lines[experts]] = pool.tally[0]
    for source, target in cache.copies:
        target[lines] = source[missed]


def _with_lines(matrix: Matrix, lines: int) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix.new_empty(lines, *matrix.shape[1:])
    values = {field.name: getattr(matrix, field.name) for field in fields(matrix)}
    changes: dict[str, Any] = {name: _with_lines(t, lines) for name, t in values.items() if isinstance(t, Tensor)}
    return replace(matrix, **changes)
