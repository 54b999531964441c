"""QUANTIZE: plain weights to codes as they are read, with no calibration data."""

import math

import torch
from torch import Tensor

from qwlab.loader.checkpoint import TensorInfo
from qwlab.loader.sources import Form, Source
from qwlab.ops.quant import MAX_GROUP, MIN_GROUP, Matrix, QuantWeight

# These never go below 8 bits. An error in them picks another token or expert, or builds up in the recurrent state;
# and the value projections are 3% of SmolLM2's matrices but a quarter of its loss at 4 bits.
SENSITIVE = ("lm_head", ".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b", ".in_proj_ba", ".v_proj")
LEAST_SCALE = 2**-24  # the smallest fp16


def rounded_form(quantize: str | None, module: str, inputs: int, stored: Form | None = None) -> Form | None:
    """What a module becomes; None if it stays as it is. Of quantised ones only FP8 is rounded again, to 4 bits."""
    shrinks = stored is None or (
        (stored.bits, stored.coding, quantize) == (8, "float", "int4") and not module.endswith(SENSITIVE)
    )
    if quantize is None or inputs % MIN_GROUP or not shrinks:
        return None
    if quantize == "int8" or module.endswith(SENSITIVE):
        return Form(8, math.gcd(inputs, MAX_GROUP))
    return Form(4, MIN_GROUP, zeros=True)


class Rounded(Source):
    form: Form

    def __init__(self, plain: Source, form: Form) -> None:
        self.plain, self.form, self.expanded = plain, form, plain.expanded

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        return self.plain.needed(rows)

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        """Whole groups are rounded and then cut, so that the weights do not depend on the number of ranks."""
        first, end = columns.start - columns.start % self.form.group, columns.stop + -columns.stop % self.form.group
        weight = self.plain.decode(stored, rows, range(first, end))
        weight = weight if isinstance(weight, Tensor) else weight.dequantize()
        return round_weight(weight, self.form, range(columns.start - first, columns.stop - first))


def round_weight(weight: Tensor, form: Form, columns: range | None = None) -> QuantWeight:
    """Zeros are whole, so a weight of 0 stays 0. A group that is not finite stays so. Only `columns` are kept."""
    groups, top = weight.float().unflatten(-1, (-1, form.group)), 2**form.bits - 1
    low, high = torch.aminmax(groups, dim=-1, keepdim=True)
    if form.zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scales = ((high - low) / top).clamp(min=LEAST_SCALE)
        zeros = (-low / scales).round()
        steps = (groups / scales).round_().clamp_(-zeros, top - zeros)
        # With the codes settled, least squares gives a better scale than the range did.
        scales = (steps * groups).sum(-1, keepdim=True) / steps.square().sum(-1, keepdim=True).clamp(min=1)
        codes, stored_zeros = steps.add_(zeros), zeros[..., 0].mT
    else:
        scales = (torch.maximum(high, -low) / (top // 2)).clamp(min=LEAST_SCALE).to(form.scale_dtype)
        codes, stored_zeros = (groups / scales).round_().add_((top + 1) // 2).clamp_(0, top), None
    codes, scales = codes.to(torch.uint8).flatten(-2), scales[..., 0].mT.to(form.scale_dtype)
    if columns and len(columns) < codes.shape[-1]:
        assert stored_zeros is None, "groups with zeros are the smallest, so they are never cut"
        owners = [column // form.group for column in columns[:: form.within(columns).group]]
        codes, scales = codes[..., columns.start : columns.stop], scales[..., owners, :]
    return QuantWeight.pack(codes, scales, stored_zeros, bits=form.bits)
