"""LoRA in two launches, for a few tokens. More take ordinary products."""

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import card_of, launch, power_of_two, wait
from qwlab.kernels.linear import linear
from qwlab.kernels.matvec import fetch, multiply, row_sums, run_starts
from qwlab.ops.lora import own_lines
from qwlab.ops.weights import Bank, Norm, Projection


@triton.jit
def _shrink(x, a, owners, adapters, norm, mix, out, eps, STRIDE: tl.constexpr, MIX_STRIDE: tl.constexpr,
            N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
            EARLY: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes ROWS lines of one token. EARLY means that x was finished two kernels ago."""
    rows, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    first, k = tl.zeros((), tl.int32), run_starts(0, BLOCK_K, 16)
    tile, owner = fetch(a, None, None, first, rows, k, k < K, N, K, 16, 0, "int"), tl.load(owners + rows)
    if not EARLY:
        wait(PDL)
    mine = owner == tl.load(adapters + token)
    runs, squares = multiply(tile, x + token * STRIDE, norm, None, first, k, k < K, K, 16, 0, "int", GATED)
    y = row_sums(runs)
    if norm is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if mix is not None:
        y *= tl.sigmoid(tl.load(mix + token * MIX_STRIDE).to(tl.float32))
    if EARLY:
        wait(PDL)
    tl.store(out + token * N + rows, tl.where(mine, y, 0.0))


def lora(
    x: Tensor,
    bank: Bank,
    adapters: Tensor,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    mix: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """A `residual` must be the latest kernel's result, made from x, so that x can be read while that kernel runs."""
    n, k = bank.a.shape
    if len(x) > tiles.CUBLAS_AFTER:
        lines = own_lines(linear(x.contiguous(), Projection((bank.a,)), norm=norm, gated=gated), bank, adapters, mix)
    else:
        lines, rows = x.new_empty(len(x), n), 1 if card_of(x).capability else 16
        launch(
            _shrink, (n // rows, len(x)), x, bank.a, bank.owners, adapters, norm and norm.weight, mix, lines,
            norm.eps if norm else 0.0, STRIDE=x.stride(0), MIX_STRIDE=0 if mix is None else mix.stride(0), N=n, K=k,
            GATED=gated, ROWS=rows, BLOCK_K=power_of_two(k), EARLY=len(x) == 1 and residual is not None,
            num_warps=8 if k >= 2048 else 4,
        )  # fmt: skip
    return linear(lines, Projection((bank.b,)), residual=residual)
