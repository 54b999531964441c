"""Routed experts and the shared expert."""

import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.linear import linear, matmul, swiglu
from qwlab.ops.norm import rms_norm
from qwlab.ops.offload import fetch
from qwlab.ops.weights import ExpertWeights
from qwlab.spec import ExpertSpec


def route(inputs: Tensor, spec: ExpertSpec) -> tuple[Tensor, Tensor]:
    """From the outputs of `ExpertWeights.inputs`: ids and fp32 shares [tokens, picks]. A tie goes to the lower id."""
    logits = inputs[:, 2 * spec.shared_width :][:, : spec.count].float()
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, : spec.picks]
    shares = logits.softmax(-1).gather(-1, ids)
    return ids, shares / shares.sum(-1, keepdim=True) if spec.renormalize else shares


def moe(
    h: Tensor, weights: ExpertWeights, spec: ExpertSpec, *, residual: Tensor | None, inputs: Tensor | None = None
) -> Tensor:
    """residual + the experts' weighted sum on norm(h), for h [tokens, hidden].

    If `inputs` is given, the outputs of `weights.inputs` are added to it, and the experts go by those sums.
    """
    x = rms_norm(h, weights.norm)
    inputs = linear(x, weights.inputs, residual=inputs, out=inputs)
    ids, shares = route(inputs, spec)
    total = h.new_zeros(h.shape, dtype=shares.dtype)
    lines = experts = ids.unique()
    gate, up, down = weights.gate, weights.up, weights.down
    if cache := weights.cache:
        fetch(cache, experts, cache.keeps(len(h), spec.picks))
        lines, (gate, up, down) = cache.lines[experts], cache.pool.stacks
    for expert, line in zip(experts.tolist(), lines.tolist(), strict=True):
        tokens, picks = (ids == expert).nonzero(as_tuple=True)
        mine = x[tokens]
        hidden = F.silu(matmul(mine, gate[line])) * matmul(mine, up[line])
        total.index_add_(0, tokens, matmul(hidden, down[line]) * shares[tokens, picks, None])
    if weights.shared_down is not None:
        mix = inputs[:, 2 * spec.shared_width + spec.count, None].sigmoid()
        total += mix * matmul(swiglu(inputs[:, : 2 * spec.shared_width]), weights.shared_down)
    return (total if residual is None else total + residual).to(h.dtype)
