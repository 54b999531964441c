"""LoRA: what each token's adapter adds to a projection."""

import torch
from torch import Tensor

from qwlab.ops.linear import linear
from qwlab.ops.weights import Bank, Norm, Projection


def own_lines(x: Tensor, bank: Bank, adapters: Tensor, mix: Tensor | None) -> Tensor:
    """x [tokens, lines] with the lines of other adapters zeroed, times sigmoid(mix)."""
    return torch.where(bank.owners == adapters[:, None], x if mix is None else x * mix.sigmoid()[:, None], 0)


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
    """residual + B A x for each token's slot in `adapters`. `norm` and `gated` are as in `linear`."""
    lines = linear(x, Projection((bank.a,)), norm=norm, gated=gated)
    return linear(own_lines(lines, bank, adapters, mix), Projection((bank.b,)), residual=residual)
