"""Sampling without a sort. One launch summarises the vocabulary in tiles; a second finishes each row from those.

A filter keeps the scores at or above some floor, which is found bit by bit. The best k scores lie in the k tiles with
the largest maxima, so top-k reads only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.launch import ceil_div, launch, power_of_two, wait
from qwlab.ops import types
from qwlab.ops.types import Field, Seats

(POSITION, TOKEN, HALTED, SLOT, LIMIT, SEED, TOP_K, ADJUSTS, TEMPERATURE, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY,
 MASKED, ADAPTER, STOP_IDS) = (tl.constexpr(int(field)) for field in Field)  # fmt: skip
SEAT_WIDTH, GENERATED, NO_TOKEN, NOT_FINITE = map(
    tl.constexpr, (int(types.SEAT_WIDTH), types.GENERATED, types.NO_TOKEN, types.NOT_FINITE)
)
TILE = tl.constexpr(128)
HELD = tl.constexpr(32)  # tiles that a program holds at once


@triton.jit(do_not_specialize=["count"])
def _read_cursors(tokens, positions, seat_ids, table, out_tokens, out_positions, out_slots, count, PDL: tl.constexpr):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = index < count
    wait(PDL)
    token, seat = tl.load(tokens + index, inside, 0), tl.load(seat_ids + index, inside, -1)
    line, own = table + tl.maximum(seat, 0) * SEAT_WIDTH, token < 0
    idle = (seat < 0) | (own & (tl.load(line + HALTED) != 0))
    position = tl.where(own, tl.load(line + POSITION), tl.load(positions + index, inside))
    tl.store(out_tokens + index, tl.where(idle, 0, tl.where(own, tl.load(line + TOKEN), token)), inside)
    tl.store(out_positions + index, tl.where(idle, -1, position), inside)
    tl.store(out_slots + index, tl.load(line + SLOT), inside)


def read_cursors(tokens: Tensor, positions: Tensor, seat_ids: Tensor, seats: Seats) -> tuple[Tensor, Tensor, Tensor]:
    out = torch.empty_like(tokens), torch.empty_like(tokens), torch.empty_like(tokens)
    launch(_read_cursors, (ceil_div(len(tokens), 256),), tokens, positions, seat_ids, seats.table, *out, len(tokens))
    return out


@triton.jit
def _real(pointer):
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(line, position, ids):
    key = _mix(tl.load(line + SEED).to(tl.uint32, bitcast=True))
    bits = _mix(_mix(ids.to(tl.uint32) + _mix(key + position.to(tl.uint32))) ^ key)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))


@triton.jit
def _row(logits, table, bias, seen, allowed, seat, VOCAB: tl.constexpr):
    """Where one row's logits are, and its seat's line in each table."""
    mask = allowed + seat * ((VOCAB + 7) // 8)
    return logits, bias + seat * VOCAB, seen + seat * VOCAB, mask, table + seat * SEAT_WIDTH


@triton.jit
def _scores(row, ids, VOCAB: tl.constexpr):
    """The logits of `ids`, and the same after penalties and temperature. Past the vocabulary, minus infinity."""
    logits, bias, seen, allowed, line = row
    raw = tl.load(logits + ids, ids < VOCAB, -float("inf"))
    scores = raw
    if tl.load(line + ADJUSTS) != 0:
        penalty = _real(line + REPETITION)
        penalised = tl.where(raw > 0, raw / penalty, raw * penalty)
        scores = tl.where(tl.load(seen + ids, ids < VOCAB, 0) != 0, penalised, raw)
        scores += tl.load(bias + ids, ids < VOCAB, 0.0)
    if tl.load(line + MASKED) != 0:
        scores = tl.where(tl.load(allowed + ids // 8, ids < VOCAB, 0) >> (ids % 8) & 1 != 0, scores, -float("inf"))
    temperature = _real(line + TEMPERATURE)
    return raw, scores / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _filters(line):
    any_filter = (tl.load(line + TOP_K) > 0) | (_real(line + TOP_P) < 1) | (_real(line + MIN_P) > 0)
    return any_filter & (_real(line + TEMPERATURE) > 0)


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _summarise(logits, positions, seat_ids, table, bias, seen, allowed, summary, winners, VOCAB: tl.constexpr,
               STRIDE: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program takes BLOCK tiles of one row: each one's log-sum-exp, and its best score and that score's id.

    With no filter the noise is added here, so the best of the tiles' bests is the draw.
    """
    index = tl.program_id(1).to(tl.int64)
    wait(PDL)
    position, seat = tl.load(positions + index), tl.load(seat_ids + index).to(tl.int64)
    if position < 0:
        return
    row = _row(logits + index * STRIDE, table, bias, seen, allowed, seat, VOCAB)
    line = row[4]
    tile = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    raw, scores = _scores(row, ids, VOCAB)
    if (_real(line + TEMPERATURE) > 0) & (_filters(line) == 0):
        scores += _noise(line, position, ids)
    top, best = tl.maximum(tl.max(raw, 1), -1e30), tl.max(scores, 1)
    at = index * TILES + tile
    tl.store(summary + 2 * at, top + tl.log(tl.sum(tl.exp(raw - top[:, None]), 1)))
    tl.store(summary + 2 * at + 1, best)
    tl.store(winners + at, tl.min(tl.where(scores == best[:, None], ids, VOCAB), 1))


@triton.jit
def _as_float(key):
    """The float whose rank among all floats is the uint32 `key`."""
    return tl.where(key >> 31 != 0, key ^ 0x80000000, key ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _candidates(row, listed, first, count, VOCAB: tl.constexpr):
    index = first + tl.arange(0, HELD)[:, None]
    ids = tl.load(listed + index, index < count, VOCAB // TILE + 1) * TILE + tl.arange(0, TILE)[None, :]
    return ids, _scores(row, ids, VOCAB)[1]


@triton.jit
def _amount(held, row, listed, count, floor, top, VOCAB: tl.constexpr, MASS: tl.constexpr):
    """How many candidates reach `floor` or, if MASS, their probability. `held` are the first ones' scores."""
    amount = tl.sum(tl.where(held >= floor, tl.exp(held - top) if MASS else 1.0, 0.0))
    for first in range(HELD, count, HELD):
        scores = _candidates(row, listed, first, count, VOCAB)[1]
        amount += tl.sum(tl.where(scores >= floor, tl.exp(scores - top) if MASS else 1.0, 0.0))
    return amount


@triton.jit
def _floor(held, row, listed, count, needed, top, VOCAB: tl.constexpr, MASS: tl.constexpr):
    """A floor that keeps the best scores that make up the amount `needed`. A count that is met exactly ends early."""
    key, bit = tl.zeros((), tl.uint32), tl.full((), 0x80000000, tl.uint32)
    while bit != 0:
        amount = _amount(held, row, listed, count, _as_float(key | bit), top, VOCAB, MASS)
        key = tl.where(amount >= needed, key | bit, key)
        bit = bit >> 1 if MASS else (bit >> 1) * (amount != needed).to(tl.uint32)
    return tl.where(key == 0, -float("inf"), _as_float(key))


@triton.jit
def _draw_filtered(row, position, maxima, listed, VOCAB: tl.constexpr):
    line = row[4]
    top, top_k, top_p = tl.max(maxima), tl.load(line + TOP_K), _real(line + TOP_P)
    floor = -float("inf")
    if top_k > 0:
        floor = _floor(maxima, row, listed, 0, top_k.to(tl.float32), top, VOCAB, False)
    wanted = ((maxima >= floor) & (maxima > -float("inf"))).to(tl.int32)
    count = tl.sum(wanted)
    tl.store(listed + tl.cumsum(wanted, 0) - 1, tl.arange(0, maxima.shape[0]), wanted != 0)
    tl.debug_barrier()
    held = _candidates(row, listed, 0, count, VOCAB)[1]
    if top_k > 0:
        floor = _floor(held, row, listed, count, top_k.to(tl.float32), top, VOCAB, False)
    if top_p < 1:
        needed = tl.maximum(top_p * _amount(held, row, listed, count, floor, top, VOCAB, True), 1e-30)
        floor = tl.maximum(floor, _floor(held, row, listed, count, needed, top, VOCAB, True))
    floor = tl.minimum(tl.maximum(floor, top + tl.log(_real(line + MIN_P))), top)
    best, token = -float("inf"), 0
    for first in range(0, count, HELD):
        ids, scores = _candidates(row, listed, first, count, VOCAB)
        scores = tl.where(scores >= floor, scores + _noise(line, position, ids), -float("inf"))
        here = tl.max(scores)
        token = tl.where(here > best, tl.min(tl.where(scores == here, ids, VOCAB)), token)
        best = tl.maximum(best, here)
    return token


@triton.jit(do_not_specialize_on_alignment=["positions", "out"])
def _choose(logits, positions, seat_ids, table, bias, seen, allowed, summary, winners, out, VOCAB: tl.constexpr,
            STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, TILES: tl.constexpr, TILE_BLOCK: tl.constexpr,
            PDL: tl.constexpr):  # fmt: skip
    """One program chooses one row's token and moves its seat's cursor."""
    index = tl.program_id(0).to(tl.int64)
    wait(PDL)
    position, seat = tl.load(positions + index), tl.load(seat_ids + index).to(tl.int64)
    if position < 0:
        tl.store(out + OUT_STRIDE * index, NO_TOKEN)
        return
    row = _row(logits + index * STRIDE, table, bias, seen, allowed, seat, VOCAB)
    logits, bias, seen, _mask, line = row
    tile = tl.arange(0, TILE_BLOCK)
    at = index * TILES + tile
    sums = tl.load(summary + 2 * at, tile < TILES, -float("inf"))
    maxima = tl.load(summary + 2 * at + 1, tile < TILES, -float("inf"))
    top = tl.max(sums)
    normaliser = top + tl.log(tl.sum(tl.exp(sums - top)))
    if (tl.abs(normaliser) < float("inf")) == 0:
        tl.store(out + OUT_STRIDE * index, NOT_FINITE)
        tl.store(line + HALTED, 1)
        return
    if _filters(line):
        # A filtered draw has no use for the tiles' winners, so their space holds its list of tiles.
        token = _draw_filtered(row, position, maxima, winners + index * TILES, VOCAB)
    else:
        token = tl.min(tl.where(maxima == tl.max(maxima), tl.load(winners + at, tile < TILES, VOCAB), VOCAB))
    token = tl.minimum(token, VOCAB - 1)
    stops = tl.max((tl.load(line + STOP_IDS + tl.arange(0, SEAT_WIDTH - STOP_IDS)) == token).to(tl.int32))
    tl.store(out + OUT_STRIDE * index, token)
    tl.store(out + OUT_STRIDE * index + 1, (tl.load(logits + token) - normaliser).to(tl.int32, bitcast=True))
    tl.store(line + POSITION, position + 1)
    tl.store(line + TOKEN, token)
    tl.store(line + HALTED, stops | (position + 2 >= tl.load(line + LIMIT)).to(tl.int32))
    if tl.load(line + ADJUSTS) != 0:
        presence = tl.where(tl.load(seen + token) != GENERATED, _real(line + PRESENCE), 0.0)
        tl.store(bias + token, tl.load(bias + token) - (_real(line + FREQUENCY) + presence))
        tl.store(seen + token, GENERATED)


def sample(logits: Tensor, positions: Tensor, seat_ids: Tensor, seats: Seats, out: Tensor) -> None:
    rows, vocab = logits.shape
    block = 16
    tiles = ceil_div(vocab, TILE.value * block) * block
    summary, winners = logits.new_empty(rows, tiles, 2), out.new_empty(rows, tiles)
    common = logits, positions, seat_ids, seats.table, seats.bias, seats.seen, seats.allowed, summary, winners
    shape = {"VOCAB": vocab, "STRIDE": logits.stride(0), "TILES": tiles}
    launch(_summarise, (tiles // block, rows), *common, BLOCK=block, **shape)
    launch(_choose, (rows,), *common, out, OUT_STRIDE=out.stride(0), TILE_BLOCK=power_of_two(tiles), **shape)
