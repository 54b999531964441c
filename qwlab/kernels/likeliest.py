"""A row's likeliest tokens. One launch takes the best of each part of the vocabulary, a second the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.launch import ceil_div, launch, power_of_two, wait
from qwlab.step import MAX_TOP_LOGPROBS

PART, MOST, LOWEST = map(tl.constexpr, (4096, MAX_TOP_LOGPROBS, 1 - 2**63))


@triton.jit
def _ordered(bits):
    """From a float's bits to an integer that sorts like it, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _largest(keys, top):
    """[MOST], largest first. A key is a logit above its id, so no two are equal."""
    best = tl.full((MOST,), LOWEST, tl.int64)
    for rank in range(top):
        key = tl.max(keys)
        best, keys = tl.where(tl.arange(0, MOST) == rank, key, best), tl.where(keys == key, LOWEST, keys)
    return best


@triton.jit
def _log_sum(x):
    most = tl.maximum(tl.max(x), -1e30)
    return most + tl.log(tl.sum(tl.exp(x - most)))


@triton.jit(do_not_specialize=["top"])
def _best_of_part(logits, keys, log_sums, top, VOCAB: tl.constexpr, STRIDE: tl.constexpr, PDL: tl.constexpr):
    row, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * PART + tl.arange(0, PART)
    part = row * tl.num_programs(0) + tl.program_id(0)
    wait(PDL)
    x = tl.load(logits + row * STRIDE + ids, ids < VOCAB, -float("inf"))
    mine = _ordered(x.to(tl.int32, bitcast=True)).to(tl.int64) << 32 | VOCAB - ids
    tl.store(keys + part * MOST + tl.arange(0, MOST), _largest(tl.where(ids < VOCAB, mine, LOWEST), top))
    tl.store(log_sums + part, _log_sum(x))


@triton.jit(do_not_specialize=["top"])
def _best_of_row(keys, log_sums, out, top, VOCAB: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr,
                 PDL: tl.constexpr):  # fmt: skip
    row, parts, every = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK * MOST)
    wait(PDL)
    normaliser = _log_sum(tl.load(log_sums + row * PARTS + parts, parts < PARTS, -float("inf")))
    best = _largest(tl.load(keys + row * PARTS * MOST + every, every < PARTS * MOST, LOWEST), top)
    logprobs = _ordered((best >> 32).to(tl.int32)).to(tl.float32, bitcast=True) - normaliser
    ranks = tl.arange(0, MOST)
    tl.store(out + (row * top + ranks) * 2, VOCAB - best.to(tl.int32), ranks < top)
    tl.store(out + (row * top + ranks) * 2 + 1, logprobs.to(tl.int32, bitcast=True), ranks < top)


def likeliest(logits: Tensor, top: int) -> Tensor:
    rows, vocab = logits.shape
    parts = ceil_div(vocab, PART.value)
    keys, log_sums = logits.new_empty(rows, parts, MOST.value, dtype=torch.int64), logits.new_empty(rows, parts)
    out = logits.new_empty(rows, top, 2, dtype=torch.int32)
    launch(_best_of_part, (parts, rows), logits, keys, log_sums, top, VOCAB=vocab, STRIDE=logits.stride(0), num_warps=8)
    launch(
        _best_of_row,
        (rows,),
        keys,
        log_sums,
        out,
        top,
        VOCAB=vocab,
        PARTS=parts,
        BLOCK=power_of_two(parts),
        num_warps=8,
    )
    return out
