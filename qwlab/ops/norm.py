"""RMS norms, computed in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.weights import Norm


def rms_norm(x: Tensor, norm: Norm, *, residual: Tensor | None = None) -> Tensor:
    """Norm the last axis of x, then add `residual`."""
    y = torch.rms_norm(x.float(), norm.weight.shape, norm.weight, norm.eps).to(x.dtype)
    return y if residual is None else residual + y


def gated_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    """Norm each head of x [tokens, heads * dim] and multiply by silu(gate)."""
    heads = x.float().unflatten(-1, (-1, len(norm.weight)))
    return (rms_norm(heads, norm).flatten(-2) * F.silu(gate.float())).to(gate.dtype)
