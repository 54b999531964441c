"""The delta rule without a write of the state; `ops/delta_deferred.py` has the idea.

With S the stored state and w_j the decay since update j, the true state times x is

    decay of all * S x + sum_j w_j (k_j . x) written_j

so a step streams S once, and never forms the true state.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.delta import convolve, gates, sizes, unit, window
from qwlab.kernels.launch import launch, wait
from qwlab.kernels.norm import norm_and_gate
from qwlab.ops.types import Batch, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import DeltaSpec


@triton.jit
def _decays(logs, count, DEPTH: tl.constexpr, LINE: tl.constexpr):
    """The decay since each update, and that of them all."""
    index = tl.arange(0, DEPTH)
    g = tl.load(logs + index * LINE, index < count, 0.0)
    # Not a difference of running sums, which would lose a slow decay that follows a fast one.
    return tl.exp(tl.sum(tl.where(index[None, :] > index[:, None], g[None, :], 0.0), 1)), tl.exp(tl.sum(g))


@triton.jit
def _times(state, k, q, DK: tl.constexpr, DV: tl.constexpr, BLOCK_V: tl.constexpr):
    """S k and S q, a few rows at a time. That takes few registers, so many programs can wait on memory at once."""
    at = state + tl.arange(0, BLOCK_V)[:, None] * DK + tl.arange(0, DK)[None, :]
    blocks = tl.arange(0, DV // BLOCK_V)[:, None]
    by_k, by_q = tl.zeros((DV // BLOCK_V, BLOCK_V), tl.float32), tl.zeros((DV // BLOCK_V, BLOCK_V), tl.float32)
    for block in tl.static_range(DV // BLOCK_V):
        rows = tl.load(at + block * BLOCK_V * DK, eviction_policy="evict_first")
        by_k = tl.where(blocks == block, tl.sum(rows * k[None, :], 1)[None, :], by_k)
        by_q = tl.where(blocks == block, tl.sum(rows * q[None, :], 1)[None, :], by_q)
    return tl.reshape(by_k, (DV,)), tl.reshape(by_q, (DV,))


@triton.jit
def _delta_defer(x, conv, decay_rate, dt_bias, norm, states, rings, updates, out, positions, slots, seats, counts, eps,
                 STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr,
                 DV: tl.constexpr, DEPTH: tl.constexpr, LINE: tl.constexpr, BLOCK_V: tl.constexpr,
                 PDL: tl.constexpr):  # fmt: skip
    """One program takes one head of one row."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    seat, count = tl.load(seats + token).to(tl.int64), tl.load(counts + token)
    key_dims, value_dims = head // (HEADS // KEY_HEADS) * DK + tl.arange(0, DK), head * DV + tl.arange(0, DV)
    result = out + token * HEADS * DV + value_dims
    wait(PDL)
    if position < 0:
        tl.store(result, 0.0)
        return
    state, ring, line = states + (slot * HEADS + head) * DV * DK, rings + slot * 4 * CHANNELS, x + token * STRIDE
    if position == 0:
        for row in range(DV):
            tl.store(state + row * DK + tl.arange(0, DK), 0.0)
        tl.debug_barrier()
    q_at, k_at, v_at = key_dims, KEY_HEADS * DK + key_dims, 2 * KEY_HEADS * DK + value_dims
    new_q, new_k, new_v = tl.load(line + q_at), tl.load(line + k_at), tl.load(line + v_at)
    z, b_at = tl.load(line + CHANNELS + value_dims), line + CHANNELS + HEADS * DV + head
    beta, g = gates(tl.load(b_at), tl.load(b_at + HEADS), tl.load(decay_rate + head), tl.load(dt_bias + head))
    q = unit(convolve(new_q, *window(ring, conv, q_at, position, CHANNELS))[0]) * DK**-0.5
    k = unit(convolve(new_k, *window(ring, conv, k_at, position, CHANNELS))[0])
    v = convolve(new_v, *window(ring, conv, v_at, position, CHANNELS))[0]

    keys, index = updates + seat * DEPTH * LINE, tl.arange(0, DEPTH)[:, None]
    values, logs = keys + KEY_HEADS * DK, keys + KEY_HEADS * DK + HEADS * DV + head
    old_keys = tl.load(keys + index * LINE + key_dims[None, :], index < count, 0.0)
    old_values = tl.load(values + index * LINE + value_dims[None, :], index < count, 0.0)
    since, whole = _decays(logs, count, DEPTH, LINE)
    noted_k = tl.sum((since * tl.sum(old_keys * k[None, :], 1))[:, None] * old_values, 0)
    noted_q = tl.sum((since * tl.sum(old_keys * q[None, :], 1))[:, None] * old_values, 0)
    by_k, by_q = _times(state, k, q, DK, DV, BLOCK_V)
    written = beta * (v - tl.exp(g) * (whole * by_k + noted_k))
    y = tl.exp(g) * (whole * by_q + noted_q) + written * tl.sum(k * q)

    tl.store(result, norm_and_gate(y, z, tl.load(norm + tl.arange(0, DV)), eps))
    tl.store(values + count * LINE + value_dims, written)
    tl.store(logs + count * LINE, g)
    # Programs that share a key head write the same values, to lines that nobody reads.
    tl.store(keys + count * LINE + key_dims, k)
    kept = ring + (position & 3) * CHANNELS
    tl.store(kept + q_at, new_q)
    tl.store(kept + k_at, new_k)
    tl.store(kept + v_at, new_v)


def delta_defer(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    assert slots.updates is not None
    _, depth, line = slots.updates.shape
    launch(
        _delta_defer, (spec.value_heads, batch.decodes),
        x, weights.conv, weights.decay_rate, weights.dt_bias, weights.out_norm.weight, slots.states, slots.rings,
        slots.updates, out, batch.decode_positions, batch.slots, batch.seats, batch.deferred, weights.out_norm.eps,
        DEPTH=depth, LINE=line, **sizes(x, spec), **tiles.DELTA_DEFER,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slot_count", "seat_count"])
def _delta_flush(states, updates, due, counts, slot_count, seat_count, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
                 DK: tl.constexpr, DV: tl.constexpr, DEPTH: tl.constexpr, LINE: tl.constexpr, BLOCK_V: tl.constexpr,
                 PDL: tl.constexpr):  # fmt: skip
    """One program takes BLOCK_V value dims of one seat in one block."""
    first, pair, block = tl.program_id(0) * BLOCK_V, due + 2 * tl.program_id(1), tl.program_id(2).to(tl.int64)
    wait(PDL)
    seat, slot = tl.load(pair), tl.load(pair + 1)
    count = tl.load(counts + seat)
    if count == 0:
        return
    head, value_dims, key_dims = first // DV, first + tl.arange(0, BLOCK_V)[:, None], tl.arange(0, DK)[None, :]
    at = states + ((block * slot_count + slot) * HEADS * DV + value_dims) * DK + key_dims
    state = tl.load(at)
    keys, index = updates + (block * seat_count + seat) * DEPTH * LINE, tl.arange(0, DEPTH)
    key_at = keys + head // (HEADS // KEY_HEADS) * DK + key_dims
    k = tl.load(key_at + index[:, None] * LINE, index[:, None] < count, 0.0)
    written = tl.load(keys + KEY_HEADS * DK + value_dims + index[None, :] * LINE, index[None, :] < count, 0.0)
    since, whole = _decays(keys + KEY_HEADS * DK + HEADS * DV + head, count, DEPTH, LINE)
    tl.store(at, state * whole + tl.dot(written * since[None, :], k, input_precision="tf32x3"))  # as exact as fp32


def delta_flush(slots: Slots, spec: DeltaSpec, due: Tensor, counts: Tensor) -> None:
    assert slots.updates is not None
    (blocks, seats, depth, line), tile = slots.updates.shape, tiles.DELTA_FLUSH
    launch(
        _delta_flush, (spec.value_heads * spec.value_dim // tile["BLOCK_V"], len(due), blocks),
        slots.states, slots.updates, due, counts, slots.states.shape[1], seats, KEY_HEADS=spec.key_heads,
        HEADS=spec.value_heads, DK=spec.key_dim, DV=spec.value_dim, DEPTH=depth, LINE=line, **tile,
    )  # fmt: skip
