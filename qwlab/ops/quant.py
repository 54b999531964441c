"""The one quantised format that every loader produces and every kernel reads."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MIN_GROUP, MAX_GROUP = 32, 128


@dataclass(frozen=True)
class QuantWeight:
    """A matrix [out, in], or a stack [experts, out, in], with `weight = scale * (code - zero)`.

    Groups of inputs come first, so a kernel's tile is one contiguous read. A 16-bit word holds 16 / bits codes, its
    *planes*: the low plane of a group's words has its first inputs, and so on. Masking a tile of words then gives a
    tile of weights with nothing to rearrange.
    """

    codes: Tensor  # int16 [..., groups, out, group * bits / 16]
    scales: Tensor  # [..., groups, out], in the checkpoint's float type
    zeros: Tensor | None  # like scales; None means 2 ** (bits - 1)
    order: Tensor | None  # int32 [..., in]: column c multiplies input order[c]; None means input c
    bits: int

    @property
    def group(self) -> int:
        return self.codes.shape[-1] * 16 // self.bits

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, groups, out, _ = self.codes.shape
        return (*stack, out, groups * self.group)

    @classmethod
    def pack(
        cls, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, order: Tensor | None = None, *, bits: int
    ) -> "QuantWeight":
        """From uint8 codes [..., out, in] and scales and zeros [..., groups, out]. A group fills 16 bytes or more."""
        stored_group = codes.shape[-1] // scales.shape[-2]
        group = math.gcd(stored_group, MAX_GROUP)
        assert group * bits >= MIN_GROUP * 4 and bits in (4, 8)
        planes = codes.unflatten(-1, (-1, 16 // bits, group * bits // 16)).unbind(-2)
        halves = planes if bits == 8 else (planes[0] | planes[1] << 4, planes[2] | planes[3] << 4)
        words = torch.stack(halves, -1).flatten(-2).view(torch.int16).transpose(-2, -3).contiguous()

        def by_group(values: Tensor) -> Tensor:
            return values.to(scales.dtype).repeat_interleave(stored_group // group, -2).contiguous()

        return cls(words, by_group(scales), None if zeros is None else by_group(zeros), order, bits)

    def __getitem__(self, expert: int) -> "QuantWeight":
        zeros, order = (None if t is None else t[expert] for t in (self.zeros, self.order))
        return QuantWeight(self.codes[expert], self.scales[expert], zeros, order, self.bits)

    def rows(self, span: slice) -> "QuantWeight":
        """A copy of some outputs of one matrix."""
        codes, scales = (t[:, span].contiguous() for t in (self.codes, self.scales))
        zeros = None if self.zeros is None else self.zeros[:, span].contiguous()
        return QuantWeight(codes, scales, zeros, self.order, self.bits)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The plain weight [..., out, in], with its columns in input order."""
        words = self.codes.transpose(-2, -3).contiguous()  # now, while they are small
        planes = torch.cat([words >> shift for shift in range(0, 16, self.bits)], -1)
        weight = planes.bitwise_and_(2**self.bits - 1).float()
        weight -= 2 ** (self.bits - 1) if self.zeros is None else self.zeros.mT[..., None]
        weight *= self.scales.mT[..., None]
        weight = weight.to(dtype).flatten(-2)
        if self.order is None:
            return weight
        return weight.gather(-1, self.order.argsort(-1).unsqueeze(-2).expand_as(weight))


Matrix = Tensor | QuantWeight
