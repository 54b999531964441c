"""Matrix times many tokens, on the matrix units, for plain and quantised weights, dense or grouped by expert.

Weights are the left operand, so that codes expanded in registers feed the units directly, and a tile can be as narrow
as 16 tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import card_of, ceil_div, launch, power_of_two, silu, wait
from qwlab.kernels.matvec import layout, pointers
from qwlab.ops.quant import Matrix


@triton.jit
def _plane(words, scale, zero, SHIFT: tl.constexpr, BITS: tl.constexpr, FAST: tl.constexpr):
    if FAST:
        # A nibble ORed into 0x4300 is the bf16 128 + code, so two weights take a shift, a logic op and two fmas.
        return tl.inline_asm_elementwise(
            """{ .reg .b32 t, one, nought;
                 mov.b32 one, 0x3F803F80; mov.b32 nought, 0x80008000;
                 shr.b32 t, $1, $4;
                 lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA;
                 fma.rn.bf16x2 t, t, one, $3;
                 fma.rn.bf16x2 $0, t, $2, nought; }""",
            "=r,r,r,r,r,r",
            [words, scale.to(tl.bfloat16), (-128.0 - zero).to(tl.bfloat16), tl.full(words.shape, SHIFT, tl.int32)],
            tl.bfloat16,
            is_pure=True,
            pack=2,
        )
    else:
        return (((words >> SHIFT) & ((1 << BITS) - 1)).to(tl.float32) - zero) * scale.to(tl.float32)


@triton.jit
def _expand(words, scale, zero, BITS: tl.constexpr, FAST: tl.constexpr):
    """Words [rows, group * BITS / 16] to weights [rows, group]."""
    ROWS: tl.constexpr = words.shape[0]
    RUNS: tl.constexpr = words.shape[1] // 8
    if BITS == 8:
        planes = tl.join(_plane(words, scale, zero, 0, 8, False), _plane(words, scale, zero, 8, 8, False))
    else:
        even = tl.join(_plane(words, scale, zero, 0, 4, FAST), _plane(words, scale, zero, 8, 4, FAST))
        odd = tl.join(_plane(words, scale, zero, 4, 4, FAST), _plane(words, scale, zero, 12, 4, FAST))
        planes = tl.join(even, odd)
    return planes.reshape(ROWS, RUNS, 8, 16 // BITS).permute(0, 1, 3, 2).reshape(ROWS, RUNS * 128 // BITS)


@triton.jit
def _group(scales, zeros, expert, rows, step, N: tl.constexpr, STEPS: tl.constexpr, BITS: tl.constexpr):
    """The scales and zeros of one step along K, as [rows, 1]."""
    if BITS == 16:
        return rows, rows
    else:
        line = (expert * STEPS + tl.minimum(step, STEPS - 1)) * N + rows
        if zeros is None:
            return tl.load(scales + line), tl.full(rows.shape, 2.0 ** (BITS - 1), tl.float32)
        else:
            return tl.load(scales + line), tl.load(zeros + line).to(tl.float32)


@triton.jit
def _accumulate(total, x_rows, weights, group, order, expert, rows, step, N: tl.constexpr, K: tl.constexpr,
                BLOCK_K: tl.constexpr, BITS: tl.constexpr, FAST: tl.constexpr):  # fmt: skip
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)
    if BITS == 16:
        tile = tl.load(weights + (expert * N + rows) * K + k[None, :])
    else:
        WORDS: tl.constexpr = BLOCK_K * BITS // 16
        first = weights + (expert * (K // BLOCK_K) + step) * N * WORDS
        tile = _expand(tl.load(first + rows * WORDS + tl.arange(0, WORDS)[None, :]), group[0], group[1], BITS, FAST)
    if order is not None:
        k = tl.load(order + expert * K + k)
    inputs = tl.load(x_rows + k[:, None])
    return tl.dot(tile.to(inputs.dtype), inputs, total)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(x, weights, scales, zeros, order, up_weights, up_scales, up_zeros, up_order, bias, residual, out,
            counts, members, tokens, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, N: tl.constexpr,
            K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, EXPERTS: tl.constexpr,
            EXPERT_BLOCK: tl.constexpr, PICKS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr,
            BLOCK_K: tl.constexpr, FAST: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes BLOCK_N outputs for BLOCK_T tokens, all of one expert. Spare programs leave at once."""
    tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    outputs = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    wait(PDL)
    if counts is None:
        expert = tl.zeros((), tl.int64)
        lines = tile * BLOCK_T + tl.arange(0, BLOCK_T)
        live = lines < tokens
        lines = tl.where(live, lines, 0)
    else:
        every = tl.arange(0, EXPERT_BLOCK)
        tiles_each = tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), BLOCK_T)
        before = tl.cumsum(tiles_each, 0) <= tile
        # One reduction finds both the expert and how many tiles come before its own.
        found = tl.sum(tl.where(before, tiles_each.to(tl.int64) * 65536 + 1, 0))
        expert = found % 65536
        if expert >= EXPERTS:
            return
        ranks = (tile - found // 65536) * BLOCK_T + tl.arange(0, BLOCK_T)
        live = ranks < tl.load(counts + expert)
        lines = tl.load(members + expert * tokens + ranks, live, 0)
    x_rows = x + (lines // PICKS).to(tl.int64)[None, :] * X_STRIDE
    rows = outputs if N % BLOCK_N == 0 else tl.minimum(outputs, N - 1)

    STEPS: tl.constexpr = K // BLOCK_K
    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    up_total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    # Scales are too small for the compiler to prefetch, so each is loaded a step early.
    group = _group(scales, zeros, expert, rows, 0, N, STEPS, BITS)
    if up_weights is not None:
        up_group = _group(up_scales, up_zeros, expert, rows, 0, N, STEPS, BITS)
    for step in range(STEPS):
        coming = _group(scales, zeros, expert, rows, step + 1, N, STEPS, BITS)
        if up_weights is not None:
            up_coming = _group(up_scales, up_zeros, expert, rows, step + 1, N, STEPS, BITS)
        total = _accumulate(total, x_rows, weights, group, order, expert, rows, step, N, K, BLOCK_K, BITS, FAST)
        group = coming
        if up_weights is not None:
            up_total = _accumulate(
                up_total, x_rows, up_weights, up_group, up_order, expert, rows, step, N, K, BLOCK_K, BITS, FAST
            )
            up_group = up_coming

    if up_weights is not None:
        total = silu(total) * up_total
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    at = lines.to(tl.int64)[None, :] * OUT_STRIDE + outputs
    inside = live[None, :] & (outputs < N)
    if residual is not None:
        total += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, total, inside)


def matmul(
    x: Tensor,
    matrix: Matrix,
    out: Tensor,
    *,
    up: Matrix | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    routing: tuple[Tensor, Tensor] | None = None,
) -> None:
    """out = x matrix^T, or silu(that) * (x up^T).

    `routing` is (counts [experts], members [experts, tokens]): the lines of `out` that each expert computes. When x
    has fewer lines than `out`, each of them serves as many consecutive ones.
    """
    n, k = matrix.shape[-2:]
    counts, members = routing or (None, None)
    experts, tokens = (1, len(x)) if members is None else members.shape
    card, stored = card_of(x), layout(matrix)
    tile = tiles.matmul(card, ceil_div(len(out), experts), n, k, stored["GROUP"], up is not None, routing is not None)
    token_tiles = min(experts * ceil_div(tokens, tile["BLOCK_T"]), len(out) // tile["BLOCK_T"] + min(experts, len(out)))
    launch(
        _matmul, (token_tiles * ceil_div(n, tile["BLOCK_N"]),),
        x, *pointers(matrix), *pointers(up), bias, residual, out, counts, members, tokens,
        X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), N=n, K=k, EXPERTS=experts, EXPERT_BLOCK=power_of_two(experts),
        PICKS=len(out) // len(x), FAST=card.capability > 0 and str(x.dtype) == "torch.bfloat16", **stored, **tile,
    )  # fmt: skip
