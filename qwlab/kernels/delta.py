"""The gated delta rule for rows of one token, or of a few drafts: one read of the state, and at most one write."""

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import card_of, ceil_div, launch, power_of_two, prefetch_rows, silu, wait
from qwlab.kernels.norm import gated_norm_, norm_and_gate
from qwlab.ops.delta import split_inputs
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
def window(ring, conv, channels, position, CHANNELS: tl.constexpr):
    """The convolution over the three stored inputs: what they add to the next three outputs. Then the four taps."""
    taps = [tl.load(conv + tap * CHANNELS + channels).to(tl.float32) for tap in (0, 1, 2, 3)]
    sums = [tl.zeros(channels.shape, tl.float32) for _ in (0, 1, 2)]
    for back in tl.static_range(3, 0, -1):
        stored = tl.load(ring + ((position - back) & 3) * CHANNELS + channels, position >= back, 0.0)
        _, sums = convolve(stored, sums, taps)
    return sums, taps


@triton.jit
def convolve(new, sums, taps):
    u = new.to(tl.float32)
    return silu(sums[0] + taps[3] * u), [sums[1] + taps[2] * u, sums[2] + taps[1] * u, taps[0] * u]


@triton.jit
def _delta_step(x, conv, decay_rate, dt_bias, norm, states, rings, journal, out, positions, slots, eps, following,
                STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr,
                WIDTH: tl.constexpr, NOTES: tl.constexpr, BLOCK_V: tl.constexpr, AHEAD: tl.constexpr,
                PDL: tl.constexpr):  # fmt: skip
    """One program takes BLOCK_V value dims of one row: convolution, update and, if that is a head, the gated norm."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, first = tl.program_id(0) // (DV // BLOCK_V), tl.program_id(1).to(tl.int64) * WIDTH
    position, slot = tl.load(positions + first), tl.load(slots + first).to(tl.int64)
    key_dims, value_dims = tl.arange(0, DK), tl.program_id(0) % (DV // BLOCK_V) * BLOCK_V + tl.arange(0, BLOCK_V)
    result = out + (first * HEADS + head) * DV + value_dims
    if position < 0:
        wait(PDL)
        for index in tl.static_range(WIDTH):
            tl.store(result + index * HEADS * DV, 0.0)
        return
    at = states + (slot * HEADS + head) * DV * DK + value_dims[:, None] * DK + key_dims[None, :]
    state, ring = tl.load(at, position > 0, 0.0), rings + slot * 4 * CHANNELS
    q_at = head // (HEADS // KEY_HEADS) * DK + key_dims
    k_at, v_at = q_at + KEY_HEADS * DK, 2 * KEY_HEADS * DK + head * DV + value_dims
    q_sums, q_taps = window(ring, conv, q_at, position, CHANNELS)
    k_sums, k_taps = window(ring, conv, k_at, position, CHANNELS)
    v_sums, v_taps = window(ring, conv, v_at, position, CHANNELS)
    rate, bias, weight = tl.load(decay_rate + head), tl.load(dt_bias + head), tl.load(norm + value_dims)
    wait(PDL)
    lines = ()  # all loads come first, since none may be moved above a store
    for index in tl.static_range(WIDTH):
        line = x + (first + index) * STRIDE
        z_at, b_at = line + CHANNELS + head * DV + value_dims, line + CHANNELS + HEADS * DV + head
        lines += ([tl.load(each) for each in (line + q_at, line + k_at, line + v_at, z_at, b_at, b_at + HEADS)],)  # type: ignore
    if following is not None:
        if first == 0:  # memory would be idle while the drafts are taken in turn
            prefetch_rows(following, tl.program_id(0) * AHEAD[2], AHEAD[0], AHEAD[1], AHEAD[2], AHEAD[3], PDL)
    for index in tl.static_range(WIDTH):
        new_q, new_k, new_v, z, b, a = lines[index]  # type: ignore[var-annotated]
        q, q_sums = convolve(new_q, q_sums, q_taps)
        k, k_sums = convolve(new_k, k_sums, k_taps)
        v, v_sums = convolve(new_v, v_sums, v_taps)
        q, k = unit(q) * DK**-0.5, unit(k)
        beta, g = gates(b, a, rate, bias)
        state *= tl.exp(g)
        written = beta * (v - tl.sum(state * k[None, :], 1))
        state += written[:, None] * k[None, :]
        if WIDTH == 1:
            tl.store(at, state)
            kept = ring + (position & 3) * CHANNELS  # the one line of the ring that nobody reads
        else:
            notes = journal + (first + index) * NOTES
            kept = notes + HEADS * (DK + DV)
            tl.store(notes + head * DK + key_dims, k)
            tl.store(notes + HEADS * DK + head * DV + value_dims, written)
            tl.store(kept + CHANNELS + head, tl.exp(g))
        y = tl.sum(state * q[None, :], 1)
        tl.store(result + index * HEADS * DV, norm_and_gate(y, z, weight, eps) if BLOCK_V == DV else y)
        tl.store(kept + q_at, new_q)  # programs that share a key head write the same values
        tl.store(kept + k_at, new_k)
        tl.store(kept + v_at, new_v)


def delta_step(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    rows = batch.decodes // batch.width
    tile = tiles.delta_step(card_of(x), rows, batch.width, spec.value_dim)
    programs, following = spec.value_heads * spec.value_dim // tile["BLOCK_V"], weights.out.parts[0]
    ahead = tiles.delta_ahead(batch.width, programs, *following.shape) if isinstance(following, Tensor) else None
    launch(
        _delta_step, (programs, rows),
        x, weights.conv, weights.decay_rate, weights.dt_bias, weights.out_norm.weight, slots.states, slots.rings,
        slots.journal if batch.width > 1 else None, out, batch.decode_positions, batch.slots, weights.out_norm.eps,
        following if ahead else None, WIDTH=batch.width, NOTES=sum(spec.journal_parts), AHEAD=ahead,
        **sizes(x, spec), **tile,
    )  # fmt: skip
    if tile["BLOCK_V"] < spec.value_dim:
        gated_norm_(out[: batch.decodes], split_inputs(x[: batch.decodes], spec)[1], weights.out_norm)


@triton.jit(do_not_specialize=["slot_count", "lines"])
def _delta_commit(states, rings, journal, positions, slots, slot_count, lines, CHANNELS: tl.constexpr,
                  HEADS: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, WIDTH: tl.constexpr, NOTES: tl.constexpr,
                  SHARE: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program takes 32 value dims of one row in one block, and SHARE channels of its ring."""
    part, first, block = tl.program_id(0), tl.program_id(1) * WIDTH, tl.program_id(2).to(tl.int64)
    wait(PDL)
    if tl.load(positions + first) < 0:
        return
    slot, head = block * slot_count + tl.load(slots + first), part * 32 // DV
    values, keys = part * 32 + tl.arange(0, 32)[:, None], tl.arange(0, DK)[None, :]
    channels, at = part * SHARE + tl.arange(0, SHARE)[None, :], states + (slot * HEADS * DV + values) * DK + keys
    # All loads come first, since none may be moved above a store.
    drafts = first + tl.arange(0, WIDTH)[:, None]
    places = tl.load(positions + drafts)
    live = (places >= 0) & (channels < CHANNELS)
    inputs = tl.load(journal + (block * lines + drafts) * NOTES + HEADS * (DK + DV) + channels, channels < CHANNELS)
    state = tl.load(at)
    for index in tl.static_range(WIDTH):
        notes = journal + (block * lines + first + index) * NOTES
        k, written = tl.load(notes + head * DK + keys), tl.load(notes + HEADS * DK + values)
        decay = tl.load(notes + HEADS * (DK + DV) + CHANNELS + head)
        state = tl.where(tl.load(positions + first + index) >= 0, state * decay + written * k, state)
    tl.store(at, state)
    tl.store(rings + (slot * 4 + (places & 3)) * CHANNELS + channels, inputs, live)


def delta_commit(slots: Slots, spec: DeltaSpec, batch: Batch) -> None:
    assert slots.journal is not None
    (blocks, lines, notes), parts = slots.journal.shape, spec.value_heads * spec.value_dim // 32
    launch(
        _delta_commit, (parts, batch.decodes // batch.width, blocks), *slots[:3], batch.positions, batch.slots,
        slots.states.shape[1], lines, CHANNELS=spec.channels, HEADS=spec.value_heads, DK=spec.key_dim,
        DV=spec.value_dim, WIDTH=batch.width, NOTES=notes, SHARE=power_of_two(ceil_div(spec.channels, parts)),
        num_warps=8,
    )  # fmt: skip
