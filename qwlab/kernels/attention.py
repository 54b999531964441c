"""Paged attention with a running softmax, in base 2. No grid depends on a context's length, so graphs can replay it."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import fp8, tiles
from qwlab.kernels.launch import card_of, launch, power_of_two, wait
from qwlab.ops.types import Batch, Pages
from qwlab.step import CHUNK


@triton.jit
def _sweep(q, out, top, total, keys, values, table, start, end, last_seen, SCALE: tl.constexpr, STRIDE: tl.constexpr,
           PAGE: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr):  # fmt: skip
    """Fold keys start to end into the running output, maximum and sum. If MASKED, a query sees up to `last_seen`."""
    lanes, dims = tl.arange(0, BLOCK), tl.arange(0, q.shape[1])[None, :]
    # Page ids are loaded a turn early: a load that waits on another would halve the pipeline's depth.
    page = tl.load(table + (start + lanes) // PAGE, start + lanes < end, 0)
    for first in range(start, end, BLOCK):
        key = first + lanes
        at = (page.to(tl.int64) * PAGE + key % PAGE)[:, None] * STRIDE + dims
        page = tl.load(table + (key + BLOCK) // PAGE, key + BLOCK < end, 0)
        if MASKED:
            # A page's unwritten tail may hold NaN, which a weight of zero would not remove.
            k, v = tl.load(keys + at, key[:, None] < end, 0.0), tl.load(values + at, key[:, None] < end, 0.0)
            scores = tl.where(key[None, :] <= last_seen, tl.dot(q, k.T), -float("inf"))
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
            scores = tl.dot(q, k.T)
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(v.dtype), v, out * shrink[:, None])
        top = new_top
    return out, top, total


@triton.jit
def _empty(ROWS: tl.constexpr, DIM: tl.constexpr):
    return tl.zeros((ROWS, DIM), tl.float32), tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def _split_size(length, splits, fill, BLOCK: tl.constexpr):
    """Keys a split. `fill` splits a row keep the card busy; a row takes more only if it is long."""
    size = tl.maximum(tl.cdiv(length, splits), tl.minimum(tl.cdiv(length, fill), 2048))
    return tl.maximum(tl.cdiv(size, BLOCK), 1) * BLOCK


@triton.jit(do_not_specialize=["splits", "fill"])
def _decode(q, keys, values, partial, log_sums, positions, seats, page_table, splits, fill, table_stride,
            HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
            WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, FAST: tl.constexpr,
            PDL: tl.constexpr):  # fmt: skip
    """One program takes one split of one row's context, for the row's tokens and the query heads of one kv head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, first, split = tl.program_id(0), tl.program_id(1).to(tl.int64) * WIDTH, tl.program_id(2)
    member, dims = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    token, live = first + member // GROUP, member < WIDTH * GROUP
    start = tl.load(positions + first)
    last_seen = start if WIDTH == 1 else tl.load(positions + token, live, -1)[:, None]
    length = (start if WIDTH == 1 else tl.max(last_seen)) + 1
    table = page_table + tl.load(seats + first) * table_stride
    size = _split_size(start + WIDTH, splits, fill, BLOCK)
    wait(PDL)
    if split * size >= length:
        return
    head = token * HEADS + kv_head * GROUP + member % GROUP
    queries = tl.load(q + head[:, None] * DIM + dims, live[:, None], 0.0)
    end = tl.minimum((split + 1) * size, length)
    if keys.dtype.element_ty == tl.int16:
        even, odd = queries.reshape(ROWS, DIM // 2, 2).split()
        out, top, total = fp8.sweep(even, odd, keys + kv_head * (DIM // 2), values + kv_head * (DIM // 2), table,
                                    split * size, end, last_seen, SCALE, KV_HEADS * DIM // 2, PAGE, BLOCK,
                                    FAST)  # fmt: skip
    else:
        out, top, total = _empty(ROWS, DIM)
        out, top, total = _sweep(queries, out, top, total, keys + kv_head * DIM, values + kv_head * DIM, table,
                                 split * size, end, last_seen, SCALE, KV_HEADS * DIM, PAGE, BLOCK, True)  # fmt: skip
    line = head * splits + split
    tl.store(partial + line[:, None] * DIM + dims, out / total[:, None], live[:, None])
    tl.store(log_sums + line, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits", "fill"])
def _merge(partial, log_sums, gate, out, positions, splits, fill, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr,
           DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
           PDL: tl.constexpr):  # fmt: skip
    """One program joins the splits of BLOCK_D outputs of one head."""
    head = tl.program_id(0).to(tl.int64)
    token = head // HEADS
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    length = tl.load(positions + token) + 1
    split = tl.arange(0, SPLITS)
    live = split * _split_size(tl.load(positions + token // WIDTH * WIDTH) + WIDTH, splits, fill, BLOCK) < length
    line = head * splits + split
    wait(PDL)
    logs = tl.load(log_sums + line, live, -1e30)
    parts = tl.load(partial + line[:, None] * DIM + dims[None, :], live[:, None], 0.0)
    if gate is not None:
        opening = tl.load(gate + token * GATE_STRIDE + head % HEADS * 2 * DIM + dims)
    weights = tl.exp2(logs - tl.max(logs))
    y = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    if gate is not None:
        y *= tl.sigmoid(opening.to(tl.float32))
    tl.store(out + head * DIM + dims, y)


@triton.jit
def _prefill(q, gate, keys, values, result, chunks, positions, seats, page_table, GATE_STRIDE: tl.constexpr,
             table_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
             PAGE: tl.constexpr, SCALE: tl.constexpr, CHUNK: tl.constexpr, PACK: tl.constexpr, BLOCK: tl.constexpr,
             PDL: tl.constexpr):  # fmt: skip
    """One program takes one chunk of tokens for PACK query heads of one kv head. Late, long chunks start first."""
    chunk = chunks + (tl.num_programs(1) - 1 - tl.program_id(1)) * 4
    first, count = tl.load(chunk), tl.load(chunk + 1)
    wait(PDL)
    if count == 0:
        return
    position = tl.load(positions + first)
    table = page_table + tl.load(seats + first) * table_stride
    lanes, dims = tl.arange(0, PACK * CHUNK)[:, None], tl.arange(0, DIM)[None, :]
    offset, head = lanes % CHUNK, tl.program_id(0) * PACK + lanes // CHUNK
    token, live = first.to(tl.int64) + offset, offset < count
    kv = tl.program_id(0) * PACK // (HEADS // KV_HEADS) * DIM
    queries = tl.load(q + (token * HEADS + head) * DIM + dims, live, 0.0)
    clear = position // BLOCK * BLOCK
    out, top, total = _empty(PACK * CHUNK, DIM)
    out, top, total = _sweep(queries, out, top, total, keys + kv, values + kv, table, 0, clear, 0, SCALE,
                             KV_HEADS * DIM, PAGE, BLOCK, False)  # fmt: skip
    out, top, total = _sweep(queries, out, top, total, keys + kv, values + kv, table, clear, position + count,
                             position + offset, SCALE, KV_HEADS * DIM, PAGE, BLOCK, True)  # fmt: skip
    out /= total[:, None]
    if gate is not None:
        out *= tl.sigmoid(tl.load(gate + token * GATE_STRIDE + head * 2 * DIM + dims, live, 0.0).to(tl.float32))
    tl.store(result + (token * HEADS + head) * DIM + dims, out, live)


def attend(q: Tensor, gate: Tensor | None, pages: Pages, batch: Batch) -> Tensor:
    _, heads, dim = q.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    out, card = torch.empty_like(q), card_of(q)
    where = batch.seats, batch.page_table
    gate_stride = 0 if gate is None else gate.stride(0)
    shape = {
        "table_stride": batch.page_table.stride(0),
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "PAGE": page_size,
        "SCALE": math.log2(math.e) / math.sqrt(dim),
    }
    if narrow := pages.keys.itemsize == 1:
        pages = Pages(*(pool.view(torch.int16) for pool in pages))
    if batch.decodes:
        width, count = batch.width, batch.decodes // batch.width
        rows = max(power_of_two(width * heads // kv_heads), 16)
        splits, fill, tile = tiles.decode_attention(card, count * kv_heads, rows * dim)
        partial = q.new_empty(batch.decodes, heads, splits, dim, dtype=torch.float32)
        log_sums = q.new_empty(batch.decodes, heads, splits, dtype=torch.float32)
        launch(
            _decode, (kv_heads, count, splits), q, *pages, partial, log_sums, batch.decode_positions, *where, splits,
            fill, WIDTH=width, ROWS=rows, FAST=card.capability > 0, **shape, **tile,
        )  # fmt: skip
        most, block_d = (16, dim) if splits <= 16 else (tiles.MOST_SPLITS, 32)
        launch(
            _merge, (batch.decodes * heads, dim // block_d), partial, log_sums, gate, out, batch.decode_positions,
            splits, fill, GATE_STRIDE=gate_stride, HEADS=heads, DIM=dim, WIDTH=width, BLOCK=tile["BLOCK"], SPLITS=most,
            BLOCK_D=block_d,
        )  # fmt: skip
    if len(batch.chunks):
        pages = fp8.widen(pages, batch) if narrow else pages
        kernel, tile = _prefill, tiles.prefill_attention(card, heads // kv_heads, dim)
        if special := tiles.hopper_attention(card, heads // kv_heads, dim, page_size):
            from qwlab.kernels.hopper.attention import prefill

            kernel, tile = prefill, special
        launch(
            kernel, (heads // tile["PACK"], len(batch.chunks)), q, gate, *pages, out, batch.chunks, batch.positions,
            *where, GATE_STRIDE=gate_stride, CHUNK=CHUNK, **shape, **tile,
        )  # fmt: skip
    return out.flatten(1)
