"""Query and key norms, rotary positions, and the write into the pages."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.fp8 import encode
from qwlab.kernels.launch import ceil_div, launch, wait
from qwlab.ops.types import Batch, Pages
from qwlab.ops.weights import AttentionWeights
from qwlab.spec import AttentionSpec


@triton.jit
def _rotate_and_store(qkv, q_norm, k_norm, rope, q, keys, values, positions, seats, shifts, page_table, eps,
                      table_stride, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
                      GATED: tl.constexpr, TURNING: tl.constexpr, ADJACENT: tl.constexpr, PAGE: tl.constexpr,
                      BLOCK: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program takes BLOCK heads of one token; key heads are numbered after the query heads."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    position = tl.load(positions + token)
    is_q, is_k = head < HEADS, (head >= HEADS) & (head < HEADS + KV_HEADS)
    HALF: tl.constexpr = TURNING // 2
    if ADJACENT:
        pair, leads, partner = dims // 2, dims % 2 == 0, dims ^ 1
    else:
        pair, leads, partner = dims % HALF, dims < HALF, (dims + HALF) % TURNING
    line = tl.maximum(position, 0)
    if shifts is not None:
        line += tl.load(shifts + tl.load(seats + token), position >= 0, 0)
    rotations = rope + line.to(tl.int64) * TURNING + pair
    cos, sin = tl.load(rotations, dims < TURNING, 1.0), tl.load(rotations + HALF, dims < TURNING, 0.0)
    page = tl.load(page_table + tl.load(seats + token) * table_stride + position // PAGE, position >= 0, 0)
    at = ((page.to(tl.int64) * PAGE + position % PAGE) * KV_HEADS + head - HEADS) * DIM + dims
    Q_WIDTH: tl.constexpr = HEADS * (1 + GATED)
    source = qkv + (token * (Q_WIDTH + 2 * KV_HEADS) + tl.where(is_q, head * (1 + GATED), head - HEADS + Q_WIDTH)) * DIM
    wait(PDL)
    x = tl.load(source + dims, is_q | is_k, 0.0).to(tl.float32)
    other = tl.load(source + partner, (is_q | is_k) & (dims < TURNING), 0.0).to(tl.float32)
    value = tl.load(source + KV_HEADS * DIM + dims, is_k)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= scale * tl.where(is_q, tl.load(q_norm + dims), tl.load(k_norm + dims))
        other *= scale * tl.where(is_q, tl.load(q_norm + partner), tl.load(k_norm + partner))
    y = x * cos + tl.where(leads, -other, other) * sin
    tl.store(q + (token * HEADS + head) * DIM + dims, y, is_q)
    if keys.dtype.element_ty == tl.uint8:
        y, value = encode(y), encode(value)
    tl.store(keys + at, y, is_k & (position >= 0))
    tl.store(values + at, value, is_k & (position >= 0))


def rotate_and_store(qkv: Tensor, weights: AttentionWeights, spec: AttentionSpec, pages: Pages, batch: Batch) -> Tensor:
    q = qkv.new_empty(len(qkv), spec.heads, spec.head_dim)
    q_norm, k_norm, block = weights.q_norm, weights.k_norm, max(1024 // spec.head_dim, 1)
    if pages.keys.itemsize == 1:
        pages = Pages(*(pool.view(torch.uint8) for pool in pages))
    launch(
        _rotate_and_store, (len(qkv), ceil_div(spec.heads + spec.kv_heads, block)),
        qkv, q_norm and q_norm.weight, k_norm and k_norm.weight, batch.rope, q, *pages,
        batch.positions, batch.seats, batch.shifts, batch.page_table, q_norm.eps if q_norm else 0.0,
        table_stride=batch.page_table.stride(0), HEADS=spec.heads, KV_HEADS=spec.kv_heads, DIM=spec.head_dim,
        GATED=int(spec.gated), TURNING=spec.rope.dims, ADJACENT=spec.rope.adjacent, PAGE=pages.keys.shape[1],
        BLOCK=block,
    )  # fmt: skip
    return q
