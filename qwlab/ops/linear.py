"""Projections, plain or quantised, with the steps before and after them that a kernel can fuse."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.norm import rms_norm
from qwlab.ops.quant import Matrix
from qwlab.ops.weights import Norm, Projection

EXPANDED_WEIGHTS = 2**22  # a quantised matrix is expanded this many weights at a time


def swiglu(x: Tensor) -> Tensor:
    """silu(first half) * second half."""
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def matmul(x: Tensor, matrix: Matrix) -> Tensor:
    if isinstance(matrix, Tensor):
        # For a few tokens, MKL is up to twice as fast with the weights on the left.
        return (matrix @ x.T).T.contiguous() if x.is_cpu and 1 < len(x) <= 64 else F.linear(x, matrix)
    if matrix.order is not None:
        x, matrix = x[:, matrix.order], replace(matrix, order=None)
    outputs, inputs = matrix.shape
    step = max(EXPANDED_WEIGHTS // inputs, 1)
    if outputs <= step:
        return F.linear(x, matrix.dequantize(x.dtype))
    pieces = (matrix.rows(slice(first, first + step)) for first in range(0, outputs, step))
    return torch.cat([F.linear(x, piece.dequantize(x.dtype)) for piece in pieces], -1)


def linear(
    x: Tensor,
    projection: Projection,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """residual + projection(x) for x [tokens, in], after `norm` or, if `gated`, swiglu. `out` may be fp32."""
    if norm is not None:
        x = rms_norm(x, norm)
    if gated:
        x = swiglu(x)
    pieces = [matmul(x, part) for part in projection.parts]
    y = pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
    if projection.bias is not None:
        y += projection.bias
    if residual is not None:
        y += residual
    return y if out is None else out.copy_(y)
