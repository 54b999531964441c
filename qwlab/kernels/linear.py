"""Projections. One token mostly takes a single fused kernel; more take the matrix units, through cuBLAS if plain."""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import skinny, tiles
from qwlab.kernels.launch import card_of, ceil_div, launch, silu, wait
from qwlab.kernels.matmul import matmul
from qwlab.kernels.matvec import fetch, layout, multiply, pointers, row_sums, run_starts
from qwlab.kernels.norm import rms_norm
from qwlab.ops.quant import Matrix, QuantWeight
from qwlab.ops.weights import Norm, Projection


@triton.jit
def _matvec(x, weights, scales, zeros, order, norm, bias, residual, out, eps, N: tl.constexpr, K: tl.constexpr,
            BITS: tl.constexpr, GROUP: tl.constexpr, CODING: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr,
            BLOCK_K: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes ROWS outputs. Each redoes the norm, which is cheaper than a launch."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.zeros((), tl.int32)
    for block in tl.static_range(tl.constexpr((K + BLOCK_K - 1) // BLOCK_K)):
        k = run_starts(block * BLOCK_K, BLOCK_K, BITS)
        tile = fetch(weights, scales, zeros, expert, rows, k, k < K, N, K, BITS, GROUP, CODING)
        if block == 0:
            wait(PDL)
            if residual is not None:
                before = tl.load(residual + rows, rows < N)
            runs, squares = multiply(tile, x, norm, order, expert, k, k < K, K, BITS, GROUP, CODING, GATED)
        else:
            more, square = multiply(tile, x, norm, order, expert, k, k < K, K, BITS, GROUP, CODING, GATED)
            runs, squares = runs + more, squares + square
    y = row_sums(runs)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += tl.load(bias + rows, rows < N).to(tl.float32)
    if residual is not None:
        y += before.to(tl.float32)
    tl.store(out + rows, y, rows < N)


@triton.jit
def _swiglu(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = x + token * 2 * WIDTH + columns
    wait(PDL)
    gate, up = tl.load(at, columns < WIDTH), tl.load(at + WIDTH, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, silu(gate.to(tl.float32)) * up.to(tl.float32), columns < WIDTH)


def swiglu(x: Tensor) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    launch(_swiglu, (len(x), ceil_div(out.shape[1], 1024)), x, out, WIDTH=out.shape[1], BLOCK=1024)
    return out


def _many_tokens(x: Tensor, matrix: Matrix, bias: Tensor | None, residual: Tensor | None, out: Tensor) -> None:
    if isinstance(matrix, QuantWeight):
        if matrix.order is not None:
            x = x.index_select(1, matrix.order)
            matrix = replace(matrix, order=None)
        (n, k), card = matrix.shape, card_of(x)
        if not (tile := tiles.quantised_skinny(card, len(x), n, k, matrix.span)):
            return matmul(x, matrix, out, bias=bias, residual=residual)
        launch(
            skinny.quantised_product, (ceil_div(n, tile["BLOCK_N"]),),
            x, *pointers(matrix)[:3], bias, residual, out, len(x), X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), N=n,
            K=k, SPAN=matrix.span, FAST=card.capability > 0 and x.dtype == torch.bfloat16, **layout(matrix), **tile,
        )  # fmt: skip
    elif tile := tiles.skinny(card_of(x), len(x), *matrix.shape):
        n, k = matrix.shape
        launch(
            skinny.plain_product, (ceil_div(n, tile["BLOCK_N"]), ceil_div(len(x), tile["BLOCK_T"])),
            x, matrix, bias, residual, out, len(x), X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), N=n, K=k,
            WARPS=tile["num_warps"], **tile,
        )  # fmt: skip
    elif card_of(x).invariant or (len(x) <= tiles.CUBLAS_AFTER and matrix.shape[1] % 64 == 0):
        matmul(x, matrix, out, bias=bias, residual=residual)
    elif out.dtype != x.dtype:
        torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)  # type: ignore[call-overload]
        for term in (bias, residual):
            if term is not None:
                out += term
    else:
        base = residual if bias is None else bias if residual is None else residual + bias
        if base is None:
            torch.mm(x, matrix.T, out=out)
        else:
            torch.addmm(base, x, matrix.T, out=out)


def linear(
    x: Tensor,
    projection: Projection,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = x.new_empty(len(x), projection.outputs)
    card, leading = card_of(x), projection.parts[0]
    span = leading.span if isinstance(leading, QuantWeight) else 0
    many = len(x) > 1 or card.invariant or not tiles.fuses(leading.shape[0], leading.shape[1], span)
    if many:
        x = rms_norm(x, norm) if norm is not None else swiglu(x) if gated else x
    first = 0
    for part in projection.parts:
        n, k = part.shape
        bias, added, mine = (
            t if t is None or t.shape[-1] == n else t[..., first : first + n] for t in (projection.bias, residual, out)
        )
        assert mine is not None
        first += n
        if many:
            _many_tokens(x, part, bias, added, mine)
            continue
        stored = layout(part)
        tile = tiles.matvec(card, n, k, stored["BITS"], stored["CODING"])
        launch(
            _matvec, (ceil_div(n, tile["ROWS"]),), x, *pointers(part), norm and norm.weight, bias, added, mine,
            norm.eps if norm else 0.0, N=n, K=k, GATED=gated, **stored, **tile,
        )  # fmt: skip
    return out
