"""The gated delta rule for rows of one token: one read and one write of the state."""

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import launch, silu, wait
from qwlab.kernels.norm import norm_and_gate
from qwlab.ops.types import Batch, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import DeltaSpec


def sizes(x: Tensor, spec: DeltaSpec) -> dict[str, int]:
    return {
        "STRIDE": x.stride(0),
        "KEY_HEADS": spec.key_heads,
        "HEADS": spec.value_heads,
        "DK": spec.key_dim,
        "DV": spec.value_dim,
    }


@triton.jit
def gates(b, a, decay_rate, dt_bias):
    """beta, and the log of the decay."""
    a = a.to(tl.float32) + dt_bias
    # log(1 + e) loses a small e to rounding, and slow decay is exactly that case.
    e = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(e < 0.01, e * (1.0 - e * (0.5 - e / 3.0)), tl.log(1.0 + e))
    return tl.sigmoid(b.to(tl.float32)), decay_rate * softplus


@triton.jit
def unit(x):
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + 1e-6)


@triton.jit
def _earlier_taps(ring, conv, channels, position, CHANNELS: tl.constexpr):
    """The convolution over the three stored inputs, and the weight of the new one."""
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(3):
        then = position - 3 + tap
        stored = tl.load(ring + (then & 3) * CHANNELS + channels, then >= 0, 0.0)
        total += stored.to(tl.float32) * tl.load(conv + tap * CHANNELS + channels).to(tl.float32)
    return total, tl.load(conv + 3 * CHANNELS + channels).to(tl.float32)


@triton.jit
def _delta_step(x, conv, decay_rate, dt_bias, norm, states, rings, out, positions, slots, eps, STRIDE: tl.constexpr,
                KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
                PDL: tl.constexpr):  # fmt: skip
    """One program takes one value head of one row: convolution, state update and gated norm."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    key_dims, value_dims = tl.arange(0, DK), tl.arange(0, DV)
    result = out + (token * HEADS + head) * DV + value_dims
    if position < 0:
        wait(PDL)
        tl.store(result, 0.0)
        return
    at = states + (slot * HEADS + head) * DV * DK + value_dims[:, None] * DK + key_dims[None, :]
    state = tl.load(at, position > 0, 0.0)
    ring, line = rings + slot * 4 * CHANNELS, x + token * STRIDE
    q_at = head // (HEADS // KEY_HEADS) * DK + key_dims
    k_at, v_at = q_at + KEY_HEADS * DK, 2 * KEY_HEADS * DK + head * DV + value_dims
    q, q_tap = _earlier_taps(ring, conv, q_at, position, CHANNELS)
    k, k_tap = _earlier_taps(ring, conv, k_at, position, CHANNELS)
    v, v_tap = _earlier_taps(ring, conv, v_at, position, CHANNELS)
    rate, bias, weight = tl.load(decay_rate + head), tl.load(dt_bias + head), tl.load(norm + value_dims)
    wait(PDL)
    new_q, new_k, new_v = tl.load(line + q_at), tl.load(line + k_at), tl.load(line + v_at)
    z = tl.load(line + CHANNELS + head * DV + value_dims)
    b_at = line + CHANNELS + HEADS * DV + head
    beta, g = gates(tl.load(b_at), tl.load(b_at + HEADS), rate, bias)
    q = unit(silu(q + q_tap * new_q.to(tl.float32))) * DK**-0.5
    k = unit(silu(k + k_tap * new_k.to(tl.float32)))
    v = silu(v + v_tap * new_v.to(tl.float32))

    state *= tl.exp(g)
    state += (beta * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]
    tl.store(at, state)
    tl.store(result, norm_and_gate(tl.sum(state * q[None, :], 1), z, weight, eps))
    # Heads that share a key head write the same values, into the one line of the ring that nobody reads.
    ring += (position & 3) * CHANNELS
    tl.store(ring + q_at, new_q)
    tl.store(ring + k_at, new_k)
    tl.store(ring + v_at, new_v)


def delta_step(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    launch(
        _delta_step, (spec.value_heads, batch.singles),
        x, weights.conv, weights.decay_rate, weights.dt_bias, weights.out_norm.weight, *slots, out,
        batch.positions, batch.slots, weights.out_norm.eps, **sizes(x, spec), **tiles.delta_step(batch.singles),
    )  # fmt: skip
