"""The one interface to stored formats: a Source is a matrix in the files, and a Scheme finds a format's Sources."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.ops.quant import Matrix, QuantWeight


class Form(NamedTuple):
    """How a QuantWeight is laid out."""

    bits: int
    group: int
    zeros: bool = False
    scale_dtype: torch.dtype = torch.float16

    def within(self, columns: range) -> "Form":
        """With groups small enough that these columns are whole ones."""
        return self._replace(group=math.gcd(self.group, columns.start, columns.stop))

    def nbytes(self, weights: int) -> int:
        return weights * self.bits // 8 + weights // self.group * self.scale_dtype.itemsize * (1 + self.zeros)

    def allocate(self, shape: Shape, device: torch.device) -> QuantWeight:
        *stack, outputs, inputs = shape
        by_group = (*stack, inputs // self.group, outputs)
        codes = torch.empty((*by_group, self.group * self.bits // 16), dtype=torch.int16, device=device)
        scales = torch.empty(by_group, dtype=self.scale_dtype, device=device)
        return QuantWeight(codes, scales, torch.empty_like(scales) if self.zeros else None, None, self.bits)


class Source(ABC):
    """One matrix [out, in]. A layer's experts are read as a stack and decoded by the first, so their `str` is equal."""

    form: Form | None = None  # None if it is held plain
    expanded: TensorInfo | None = None  # its tensor, if that is compact and has to be expanded to plain weights
    g_idx: TensorInfo | None = None  # each input's group, if the file gives it; it is read to the host

    @abstractmethod
    def needed(self, rows: range) -> dict[str, TensorInfo]:
        """What to read to the device for these rows."""

    @abstractmethod
    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        """[stack, rows, columns], from stacks of what `needed(rows)` named and of `g_idx`."""

    def order(self, g_idx: Tensor, columns: range) -> Tensor | None:
        """The `order` of what `decode` gives."""
        return None

    def expert(self, index: int, rows: range) -> "Source":
        """Some rows of one matrix, for the formats that may store a layer's experts as one tensor."""
        raise NotImplementedError


@dataclass(frozen=True)
class Scheme:
    """A checkpoint's `quantization_config`. This one stands for none."""

    desc_act: bool = field(default=False, kw_only=True)  # inputs are reordered, so they cannot be split over ranks

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        """The module's weight, if it is stored in this format."""
        return None

    def expected_bytes(self, module: str, shape: Shape) -> int | None:
        """In memory, as far as the config can tell; None if it is held plain."""
        return None


@dataclass
class Plain(Source):
    tensor: TensorInfo

    def __str__(self) -> str:
        return self.tensor.dtype

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        return {"weight": self.tensor.rows(rows.start, rows.stop)}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        return stored["weight"][..., columns.start : columns.stop]

    def expert(self, index: int, rows: range) -> Source:
        return Plain(self.tensor.item(index).rows(rows.start, rows.stop))
