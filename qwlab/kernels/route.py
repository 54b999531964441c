"""Choosing each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.launch import ceil_div, launch, power_of_two, silu, wait
from qwlab.spec import ExpertSpec


@triton.jit
def top_experts(logits, EXPERTS: tl.constexpr, PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr,
                RENORMALIZE: tl.constexpr):  # fmt: skip
    """Ids and shares [tokens, PICK_BLOCK] from logits [tokens, a power of two]. Ids are in range even for NaN.

    An integer that sorts like the logit carries the id in its low bits, so a pick is a single maximum. A 16-bit logit
    leaves those bits free.
    """
    every = tl.arange(0, logits.shape[1])[None, :]
    wide = tl.where(every < EXPERTS, logits.to(tl.float32), -float("inf"))
    bits = wide.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    SPARE: tl.constexpr = 4096 if logits.dtype == tl.float32 else 1
    if SPARE > 1:
        keys = keys.to(tl.int64) * SPARE
    LOWEST: tl.constexpr = -(2**31) * SPARE
    keys = tl.where(every < EXPERTS, (keys & -4096) | (4095 - every), LOWEST)
    picks = tl.arange(0, PICK_BLOCK)[None, :]
    best = tl.zeros((logits.shape[0], PICK_BLOCK), keys.dtype)
    for pick in tl.static_range(PICKS):
        key = tl.max(keys, 1, keep_dims=True)
        best = tl.where(picks == pick, key, best)
        keys = tl.where(keys == key, LOWEST, keys)
    ids = tl.where(picks < PICKS, 4095 - (best & 4095), 0).to(tl.int32)
    bits = ((best & -4096) // SPARE).to(tl.int32)
    chosen = tl.abs(bits).to(tl.float32, bitcast=True) * tl.where(bits < 0, -1.0, 1.0)
    chosen = tl.where(picks < PICKS, chosen, -float("inf"))
    top = tl.max(chosen, 1, keep_dims=True)
    shares = tl.exp(chosen - top)
    if RENORMALIZE:
        return ids, shares / tl.sum(shares, 1, keep_dims=True)
    else:
        return ids, shares / tl.sum(tl.exp(wide - top), 1, keep_dims=True)


@triton.jit
def reroute(logits, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr,
            RENORMALIZE: tl.constexpr, WARPS: tl.constexpr):  # fmt: skip
    """One token's ids and shares. Every warp routes its own copy, so the picks need no barriers."""
    every = tl.arange(0, EXPERT_BLOCK)[None, :] + tl.zeros((WARPS, 1), tl.int32)
    ids, shares = top_experts(tl.load(logits + every, every < EXPERTS, 0.0), EXPERTS, PICKS, PICK_BLOCK, RENORMALIZE)
    return ids, shares


@triton.jit(do_not_specialize=["tokens"])
def _route(inputs, shares, counts, members, shared, tokens, STRIDE: tl.constexpr, SHARED: tl.constexpr,
           EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr,
           RENORMALIZE: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program routes TOKENS tokens, and forms their shared expert's activations."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    live = token < tokens
    line = inputs + token * STRIDE
    every, picks = tl.arange(0, EXPERT_BLOCK)[None, :], tl.arange(0, PICK_BLOCK)[None, :]
    wait(PDL)
    logits = tl.load(line + 2 * SHARED + every, live & (every < EXPERTS), 0.0)
    if SHARED:
        mix = tl.sigmoid(tl.load(line + 2 * SHARED + EXPERTS, live, 0.0).to(tl.float32))
        for first in tl.static_range(0, SHARED, 512):
            columns = first + tl.arange(0, 512)[None, :]
            inside = live & (columns < SHARED)
            gate = tl.load(line + columns, inside, 0.0).to(tl.float32)
            up = tl.load(line + SHARED + columns, inside, 0.0).to(tl.float32)
            tl.store(shared + token * SHARED + columns, silu(gate) * up * mix, inside)
    ids, share = top_experts(logits, EXPERTS, PICKS, PICK_BLOCK, RENORMALIZE)
    picked, pair = live & (picks < PICKS), token * PICKS + picks
    tl.store(shares + pair, share, picked)
    # An expert's members land in any order, but no result depends on that order.
    rank = tl.atomic_add(counts + ids, 1, picked, sem="relaxed")
    tl.store(members + ids.to(tl.int64) * tokens + rank, pair, picked)


@triton.jit
def _add(a, b):
    return a + b


@triton.jit
def find_tile(counts, every, tile, tokens, EXPERTS: tl.constexpr, BLOCK_T: tl.constexpr):
    """The expert of one of all experts' tiles, where its tokens start in `members`, and how many: none if spare.

    An int64 count has in its upper half the expert's line in a cache, which is then given in the expert's place.
    """
    if counts is None:
        return tl.cast(0, tl.int64), tile.to(tl.int64) * BLOCK_T, tl.minimum(tokens - tile * BLOCK_T, BLOCK_T)
    else:
        each = tl.load(counts + every, every < EXPERTS, 0).to(tl.int32)
        tiles_each = (each + BLOCK_T - 1) // BLOCK_T
        rank = (tile + tiles_each - tl.associative_scan(tiles_each, 0, _add)) * BLOCK_T
        # One reduction finds all three.
        packed = (rank.to(tl.int64) << 32) + (every << 16) + tl.minimum(each - rank, BLOCK_T)
        found = tl.reduce(tl.where((rank >= 0) & (rank < each), packed, 0), 0, _add)
        expert = found >> 16 & 0xFFFF
        line = expert
        if counts.dtype.element_ty == tl.int64:
            line = tl.load(counts + expert) >> 32
        return line, expert * tokens + (found >> 32), (found & 0xFFFF).to(tl.int32)


def sizes(spec: ExpertSpec) -> dict[str, int]:
    return {
        "SHARED": spec.shared_width,
        "EXPERTS": spec.count,
        "EXPERT_BLOCK": power_of_two(spec.count),
        "PICKS": spec.picks,
        "PICK_BLOCK": power_of_two(spec.picks),
    }


def route(inputs: Tensor, spec: ExpertSpec, counts: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor], Tensor]:
    """Shares [tokens, picks], the routing that `matmul` takes, and the shared expert's mixed activations.

    `counts` is a zero for each expert.
    """
    tokens = len(inputs)
    shares = inputs.new_empty(tokens, spec.picks, dtype=torch.float32)
    members = inputs.new_empty(spec.count, tokens, dtype=torch.int32)
    shared = inputs.new_empty(tokens, spec.shared_width)
    launch(
        _route, (ceil_div(tokens, 4),), inputs, shares, counts, members, shared, tokens,
        STRIDE=inputs.stride(0), RENORMALIZE=spec.renormalize, TOKENS=4, **sizes(spec),
    )  # fmt: skip
    return shares, (counts, members), shared
