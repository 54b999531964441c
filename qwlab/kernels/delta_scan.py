"""The gated delta rule for long rows; `ops/delta_scan.py` has the formulas.

Whatever does not depend on the state is done for all chunks at once. Only `_walk` takes them in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.delta import gates, sizes, unit
from qwlab.kernels.launch import card_of, ceil_div, launch, silu, wait
from qwlab.kernels.norm import gated_norm_
from qwlab.ops.delta import split_inputs
from qwlab.ops.types import Batch, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import DeltaSpec
from qwlab.step import CHUNK


@triton.jit
def _history(x, ring, token, row_first, position, channels, live, STRIDE: tl.constexpr, CHANNELS: tl.constexpr):
    """The convolution's input for tokens of a row, or, before the row's first, what the ring kept."""
    line = tl.where(token >= row_first, x + token.to(tl.int64) * STRIDE, ring + (position & 3) * CHANNELS)
    return tl.load(line + channels, live & (position >= 0), 0.0)


@triton.jit
def _convolve(x, conv, rings, mixed, chunks, positions, slots, STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
              HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
              PDL: tl.constexpr):  # fmt: skip
    """One program takes DK channels of one chunk: a query head, a key head, or some values."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    part, chunk = tl.program_id(0), chunks + tl.program_id(1) * 4
    first, count, row_first, snapshot = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
    position, ring = tl.load(positions + first), rings + tl.load(slots + first).to(tl.int64) * 4 * CHANNELS
    channels = part * DK + tl.arange(0, DK)[None, :]
    inside = channels < CHANNELS
    taps = [tl.load(conv + tap * CHANNELS + channels, inside, 0.0).to(tl.float32) for tap in (0, 1, 2, 3)]
    wait(PDL)
    for start in range(0, count, BLOCK):
        offset = start + tl.arange(0, BLOCK)[:, None]
        live = inside & (offset < count)
        y = tl.zeros((BLOCK, DK), tl.float32)
        for tap in tl.static_range(4):
            u = _history(x, ring, first + offset - 3 + tap, row_first, position + offset - 3 + tap, channels, live,
                         STRIDE, CHANNELS)  # fmt: skip
            y += u.to(tl.float32) * taps[tap]
        y = silu(y)
        if part < 2 * KEY_HEADS:
            y = unit(y) * tl.where(part < KEY_HEADS, DK**-0.5, 1.0)
        tl.store(mixed + (first + offset).to(tl.int64) * CHANNELS + channels, y, live)
    if (snapshot >= 0) & (count > 0):
        back = count - 4 + tl.arange(0, 4)[:, None]
        wanted = inside & (back > count - 4)
        last = _history(x, ring, first + back, row_first, position + back, channels, wanted, STRIDE, CHANNELS)
        tl.store(rings + (snapshot.to(tl.int64) * 4 + ((position + back) & 3)) * CHANNELS + channels, last, wanted)


@triton.jit
def _keep_rings(x, rings, prefills, positions, slots, STRIDE: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
                PDL: tl.constexpr):  # fmt: skip
    """Store each row's last inputs. It is a launch of its own because several programs above read the old ones."""
    prefill = prefills + tl.program_id(1) * 4
    first, count = tl.load(prefill), tl.load(prefill + 1)
    position, slot = tl.load(positions + first), tl.load(slots + first).to(tl.int64)
    back = count - 4 + tl.arange(0, 4)[:, None]
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = (back >= 0) & (channels < CHANNELS)
    wait(PDL)
    last = tl.load(x + (first + back).to(tl.int64) * STRIDE + channels, live)
    tl.store(rings + (slot * 4 + ((position + back) & 3)) * CHANNELS + channels, last, live)


@triton.jit
def _solve(x, mixed, decay_rate, dt_bias, solved, scores, totals, chunks, STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr,
           HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CHUNK: tl.constexpr,
           PDL: tl.constexpr):  # fmt: skip
    """One program forms G, D * Q K^T, and the inverse times beta, for one value head of one chunk."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, index = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(chunks + index * 4), tl.load(chunks + index * 4 + 1)
    wait(PDL)
    if count == 0:
        return
    offset = tl.arange(0, CHUNK)
    token, live = first.to(tl.int64) + offset, offset < count
    b_at = x + token * STRIDE + CHANNELS + HEADS * DV + head
    b, a = tl.load(b_at, live, 0.0), tl.load(b_at + HEADS, live, 0.0)
    beta, g = gates(b, a, tl.load(decay_rate + head), tl.load(dt_bias + head))
    total = tl.cumsum(tl.where(live, g, 0.0), 0)
    q_at = mixed + token[:, None] * CHANNELS + head // (HEADS // KEY_HEADS) * DK + tl.arange(0, DK)[None, :]
    q, k = tl.load(q_at, live[:, None], 0.0), tl.load(q_at + KEY_HEADS * DK, live[:, None], 0.0)
    i, j = offset[:, None], offset[None, :]
    decay = tl.where(i >= j, tl.exp(tl.minimum(total[:, None] - total[None, :], 0.0)), 0.0)
    line = (index.to(tl.int64) * HEADS + head) * CHUNK
    tl.store(totals + line + offset, total)
    tl.store(scores + (line + i) * CHUNK + j, decay * tl.dot(q, k.T))

    # Invert diagonal blocks of 2, 4, ... 64: [[A, 0], [C, B]] has the inverse [[A', 0], [-B' C A', B']].
    # Entries stay near 1, so fp16 operands give the accuracy of tf32 at twice its speed.
    OPERAND: tl.constexpr = solved.dtype.element_ty
    lower = tl.where(i > j, beta[:, None] * decay * tl.dot(k, k.T), 0.0)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        corner = tl.where((i ^ j) >> level == 1, lower, 0.0).to(OPERAND)
        known = inverse.to(OPERAND)
        inverse -= tl.dot(tl.dot(known, corner).to(OPERAND), known)
    tl.store(solved + (line + i) * CHUNK + j, inverse * tl.where(live, beta, 0.0)[None, :])


@triton.jit
def _walk(mixed, solved, scores, totals, states, out, prefills, chunks, positions, slots, STRIDE: tl.constexpr,
          KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, CHUNK: tl.constexpr,
          BLOCK_V: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program carries BLOCK_V value dims of one head through one row's chunks, with the state in registers."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, prefill = tl.program_id(1), prefills + tl.program_id(2) * 4
    first, first_chunk = tl.load(prefill), tl.load(prefill + 2)
    end_chunk = first_chunk + tl.load(prefill + 3)
    offset, key_dims = tl.arange(0, CHUNK), tl.arange(0, DK)
    value_dims = head * DV + tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    in_slot = states + value_dims * DK + key_dims[:, None]
    own = tl.load(slots + first).to(tl.int64) * HEADS * DV * DK
    wait(PDL)
    if first_chunk == end_chunk:
        return
    state = tl.load(in_slot + own, tl.load(positions + first) > 0, 0.0)
    count = tl.load(chunks + first_chunk * 4 + 1)
    for index in range(first_chunk, end_chunk):
        token, live = first.to(tl.int64) + offset[:, None], offset[:, None] < count
        first += count
        count = tl.load(chunks + index * 4 + 5, index + 1 < end_chunk, 0)
        snapshot = tl.load(chunks + index * 4 + 3)
        q_at = mixed + token * CHANNELS + head // (HEADS // KEY_HEADS) * DK + key_dims[None, :]
        q, k = tl.load(q_at, live, 0.0), tl.load(q_at + KEY_HEADS * DK, live, 0.0)
        v = tl.load(mixed + token * CHANNELS + 2 * KEY_HEADS * DK + value_dims, live, 0.0)
        line = (tl.cast(index, tl.int64) * HEADS + head) * CHUNK
        square = (line + offset[:, None]) * CHUNK + offset[None, :]
        total, last = tl.load(totals + line + offset)[:, None], tl.load(totals + line + CHUNK - 1)

        narrow = state.to(k.dtype)
        target = v.to(tl.float32) - tl.exp(total) * tl.dot(k, narrow)
        written = tl.dot(tl.load(solved + square), target.to(solved.dtype.element_ty))
        state = tl.dot(k.T, (written * tl.exp(last - total)).to(k.dtype), state * tl.exp(last))
        o = tl.dot(tl.load(scores + square), written.to(scores.dtype.element_ty), tl.exp(total) * tl.dot(q, narrow))
        tl.store(out + token * HEADS * DV + value_dims, o, live)
        if snapshot >= 0:
            tl.store(in_slot + snapshot.to(tl.int64) * HEADS * DV * DK, state)
    tl.store(in_slot + own, state)


def delta_scan(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    chunks, rows, heads = len(batch.chunks), len(batch.prefills), spec.value_heads
    shape, where = {"CHUNK": CHUNK, **sizes(x, spec)}, (batch.positions, batch.slots)
    mixed = x.new_empty(len(x), spec.channels)
    # Where keys repeat, the terms of these two nearly cancel: in bf16 the output would be off by 12%, in fp16 by 1%.
    fine = torch.float32 if x.dtype == torch.float32 else torch.float16
    solved, scores = x.new_empty(2, chunks, heads, CHUNK, CHUNK, dtype=fine)
    totals = x.new_empty(chunks, heads, CHUNK, dtype=torch.float32)
    grid = ceil_div(spec.channels, spec.key_dim), chunks
    launch(_convolve, grid, x, weights.conv, slots.rings, mixed, batch.chunks, *where, **shape, **tiles.CONVOLVE)
    grid = ceil_div(spec.channels, 256), rows
    launch(
        _keep_rings, grid, x, slots.rings, batch.prefills, *where, STRIDE=x.stride(0), CHANNELS=spec.channels, BLOCK=256
    )
    launch(
        _solve, (heads, chunks), x, mixed, weights.decay_rate, weights.dt_bias, solved, scores, totals, batch.chunks,
        **shape,
    )  # fmt: skip
    tile = tiles.delta_walk(card_of(x), spec.value_dim)
    launch(
        _walk, (spec.value_dim // tile["BLOCK_V"], heads, rows),
        mixed, solved, scores, totals, slots.states, out, batch.prefills, batch.chunks, *where, **shape, **tile,
    )  # fmt: skip
    gated_norm_(out, split_inputs(x, spec)[1], weights.out_norm, first=batch.prefills)
