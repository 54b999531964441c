"""RMS norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.launch import ceil_div, launch, power_of_two, silu, wait
from qwlab.ops.weights import Norm


@triton.jit
def _rms_norm(x, weight, residual, out, clear, eps, CLEAR: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
              PDL: tl.constexpr):  # fmt: skip
    """One program norms one token."""
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside)
    wait(PDL)
    y = tl.load(x + at, inside, 0.0).to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * scale
    if residual is not None:
        y += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, y, inside)
    if clear is not None:
        tl.store(clear + tl.arange(0, CLEAR), 0, tl.program_id(0) == 0)


def rms_norm(x: Tensor, norm: Norm, *, residual: Tensor | None = None, clear: Tensor | None = None) -> Tensor:
    """`clear`, whose length is a power of two, is zeroed on the way, which saves a launch."""
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    launch(
        _rms_norm, (len(x),), x, norm.weight, residual, out, clear, norm.eps, CLEAR=0 if clear is None else len(clear),
        WIDTH=width, BLOCK=power_of_two(width),
    )  # fmt: skip
    return out


@triton.jit
def norm_and_gate(x, gate, weight, eps):
    """x is fp32 [..., dim]."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / x.shape[-1] + eps) * weight * silu(gate.to(tl.float32))


@triton.jit
def _gated_norm(x, gate, weight, first, eps, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
                BLOCK: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program norms BLOCK heads of one token, in place."""
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, DIM)[None, :]
    at = x + token * HEADS * DIM + heads * DIM + dims
    wait(PDL)
    if first is not None:
        if token < tl.load(first):
            return
    z = tl.load(gate + token * GATE_STRIDE + heads * DIM + dims, heads < HEADS, 0.0)
    y = norm_and_gate(tl.load(at, heads < HEADS, 0.0).to(tl.float32), z, tl.load(weight + dims), eps)
    tl.store(at, y, heads < HEADS)


def gated_norm_(x: Tensor, gate: Tensor, norm: Norm, first: Tensor | None = None) -> None:
    """`ops.norm.gated_norm`, in place, from the token that `first` begins with."""
    dim = len(norm.weight)
    heads = x.shape[1] // dim
    grid = len(x), ceil_div(heads, 16)
    launch(
        _gated_norm, grid, x, gate, norm.weight, first, norm.eps, GATE_STRIDE=gate.stride(0), HEADS=heads, DIM=dim,
        BLOCK=16,
    )  # fmt: skip
