"""Matrix times a few tokens. A program divides K among its warps, since one long sum would leave the card idle."""

import triton
import triton.language as tl

from qwlab.kernels.launch import power_of_two, prefetch_rows, wait
from qwlab.kernels.matmul import load_step
from qwlab.kernels.packed import expand


@triton.jit(do_not_specialize=["tokens"])
def plain_product(x, weights, bias, residual, out, tokens, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
                  N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
                  WARPS: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes BLOCK_N outputs of a few tokens."""
    first = tl.program_id(0) * BLOCK_N
    prefetch_rows(weights, first, N, K, BLOCK_N, AHEAD, PDL)
    outputs = first + tl.arange(0, BLOCK_N)[:, None]
    token = tl.program_id(1) * BLOCK_T + tl.arange(0, BLOCK_T)[None, :]
    k, starts = tl.arange(0, BLOCK_K), tl.arange(0, WARPS)[:, None, None] * BLOCK_K
    left = weights + outputs.to(tl.int64)[None] * K + starts + k[None, None, :]
    right = x + token[None] * X_STRIDE + starts + k[None, :, None]
    sums = tl.zeros((WARPS, BLOCK_N, BLOCK_T), tl.float32)
    wait(PDL)
    at, inside = token * OUT_STRIDE + outputs, (token < tokens) & (outputs < N)
    if residual is not None:
        before = tl.load(residual + at, inside)
    for step in range(0, K, WARPS * BLOCK_K):
        sums = tl.dot(
            tl.load(left + step, outputs[None] < N, 0.0), tl.load(right + step, token[None] < tokens, 0.0), sums
        )
    y = tl.sum(sums, 0)
    if bias is not None:
        y += tl.load(bias + outputs, outputs < N).to(tl.float32)
    if residual is not None:
        y += before.to(tl.float32)
    tl.store(out + at, y, inside)


_bound = triton.constexpr_function(power_of_two)


@triton.jit(do_not_specialize=["tokens"])
def quantised_product(x, weights, scales, zeros, bias, residual, out, tokens, X_STRIDE: tl.constexpr,
                      OUT_STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr,
                      GROUP: tl.constexpr, CODING: tl.constexpr, SPAN: tl.constexpr, BLOCK_N: tl.constexpr,
                      BLOCK_T: tl.constexpr, SLICES: tl.constexpr, FAST: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes BLOCK_N outputs, SLICES spans at a time.

    Each slice has its own rows of the left operand and its own columns of the right, where a few tokens leave room.
    The products of unlike slices are thrown away.
    """
    PART: tl.constexpr = SPAN * BITS // 16
    first, expert = tl.program_id(0) * BLOCK_N, tl.zeros((), tl.int64)
    left, right = tl.arange(0, SLICES * BLOCK_N)[:, None], tl.arange(0, SLICES * BLOCK_T)[None, :]
    rows, own = tl.minimum(first + left % BLOCK_N, N - 1), left // BLOCK_N
    if PDL:  # Scales are too narrow for Triton to fetch ahead.
        groups = tl.minimum(tl.arange(0, _bound(K // GROUP)), K // GROUP - 1)[:, None]
        lines = scales + groups * N + tl.minimum(first + tl.arange(0, (BLOCK_N + 15) // 16)[None, :] * 16, N - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)
    inputs = x + right % BLOCK_T * X_STRIDE + right // BLOCK_T * SPAN + tl.arange(0, PART)[:, None]
    sums = tl.zeros((SLICES * BLOCK_N, SLICES * BLOCK_T), tl.float32)
    wait(PDL)
    for span in range(0, K // SPAN, SLICES):
        stored = load_step(weights, scales, zeros, expert, rows, span + own, N, K, SPAN, BITS, GROUP, CODING)
        for part in tl.static_range(SPAN // PART):
            values = tl.load(inputs + span * SPAN + part * PART, right % BLOCK_T < tokens, 0.0)
            sums = tl.dot(expand(stored, part, BITS, CODING, FAST).to(values.dtype), values, sums)
    y = tl.sum(tl.sum(tl.where(own == right // BLOCK_T, sums, 0.0).reshape(SLICES, BLOCK_N, SLICES, BLOCK_T), 2), 0)
    outputs, token = first + tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_T)[None, :]
    at, inside = token * OUT_STRIDE + outputs, (token < tokens) & (outputs < N)
    if bias is not None:
        y += tl.load(bias + outputs, outputs < N).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, y, inside)
