"""Matrices that a file stores row by row, and the form that each takes in memory."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Entry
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

    def allocate(self, shape: tuple[int, ...], device: torch.device) -> QuantWeight:
        *stack, outputs, inputs = shape
        by_group = (*stack, inputs // self.group, outputs)
        codes = torch.empty((*by_group, self.group * self.bits // 16), dtype=torch.int16, device=device)
        scales = torch.empty(by_group, dtype=self.scale_dtype, device=device)
        return QuantWeight(codes, scales, torch.empty_like(scales) if self.zeros else None, None, self.bits)


class Source(ABC):
    """One matrix [out, in]. Like matrices, such as a layer's experts, are read as a stack and decoded by the first."""

    @property
    def form(self) -> Form | None:
        """None if it is held plain."""
        return None

    @property
    def expanded(self) -> Entry | None:
        """Its entry, if that is of a compact type which has to be expanded to plain weights."""
        return None

    @abstractmethod
    def needed(self, rows: range) -> dict[str, Entry]:
        """What to read for these rows."""

    @abstractmethod
    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        """[stack, rows, columns], from stacks of what `needed(rows)` named."""


@dataclass(frozen=True)
class Plain(Source):
    entry: Entry

    def __str__(self) -> str:
        return self.entry.dtype

    def needed(self, rows: range) -> dict[str, Entry]:
        return {"weight": self.entry.rows(rows.start, rows.stop)}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        return stored["weight"][..., columns.start : columns.stop]
