"""compressed-tensors, as llm-compressor writes it: integers, FP8 and NVFP4, which may be mixed."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from qwlab.loader.checkpoint import DTYPES, FLOATS, Shape, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.formats.fp8 import FP8, Block, Fp8Scheme, read_block
from qwlab.loader.formats.gptq import GptqMatrix, require_whole_groups, unpack
from qwlab.loader.formats.nvfp4 import NVFP4, claim_nvfp4
from qwlab.loader.sources import Form, Source, name_pattern
from qwlab.ops.quant import MAX_GROUP

FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision",
    "dense",
)  # fmt: skip


@dataclass(frozen=True)
class CompressedScheme(Fp8Scheme):
    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        floats = claim_nvfp4(tensors, module, shape) or super().claim(tensors, module, shape)
        return floats or _claim_integers(tensors, module, shape)


class CompressedMatrix(GptqMatrix):
    """GPTQ's tensors transposed. Codes and zeros are either packed and unsigned, or int8."""

    def codes(self, stored: dict[str, Tensor], rows: range, columns: range) -> Tensor:
        return self._unsigned(stored["codes"][..., rows.start : rows.stop, :])[..., columns.start : columns.stop]

    def scales(self, stored: dict[str, Tensor]) -> Tensor:
        return stored["scales"].mT

    def zeros(self, stored: dict[str, Tensor]) -> Tensor:
        return self._unsigned(stored["zeros"].mT)

    def _unsigned(self, stored: Tensor) -> Tensor:
        return unpack(stored, self.form.bits) if stored.dtype == torch.int32 else stored.view(torch.uint8) ^ 128


def _claim_integers(tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
    """The shapes tell the bits and the groups."""
    packed, plain, scales = (tensors.get(f"{module}.{part}") for part in ("weight_packed", "weight", "weight_scale"))
    if not (packed or (plain and plain.dtype == "I8")):
        return None
    outputs, inputs = shape
    bits = 4 if packed and packed.shape[-1:] != (inputs // 4,) else 8
    groups = max(math.prod(scales.shape) // outputs, 1) if scales else 1
    require_whole_groups(module, inputs, inputs // groups)
    name, dtype, each = ("weight_packed", "I32", 32 // bits) if packed else ("weight", "I8", 1)
    parts = {"codes": tensors.take(f"{module}.{name}", (outputs, inputs // each), (dtype,))}
    parts["scales"] = tensors.take(f"{module}.weight_scale", (outputs, groups), FLOATS[:3])
    if zeros := f"{module}.weight_zero_point" in tensors:
        parts["zeros"] = tensors.take(f"{module}.weight_zero_point", (-(-outputs // each), groups), (dtype,))
    tensors.pop(f"{module}.weight_shape", None)
    g_idx = tensors.take(f"{module}.weight_g_idx", (inputs,), ("I32",)) if f"{module}.weight_g_idx" in tensors else None
    form = Form(bits, math.gcd(inputs // groups, MAX_GROUP), zeros, DTYPES[parts["scales"].dtype])
    return CompressedMatrix(module, parts, inputs // groups, True, g_idx, form)


def read_compressed(fields: Fields) -> CompressedScheme:
    fields.choice("format", FORMATS)
    fields.section("sparsity_config").choice("format", ("dense",))
    rotated = fields.section("transform_config").values.get("config_groups")
    fields.require(not rotated, "transform_config", "qwlab does not run weights that were rotated")

    def pattern(target: object) -> re.Pattern[str]:
        return fields.pattern(str(target)[3:]) if str(target).startswith("re:") else name_pattern(target)

    forms: list[tuple[re.Pattern[str], Form | None]] = [
        (pattern(name), None) for name in fields.get("ignore", list, [])
    ]
    by_class, blocks, desc_act = [], tuple[Block, ...](), False
    groups = fields.section("config_groups")
    for group in map(groups.section, groups.values):
        group.choice("format", FORMATS)
        if (weights := group.section("weights")).values:
            blocks += read_block(weights, "block_structure")
            desc_act |= weights.values.get("actorder") in ("group", "dynamic", True)
            targets, form = group.get("targets", list), _form(weights)
            forms += [(pattern(target), form) for target in targets]
            if "Linear" in targets:
                by_class.append((re.compile("(?!mtp)"), form))  # transformers drops the MTP head
    return CompressedScheme(blocks, forms=(*forms, *by_class), desc_act=desc_act)


def _form(weights: Fields) -> Form:
    bits, group = weights.get("num_bits", int, 8), max(weights.get("group_size", int, 0), 0)
    weights.require(bits in (4, 8), "num_bits", "qwlab reads only 4 and 8 bits")
    if weights.choice("type", ("int", "float")) == "int":
        weights.choice("strategy", ("group", "channel"))
        weights.require(group % 32 == 0, "group_size", "it must be a multiple of 32")
        return Form(bits, group, not weights.get("symmetric", bool, True))
    if bits == 4:
        weights.require(group == 16, "group_size", "of 4-bit floats qwlab reads only NVFP4, which has 16")
        return NVFP4
    weights.choice("strategy", ("tensor", "channel", "block"))
    blocks = read_block(weights, "block_structure")
    return FP8._replace(group=blocks[0][1] if blocks else 0, scale_dtype=torch.bfloat16)
