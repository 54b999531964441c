"""Matrix times many tokens, on the matrix units, for plain and quantised weights, dense or grouped by expert.

Weights are the left operand, so that codes expanded in registers feed the units directly, and a tile can be as narrow
as 16 tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import card_of, ceil_div, launch, power_of_two, prefetch_rows, silu, wait
from qwlab.kernels.matvec import layout, pointers
from qwlab.kernels.packed import expand
from qwlab.kernels.route import find_tile
from qwlab.ops.quant import Matrix


@triton.jit
def load_step(weights, scales, zeros, expert, rows, step, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr,
              BITS: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr):  # fmt: skip
    """One step along K of `rows`: weights, or a span's words of codes and its groups' scales and zeros."""
    WORDS: tl.constexpr = BLOCK_K * BITS // 16
    words = tl.arange(0, WORDS)[None, :]
    if BITS == 16:
        return tl.load(weights + (expert * N + rows) * K + step * BLOCK_K + words), (1.0,), (0.0,)
    else:
        GROUPS: tl.constexpr = BLOCK_K // GROUP
        span = expert * (K // BLOCK_K) + step
        line = span * N + rows
        first = line if GROUPS == 1 else span * GROUPS * N + rows
        span_scales, span_zeros = (), ()
        for group in tl.static_range(GROUPS):
            if zeros is None:
                span_zeros += (2.0 ** (BITS - 1),)
            elif CODING == "float":
                span_zeros += (tl.load(zeros + expert * N + rows),)
            else:
                span_zeros += (tl.load(zeros + first + group * N).to(tl.float32),)
        codes = tl.load(weights + line * WORDS + words)
        for group in tl.static_range(GROUPS):
            scale = tl.load(scales + first + group * N)
            if scale.dtype == tl.uint8:
                # Triton gets a dot of depth 16 wrong if it sees a byte behind it (its #11691). A sum hides the byte.
                scale = tl.sum(scale, 1, keep_dims=True)
            span_scales += (scale,)
        return codes, span_scales, span_zeros


@triton.jit
def _inputs(x_rows, order, expert, k, K: tl.constexpr):
    if order is not None:
        k = tl.load(order + expert * K + k)
    return tl.load(x_rows + k[:, None])


@triton.jit(do_not_specialize=["tokens"])
def _matmul(x, weights, scales, zeros, order, up_weights, up_scales, up_zeros, up_order, bias, residual, out,
            counts, members, tokens, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, N: tl.constexpr,
            K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr, EXPERTS: tl.constexpr,
            EXPERT_BLOCK: tl.constexpr, PICKS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr,
            BLOCK_K: tl.constexpr, AHEAD: tl.constexpr, FAST: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes BLOCK_N outputs for BLOCK_T tokens, all of one expert. Spare programs leave at once."""
    tile = tl.program_id(0) // tl.cdiv(N, BLOCK_N)
    outputs = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    prefetch_rows(weights, tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N, N, K, BLOCK_N, AHEAD, PDL)
    wait(PDL)
    expert, first, count = find_tile(counts, tl.arange(0, EXPERT_BLOCK), tile, tokens, EXPERTS, BLOCK_T)
    if count <= 0:
        return
    live = tl.arange(0, BLOCK_T) < count
    lines = first + tl.where(live, tl.arange(0, BLOCK_T), 0)
    if members is not None:
        lines = tl.load(members + lines)
    x_rows = x + (lines // PICKS).to(tl.int64)[None, :] * X_STRIDE
    rows = outputs if N % BLOCK_N == 0 else tl.minimum(outputs, N - 1)

    PART: tl.constexpr = max(BLOCK_K * BITS // 16, 16)
    total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    up_total = tl.zeros((BLOCK_N, BLOCK_T), tl.float32)
    for step in range(K // BLOCK_K):
        stored = load_step(weights, scales, zeros, expert, rows, step, N, K, BLOCK_K, BITS, GROUP, CODING)
        if up_weights is not None:
            up_stored = load_step(up_weights, up_scales, up_zeros, expert, rows, step, N, K, BLOCK_K, BITS, GROUP,
                                  CODING)  # fmt: skip
        for part in tl.static_range(BLOCK_K // PART):
            k = step * BLOCK_K + part * PART + tl.arange(0, PART)
            inputs = _inputs(x_rows, order, expert, k, K)
            total = tl.dot(expand(stored, part, BITS, CODING, FAST).to(inputs.dtype), inputs, total)
            if up_weights is not None:
                if order is not None or up_order is not None:
                    inputs = _inputs(x_rows, up_order, expert, k, K)
                up_total = tl.dot(expand(up_stored, part, BITS, CODING, FAST).to(inputs.dtype), inputs, up_total)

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
    fast = card.capability > 0 and x.dtype == torch.bfloat16
    mean, operands = ceil_div(len(out), experts), (bias, residual, out, counts, members, tokens)
    shape = {"X_STRIDE": x.stride(0), "OUT_STRIDE": out.stride(0), "N": n, "K": k, "PICKS": len(out) // len(x)}
    shape |= {"EXPERTS": experts, "EXPERT_BLOCK": max(power_of_two(experts), 256)}

    def grid(block_t: int, rows: int) -> tuple[int]:
        token_tiles = min(experts * ceil_div(tokens, block_t), len(out) // block_t + min(experts, len(out)))
        return (token_tiles * ceil_div(n, rows),)

    extras = pointers(matrix)[2:] + pointers(up)[2:]
    simple = stored == {"BITS": 4, "GROUP": 128, "CODING": "int"} and all(t is None for t in extras)
    if simple and fast and (tile := tiles.hopper_matmul(card, mean, n, k, up is not None)):
        from qwlab.kernels.hopper.matmul import int4_matmul

        rows = tile["ROUNDS"] * tile["BLOCK_N"] * (2 if up is None else 1)
        matrices = pointers(matrix)[:2] + pointers(up)[:2]
        launch(int4_matmul, grid(tile["BLOCK_T"], rows), x, *matrices, *operands, **shape, **tile)
        return
    span = 0 if isinstance(matrix, Tensor) else matrix.span
    tile = tiles.matmul(card, mean, n, k, span, up is not None, routing is not None)
    launch(
        _matmul, grid(tile["BLOCK_T"], tile["BLOCK_N"]), x, *pointers(matrix), *pointers(up), *operands, FAST=fast,
        **shape, **stored, **tile,
    )  # fmt: skip
