"""ggml's block types as codes, scales and zeros, unpacked on the device without rounding a code.

Each function takes blocks as bytes [..., size], and gives `weight = scale * code - offset` with codes [..., weights]
and the others [..., groups]. A type without offsets has signed codes, except that IQ4's are indices of its levels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.loader.checkpoint import DTYPES, TensorInfo
from qwlab.loader.sources import Form, Source
from qwlab.ops.quant import Matrix, QuantWeight, levels

Unpacked = tuple[Tensor, Tensor, Tensor | None]
FARTHEST_ZERO = 60_000  # fits fp16


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Bit fields in ggml's order: each `run` of bytes gives all its lowest fields, then all its next ones."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts).bitwise_and_(2**bits - 1).flatten(-3)


def _signed(codes: Tensor, middle: int) -> Tensor:
    return codes.view(torch.int8) - middle


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[..., 4:], 4, 16) | _fields(data[..., :4], 1, 1) << 4


def _scales_and_offsets(data: Tensor) -> tuple[Tensor, Tensor]:
    """Two fp16 factors, then eight 6-bit multiples of each in 12 bytes."""
    scales, offsets, rest = data[..., 4:16].split(4, -1)
    scales = torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), -1)
    offsets = torch.cat((offsets & 63, rest >> 4 | offsets >> 6 << 4), -1)
    return _half(data[..., :2]) * scales, _half(data[..., 2:4]) * offsets


def _q4_0(data: Tensor) -> Unpacked:
    return _signed(_fields(data[..., 2:], 4, 16), 8), _half(data[..., :2]), None


def _q4_1(data: Tensor) -> Unpacked:
    return _fields(data[..., 4:], 4, 16), _half(data[..., :2]), -_half(data[..., 2:4])


def _q5_0(data: Tensor) -> Unpacked:
    return _signed(_five_bits(data[..., 2:]), 16), _half(data[..., :2]), None


def _q5_1(data: Tensor) -> Unpacked:
    return _five_bits(data[..., 4:]), _half(data[..., :2]), -_half(data[..., 2:4])


def _q8_0(data: Tensor) -> Unpacked:
    return data[..., 2:].view(torch.int8), _half(data[..., :2]), None


def _q2_k(data: Tensor) -> Unpacked:
    multiples, codes, scale, offset = data.split((16, 64, 2, 2), -1)
    return _fields(codes, 2, 32), _half(scale) * (multiples & 15), _half(offset) * (multiples >> 4)


def _q3_k(data: Tensor) -> Unpacked:
    high, low, multiples_low, multiples_high, scale = data.split((32, 64, 8, 4, 2), -1)
    codes = _signed(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 4)
    multiples = _signed(_fields(multiples_low, 4, 8) | _fields(multiples_high, 2, 4) << 4, 32)
    return codes, _half(scale) * multiples, None


def _q4_k(data: Tensor) -> Unpacked:
    return _fields(data[..., 16:], 4, 32), *_scales_and_offsets(data)


def _q5_k(data: Tensor) -> Unpacked:
    return _fields(data[..., 48:], 4, 32) | _fields(data[..., 16:48], 1, 32) << 4, *_scales_and_offsets(data)


def _q6_k(data: Tensor) -> Unpacked:
    low, high, multiples, scale = data.split((128, 64, 16, 2), -1)
    codes = _signed(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 32)
    return codes, _half(scale) * multiples.view(torch.int8), None


def _iq4_nl(data: Tensor) -> Unpacked:
    return _fields(data[..., 2:], 4, 16), _half(data[..., :2]), None


def _iq4_xs(data: Tensor) -> Unpacked:
    scale, high, low, codes = data.split((2, 2, 4, 128), -1)
    multiples = _signed(_fields(low, 4, 1) | _fields(high, 2, 1) << 4, 32)
    return _fields(codes, 4, 16), _half(scale) * multiples, None


class BlockType(NamedTuple):
    unpack: Callable[[Tensor], Unpacked]
    size: int  # in bytes
    form: Form  # fp32 where a scale is a product or a zero a quotient, which fp16 would round


BLOCK_TYPES = {
    "Q4_0": BlockType(_q4_0, 18, Form(4, 32)),
    "Q4_1": BlockType(_q4_1, 20, Form(4, 32, True, torch.float32)),
    "Q5_0": BlockType(_q5_0, 22, Form(8, 32)),
    "Q5_1": BlockType(_q5_1, 24, Form(8, 32, True, torch.float32)),
    "Q8_0": BlockType(_q8_0, 34, Form(8, 32)),
    "Q2_K": BlockType(_q2_k, 84, Form(2, 16, True, torch.float32)),
    "Q3_K": BlockType(_q3_k, 110, Form(4, 16, False, torch.float32)),
    "Q4_K": BlockType(_q4_k, 144, Form(4, 32, True, torch.float32)),
    "Q5_K": BlockType(_q5_k, 176, Form(8, 32, True, torch.float32)),
    "Q6_K": BlockType(_q6_k, 210, Form(8, 16, False, torch.float32)),
    "IQ4_NL": BlockType(_iq4_nl, 18, Form(4, 32, coding="iq4")),
    "IQ4_XS": BlockType(_iq4_xs, 136, Form(4, 32, False, torch.float32, "iq4")),
}


@dataclass
class Blocks(Source):
    """A matrix of any ggml type. Output i lies in the file's row `row_order[i]`, and likewise for inputs."""

    entry: TensorInfo
    form: Form | None = None  # at least as wide as the type's own; its groups move as wholes under `column_order`
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    def __post_init__(self) -> None:
        self.expanded = None if self.form or self.entry.dtype in DTYPES else self.entry

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        first, last = rows[0], rows[-1]
        if self.row_order is not None:
            first, last = map(int, self.row_order[rows.start : rows.stop].aminmax())
        entry = self.entry.rows(first, last + 1)
        if entry.dtype not in DTYPES:
            entry = entry._replace(dtype="U8", shape=(entry.shape[0], entry.size // entry.shape[0]))
        return {"weight": entry}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        data = stored["weight"]
        if self.row_order is not None:
            wanted = self.row_order[rows.start : rows.stop]
            data = data.index_select(-2, (wanted - wanted.min()).to(data.device))
        if self.form is None:
            return self._select(self._expand(data), columns, 1)

        form = self.form.within(columns)
        codes, scales, offsets = self._unpack(data)
        codes, scales = self._select(codes, columns, 1), self._select(scales, columns, form.group)
        if form.coding == "iq4":
            zeros = None
        elif offsets is None:
            codes, zeros = codes.view(torch.uint8) + 2 ** (form.bits - 1), None
        else:
            codes, scales, zeros = _with_zeros(codes, scales, self._select(offsets, columns, form.group))
        return QuantWeight.pack(codes, scales.mT.to(form.scale_dtype), zeros, bits=form.bits, coding=form.coding)

    def _unpack(self, data: Tensor) -> Unpacked:
        kind = BLOCK_TYPES[self.entry.dtype]
        codes, scales, offsets = kind.unpack(data.unflatten(-1, (-1, kind.size)))
        if kind.form.coding == "iq4" and not (self.form and self.form.coding == "iq4"):
            codes = levels("iq4", 4, codes.device).to(torch.int8)[codes.int()]
        return codes.flatten(-2), scales.flatten(-2), None if offsets is None else offsets.flatten(-2)

    def _expand(self, data: Tensor) -> Tensor:
        if self.entry.dtype in DTYPES:
            return data
        if self.entry.dtype not in BLOCK_TYPES:
            import gguf

            plain = gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[self.entry.dtype])
            return torch.from_numpy(plain).to(data.device)
        codes, scales, offsets = self._unpack(data)
        groups = codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
        return (groups if offsets is None else groups - offsets[..., None]).flatten(-2)

    def _select(self, values: Tensor, columns: range, step: int) -> Tensor:
        """From values that each cover some inputs of the file, the one for every `step`th of our columns."""
        covered = self.entry.shape[-1] // values.shape[-1]
        if self.column_order is None and covered == step:
            return values[..., columns.start // step : columns.stop // step]
        order = torch.arange(columns.stop, device=values.device) if self.column_order is None else self.column_order
        return values.index_select(-1, order[columns.start : columns.stop : step].to(values.device) // covered)


def _with_zeros(codes: Tensor, scales: Tensor, offsets: Tensor) -> Unpacked:
    """A group whose scale is nothing beside its offset has no zero. It is constant: one step of minus the offset."""
    flat = offsets.abs() >= scales.abs() * FARTHEST_ZERO
    codes = codes.unflatten(-1, (scales.shape[-1], -1)).masked_fill(flat[..., None], 1).flatten(-2)
    return codes, torch.where(flat, -offsets, scales), torch.where(flat, 0, offsets / scales).mT
