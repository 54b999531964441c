"""The one quantised format that every loader produces and every kernel reads."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
from torch import Tensor

MIN_GROUP, MAX_GROUP = 32, 128
RUN_BITS = 128  # a kernel's thread loads this much of a row at once

# What a code stands for: itself less a zero point, an e4m3 or e2m1 float, or one of ggml's 16 uneven levels.
Coding = Literal["int", "float", "iq4"]
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class QuantWeight:
    """A matrix [out, in], or a stack [experts, out, in], with `weight = scale * value of the code`.

    A *group* of inputs shares a scale. A *span* is one group, or as many as fill 16 bytes with codes. Spans come
    first, so a kernel's tile is one contiguous read. A 16-bit word holds 16 / bits codes, its *planes*: the low plane
    of a span's words has its first inputs, and so on. Masking a tile of words then gives a tile of weights with nothing
    to rearrange.
    """

    codes: Tensor  # int16 [..., spans, out, span * bits / 16]
    scales: Tensor  # [..., groups, out], in the checkpoint's float type; with `factors`, e4m3 floats as uint8
    zeros: Tensor | None  # like scales; None means 2 ** (bits - 1). Only "int" codes have a zero point
    order: Tensor | None  # int32 [..., in]: column c multiplies input order[c]; None means input c
    bits: int
    coding: Coding = "int"
    factors: Tensor | None = None  # fp32 [..., 1, out]: what NVFP4 multiplies its scales by

    @property
    def span(self) -> int:
        return self.codes.shape[-1] * 16 // self.bits

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, spans, out, _ = self.codes.shape
        return (*stack, out, spans * self.span)

    @classmethod
    def pack(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        order: Tensor | None = None,
        *,
        bits: int,
        coding: Coding = "int",
        factors: Tensor | None = None,
    ) -> "QuantWeight":
        """From uint8 codes [..., out, in], and scales and zeros [..., groups, out]."""
        stored_group = codes.shape[-1] // scales.shape[-2]
        group = math.gcd(stored_group, MAX_GROUP)
        assert group >= 16 and bits in (2, 4, 8)
        span = max(group, RUN_BITS // bits)
        planes = list(codes.unflatten(-1, (-1, 16 // bits, span * bits // 16)).unbind(-2))
        while len(planes) > 2:
            planes = [low | high << 16 // len(planes) for low, high in zip(planes[::2], planes[1::2], strict=True)]
        words = torch.stack(planes, -1).flatten(-2).view(torch.int16).transpose(-2, -3).contiguous()

        def by_group(values: Tensor) -> Tensor:
            return values.to(scales.dtype).repeat_interleave(stored_group // group, -2).contiguous()

        return cls(words, by_group(scales), None if zeros is None else by_group(zeros), order, bits, coding, factors)

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantWeight":
        """With this done to each tensor that has an axis of outputs."""
        tensors = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros, "factors": self.factors}
        return replace(self, **{name: change(t) for name, t in tensors.items() if t is not None})  # type: ignore[arg-type]

    def __getitem__(self, expert: int) -> "QuantWeight":
        return replace(self.map(lambda t: t[expert]), order=None if self.order is None else self.order[expert])

    def rows(self, span: slice) -> "QuantWeight":
        """A copy of some outputs of one matrix."""
        return self.map(lambda tensor: tensor[:, span].contiguous())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The plain weight [..., out, in], with its columns in input order."""
        words = self.codes.transpose(-2, -3).contiguous()  # now, while they are small
        planes = torch.cat([words >> shift for shift in range(0, 16, self.bits)], -1).bitwise_and_(2**self.bits - 1)
        codes, scales = planes.flatten(-2).unflatten(-1, (-1, self.group)), self.scales
        if self.coding == "int":
            weight = codes.float()
            weight -= 2 ** (self.bits - 1) if self.zeros is None else self.zeros.mT[..., None]
        else:
            weight = levels(self.coding, self.bits, codes.device)[codes.int()]
        if self.factors is not None:
            scales = levels("float", 8, codes.device)[scales.int()] * self.factors
        weight *= scales.mT[..., None]
        weight = weight.to(dtype).flatten(-2)
        if self.order is None:
            return weight
        return weight.gather(-1, self.order.argsort(-1).unsqueeze(-2).expand_as(weight))


@cache
def levels(coding: Coding, bits: int, device: torch.device) -> Tensor:
    """The value of each code, in fp32."""
    if bits == 8:
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(torch.float8_e4m3fn).float().to(device)
    values = IQ4_LEVELS if coding == "iq4" else (*E2M1_SIZES, *(-size for size in E2M1_SIZES))
    return torch.tensor(values, dtype=torch.float32, device=device)


Matrix = Tensor | QuantWeight
