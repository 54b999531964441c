"""FP8 (e4m3) weights with a scale for each block, each output or the whole matrix. They stay at one byte a weight."""

import math
import re
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwlab.loader.checkpoint import DTYPES, FLOATS, Shape, TensorInfo, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.sources import Form, Scheme, Source, name_pattern
from qwlab.ops.quant import MAX_GROUP, Matrix, QuantWeight

Block = tuple[int, int]  # the outputs and inputs that share a scale
FP8 = Form(8, MAX_GROUP, scale_dtype=torch.float32, coding="float")


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    blocks: tuple[Block, ...] = ()  # those that the config names

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        """`shape` may be that of stacked experts, whose tensor has the module's own name."""
        name, (*stack, outputs, inputs) = module if len(shape) == 3 else f"{module}.weight", shape
        if name not in tensors or tensors[name].dtype != "F8_E4M3":
            return None
        scale_name = f"{name}_scale" if f"{name}_scale" in tensors else f"{name}_scale_inv"  # both multiply
        count = math.prod(tensors[scale_name].shape) // math.prod(stack) if scale_name in tensors else 0
        blocks = (*self.blocks, (outputs, inputs), (1, inputs))
        grids = {block: (-(-outputs // block[0]), -(-inputs // block[1])) for block in blocks}
        block = next((block for block in blocks if math.prod(grids[block]) == count), blocks[0])
        weight = tensors.take(name, shape, ("F8_E4M3",))
        scales = tensors.take(scale_name, (*stack, *grids[block]), FLOATS[:3])
        form = FP8._replace(group=math.gcd(block[1], inputs, MAX_GROUP), scale_dtype=DTYPES[scales.dtype])
        # A kernel's thread takes 16 weights under one scale.
        return Fp8Matrix(weight, scales, block, *((form, None) if form.group >= 16 else (None, weight)))


@dataclass
class Fp8Matrix(Source):
    tensor: TensorInfo
    scales: TensorInfo  # [blocks of outputs, blocks of inputs]; the last ones may be short
    block: Block
    form: Form | None = None
    expanded: TensorInfo | None = None
    first_row: int = 0  # of `tensor` in the matrix that the scales cover

    def __str__(self) -> str:
        return f"FP8 with {list(self.scales.shape)} scales of type {self.scales.dtype}"

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        return {"weight": self.tensor.rows(rows.start, rows.stop)._replace(dtype="U8"), "scales": self.scales}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        codes, step = (
            stored["weight"][..., columns.start : columns.stop],
            self.form.within(columns).group if self.form else 1,
        )
        outputs = torch.arange(rows.start, rows.stop, device=codes.device) + self.first_row
        inputs = torch.arange(columns.start, columns.stop, step, device=codes.device)
        scales = stored["scales"].index_select(-1, inputs // self.block[1]).index_select(-2, outputs // self.block[0])
        if self.form is None:
            return codes.view(torch.float8_e4m3fn).float() * scales
        return QuantWeight.pack(codes, scales.mT, bits=8, coding="float")

    def expert(self, index: int, rows: range) -> Source:
        tensor = self.tensor.item(index).rows(rows.start, rows.stop)
        scales = self.scales.item(index)
        return replace(self, tensor=tensor, scales=scales, first_row=rows.start, expanded=self.expanded and tensor)


def read_block(fields: Fields, key: str) -> tuple[Block, ...]:
    """One block, or none."""
    block = fields.get(key, list, [])
    sound = len(block) in (0, 2) and all(type(size) is int and size > 0 for size in block)
    fields.require(sound, key, "it must be two sizes, such as [128, 128]")
    return ((block[0], block[1]),) if block else ()


def read_fp8(fields: Fields) -> Fp8Scheme:
    fields.choice("fmt", ("e4m3",))
    blocks = read_block(fields, "weight_block_size")
    plain = [*fields.get("modules_to_not_convert", list, []), *fields.get("ignored_layers", list, []), "lm_head"]
    form = FP8._replace(group=blocks[0][1]) if blocks else FP8
    return Fp8Scheme(blocks, forms=(*((name_pattern(name), None) for name in plain), (re.compile(""), form)))
