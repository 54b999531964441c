"""QUANTIZE: plain weights to codes as they are read, with no calibration data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Entry
from qwlab.loader.sources import Form, Source
from qwlab.ops.quant import MAX_GROUP, MIN_GROUP, Matrix, QuantWeight

# An error in these picks another token or expert, or builds up in the recurrent state, so they never go below 8 bits.
SENSITIVE = ("lm_head", ".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")


def rounded_form(quantize: str | None, module: str, inputs: int) -> Form | None:
    """What a plain module becomes; None if it stays plain."""
    if quantize is None or inputs % MIN_GROUP:
        return None
    if quantize == "int8" or module.endswith(SENSITIVE):
        return Form(8, math.gcd(inputs, MAX_GROUP))
    return Form(4, MIN_GROUP, zeros=True)


@dataclass(frozen=True)
class Rounded(Source):
    plain: Source
    target: Form

    @property
    def form(self) -> Form:
        return self.target

    @property
    def expanded(self) -> Entry | None:
        return self.plain.expanded

    def needed(self, rows: range) -> dict[str, Entry]:
        return self.plain.needed(rows)

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        weight = self.plain.decode(stored, rows, columns)
        assert isinstance(weight, Tensor)
        return round_weight(weight, self.target.within(columns))


def round_weight(weight: Tensor, form: Form) -> QuantWeight:
    """Codes are chosen against the scales as they will be stored. A group that is not finite stays so."""
    groups, top = weight.float().unflatten(-1, (-1, form.group)), 2**form.bits - 1
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    zeros: Tensor | float = (top + 1) / 2
    if form.zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = _storable((high - low) / top, form)
        zeros = (-low / scales).round().clamp(0, top)
    else:
        scales = _storable(torch.maximum(high, -low) / (top // 2), form)
    codes = (groups / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8).flatten(-2)
    by_group = zeros[..., 0].mT if isinstance(zeros, Tensor) else None
    return QuantWeight.pack(codes, scales[..., 0].mT.to(form.scale_dtype), by_group, bits=form.bits)


def _storable(scales: Tensor, form: Form) -> Tensor:
    return scales.clamp(min=2**-24).to(form.scale_dtype).float()
