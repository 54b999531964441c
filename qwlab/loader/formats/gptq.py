"""GPTQ's packing, zero points and activation order to QuantWeight, for many matrices at once."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import DTYPES, Entry
from qwlab.loader.sources import Form
from qwlab.ops.quant import MAX_GROUP, QuantWeight


class Packing(NamedTuple):
    bits: int
    group: int  # the last one may be shorter
    sym: bool
    v2: bool
    scale_dtype: str
    indexed: bool  # has a g_idx

    def __str__(self) -> str:
        kind = "symmetric" if self.sym else "asymmetric"
        index = "" if self.indexed else " and no g_idx"
        return f"{kind} {self.bits}-bit GPTQ in groups of {self.group} with {self.scale_dtype} scales{index}"


class Packed(NamedTuple):
    name: str
    packing: Packing
    qweight: Entry  # int32 [in * bits / 32, out]
    scales: Entry  # [groups, out]
    qzeros: Entry  # int32 [groups, out * bits / 32]
    g_idx: Entry | None  # int32 [in]

    @property
    def inputs(self) -> int:
        return self.qweight.shape[0] * 32 // self.packing.bits

    @property
    def form(self) -> Form:
        bits, group, sym, _, scale_dtype, _ = self.packing
        return Form(bits, math.gcd(group, MAX_GROUP), not sym, DTYPES[scale_dtype])

    def needed(self) -> dict[str, Entry]:
        """What `repack` wants. A symmetric zero is always mid-range, and files disagree on how to store that."""
        entries = {"qweight": self.qweight, "scales": self.scales}
        return entries if self.packing.sym else entries | {"qzeros": self.qzeros}


def input_order(modules: list[Packed], g_idx: Tensor, columns: range) -> Tensor | None:
    """From g_idx [modules, in] on the host, the order that makes each group contiguous; None if they already are."""
    groups = g_idx.numpy()
    in_order = np.arange(groups.shape[1], dtype=np.int32) // modules[0].packing.group
    if (groups == in_order).all():
        return None
    order = groups.argsort(axis=1, kind="stable")
    for module, regular in zip(modules, (np.take_along_axis(groups, order, 1) == in_order).all(1), strict=True):
        if not regular:
            raise CheckpointError(f"{module.name}.g_idx does not put {module.packing.group} inputs in each group.")
    if len(columns) < groups.shape[1]:
        raise CheckpointError(f"{modules[0].name} uses desc_act, so its inputs cannot be split. Use one device.")
    return torch.from_numpy(order.astype(np.int32))


def repack(
    target: QuantWeight, packing: Packing, stored: dict[str, Tensor], order: Tensor | None, rows: range, columns: range
) -> None:
    """Write the `rows` and `columns` of the stored matrices, which may be stacked, into `target`."""
    bits, outputs = packing.bits, slice(rows.start, rows.stop)
    words = stored["qweight"][..., columns.start * bits // 32 : columns.stop * bits // 32, outputs]
    codes = _unpack(words.mT, bits)
    if order is not None:
        codes = codes.gather(-1, order.to(codes.device).long().unsqueeze(-2).expand_as(codes))
    # Our groups may be smaller than the file's; then they repeat its scales.
    groups = torch.arange(columns.start, columns.stop, target.group, device=codes.device) // packing.group
    scales = stored["scales"][..., outputs].index_select(-2, groups)
    target.codes.copy_(QuantWeight.pack(codes, scales, bits=bits).codes)
    target.scales.copy_(scales)
    if target.zeros is not None:
        # Version 1 subtracts one from every field in a single subtraction, so a zero of 0 borrows from its neighbour.
        ones = 0 if packing.v2 else 0x11111111 if bits == 4 else 0x01010101
        target.zeros.copy_(_unpack(stored["qzeros"] + ones, bits)[..., outputs].index_select(-2, groups))


def _unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [..., n] to uint8 [..., n * 32 / bits], lowest bits first."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)
