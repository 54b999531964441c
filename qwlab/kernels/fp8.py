"""Pages of 8-bit floats (e4m3), by integer arithmetic, since Ampere has no instructions for them.

Kernels read such pages as 16-bit words, each an even dimension and the odd one after it.
"""

import triton
import triton.language as tl

from qwlab.kernels.launch import card_of, launch, wait
from qwlab.ops.types import Batch, Pages

WIDENING_TOKENS = 16


@triton.jit
def encode(x):
    """The nearest, with ties to even; at most 448."""
    x = x.to(tl.float32)
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # that sum is rounded to a multiple of 2^-9
    return (tl.where(size < 0.015625, tiny, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 128)).to(tl.uint8)


@triton.constexpr_function
def _assembly(odd, brain):
    """Sign-extend two bytes, shift them under a 16-bit float's fields, and multiply away the difference in bias."""
    shift, mask, factor, kind = (4, 0x87F087F0, 0x7B807B80, "bf16x2") if brain else (7, 0xBF80BF80, 0x5C005C00, "f16x2")
    return f"""{{ .reg .b32 t, factor, nought;
        mov.b32 factor, {factor:#x}; mov.b32 nought, 0x80008000;
        prmt.b32 t, $1, 0, {0xB391 if odd else 0xA280:#x};
        shl.b32 t, t, {shift};
        and.b32 t, t, {mask:#x};
        fma.rn.{kind} $0, t, factor, nought; }}"""


@triton.jit
def decode(words, ODD: tl.constexpr, DTYPE: tl.constexpr, FAST: tl.constexpr):
    """The even or the odd dimensions, exactly."""
    if FAST:
        text: tl.constexpr = _assembly(ODD, DTYPE == tl.bfloat16)
        return tl.inline_asm_elementwise(text, "=r,r", [words], DTYPE.value, is_pure=True, pack=2)
    else:
        code = words.to(tl.int32) >> 8 * ODD
        half = ((code & 128) << 8 | (code & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        return (half.to(tl.float32) * 256.0).to(DTYPE)


@triton.jit
def sweep(q_even, q_odd, keys, values, table, start, end, last_seen, SCALE: tl.constexpr, STRIDE: tl.constexpr,
          PAGE: tl.constexpr, BLOCK: tl.constexpr, FAST: tl.constexpr):  # fmt: skip
    """As in `attention.py`, from nothing and masked. Each half of the dimensions has its own products."""
    DTYPE: tl.constexpr = q_even.dtype
    lanes, words = tl.arange(0, BLOCK), tl.arange(0, q_even.shape[1])[None, :]
    even, odd = tl.zeros(q_even.shape, tl.float32), tl.zeros(q_even.shape, tl.float32)
    top, total = tl.full((q_even.shape[0],), -float("inf"), tl.float32), tl.zeros((q_even.shape[0],), tl.float32)
    page = tl.load(table + (start + lanes) // PAGE, start + lanes < end, 0)
    for first in range(start, end, BLOCK):
        key = first + lanes
        at = (page.to(tl.int64) * PAGE + key % PAGE)[:, None] * STRIDE + words
        page = tl.load(table + (key + BLOCK) // PAGE, key + BLOCK < end, 0)
        k, v = tl.load(keys + at, key[:, None] < end, 0).T, tl.load(values + at, key[:, None] < end, 0)
        scores = tl.dot(q_odd, decode(k, 1, DTYPE, FAST), tl.dot(q_even, decode(k, 0, DTYPE, FAST)))
        scores = tl.where(key[None, :] <= last_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        even = tl.dot(weights.to(DTYPE), decode(v, 0, DTYPE, FAST), even * shrink[:, None])
        odd = tl.dot(weights.to(DTYPE), decode(v, 1, DTYPE, FAST), odd * shrink[:, None])
        top = new_top
    return tl.interleave(even, odd), top, total


@triton.jit
def _widen(keys, values, wide_keys, wide_values, prefills, positions, seats, page_table, table_stride,
           KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, FAST: tl.constexpr,
           PDL: tl.constexpr):  # fmt: skip
    """The programs of a row and a head take turns at BLOCK tokens of its context."""
    DTYPE: tl.constexpr = wide_keys.dtype.element_ty
    first, count = tl.load(prefills + tl.program_id(2) * 4), tl.load(prefills + tl.program_id(2) * 4 + 1)
    wait(PDL)
    if count == 0:
        return
    end, table = tl.load(positions + first) + count, page_table + tl.load(seats + first) * table_stride
    for start in range(tl.program_id(1) * BLOCK, end, tl.num_programs(1) * BLOCK):
        key = start + tl.arange(0, BLOCK)[:, None]
        line = (tl.load(table + key // PAGE, key < end, 0).to(tl.int64) * PAGE + key % PAGE) * KV_HEADS
        source = (line + tl.program_id(0)) * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
        target = (line + tl.program_id(0)) * DIM + tl.arange(0, DIM)[None, :]
        k, v = tl.load(keys + source, key < end, 0), tl.load(values + source, key < end, 0)
        tl.store(wide_keys + target, tl.interleave(decode(k, 0, DTYPE, FAST), decode(k, 1, DTYPE, FAST)), key < end)
        tl.store(wide_values + target, tl.interleave(decode(v, 0, DTYPE, FAST), decode(v, 1, DTYPE, FAST)), key < end)


def widen(words: Pages, batch: Batch) -> Pages:
    """The prefills' contexts in 16 bits, once, rather than again for every chunk of their queries."""
    assert batch.wide_pages
    (_, page_size, kv_heads, dim), card = batch.wide_pages.keys.shape, card_of(words.keys)
    grid = kv_heads, max(4 * card.processors // kv_heads // min(len(batch.prefills), 4), 1), len(batch.prefills)
    launch(
        _widen, grid, *words, *batch.wide_pages, batch.prefills, batch.positions, batch.seats, batch.page_table,
        batch.page_table.stride(0), KV_HEADS=kv_heads, DIM=dim, PAGE=page_size, BLOCK=WIDENING_TOKENS,
        FAST=card.capability > 0,
    )  # fmt: skip
    return batch.wide_pages
