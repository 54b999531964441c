"""The one interface to stored formats: a Source is a matrix in the files, and a Scheme finds a format's Sources."""

import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.ops.quant import MAX_GROUP, MIN_GROUP, RUN_BITS, Coding, Matrix, QuantWeight


class Form(NamedTuple):
    """How a QuantWeight is laid out."""

    bits: int
    group: int
    zeros: bool = False
    scale_dtype: torch.dtype = torch.float16  # uint8 means e4m3 scales, with a factor for each output
    coding: Coding = "int"

    @property
    def span(self) -> int:
        return max(self.group, RUN_BITS // self.bits)

    @property
    def finest_cut(self) -> int:
        """A rank's inputs start and end at multiples of this."""
        return max(min(self.group, MIN_GROUP), RUN_BITS // self.bits)

    def within(self, columns: range) -> "Form":
        """With groups small enough that these columns are whole ones."""
        return self._replace(group=math.gcd(self.group, MAX_GROUP, columns.start, columns.stop))

    def nbytes(self, shape: Shape) -> int:
        weights, factors = math.prod(shape), 4 * math.prod(shape[:-1]) if self.scale_dtype == torch.uint8 else 0
        return weights * self.bits // 8 + weights // self.group * self.scale_dtype.itemsize * (1 + self.zeros) + factors

    def allocate(self, shape: Shape, device: torch.device) -> QuantWeight:
        *stack, outputs, inputs = shape
        words = (*stack, inputs // self.span, outputs, self.span * self.bits // 16)
        codes = torch.empty(words, dtype=torch.int16, device=device)
        scales = codes.new_empty((*stack, inputs // self.group, outputs), dtype=self.scale_dtype)
        zeros = torch.empty_like(scales) if self.zeros else None
        factors = codes.new_empty((*stack, 1, outputs), dtype=torch.float32) if scales.dtype == torch.uint8 else None
        return QuantWeight(codes, scales, zeros, None, self.bits, self.coding, factors)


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


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A checkpoint's `quantization_config`. This one stands for none."""

    desc_act: bool = False  # inputs are reordered, so they cannot be split over ranks
    forms: tuple[tuple[re.Pattern[str], Form | None], ...] = ()  # the first that matches the start of a name counts

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        """The module's weight, if it is stored in this format."""
        return None

    def expected(self, module: str) -> Form | None:
        """How the config suggests that a module is held; None for plain. Only the files can say for certain."""
        router = module.endswith(".mlp.gate")  # no Linear in transformers, so quantisers pass over it
        return None if router else next((form for pattern, form in self.forms if pattern.match(module)), None)


def name_pattern(name: object) -> re.Pattern[str]:
    """For a module and all inside it, as quantisers list them: by the end of the name, perhaps with a * in it."""
    name = re.sub(r"^(model\.|language_model\.)+", "", str(name))
    return re.compile(r"(.*\.)?" + re.escape(name).replace(r"\*", ".*") + r"(\.|$)")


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
