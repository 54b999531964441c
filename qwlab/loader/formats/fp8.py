"""FP8 weights with a scale for each block. Their steps are uneven, so codes cannot hold them and they are expanded."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.sources import Scheme, Source


@dataclass(frozen=True)
class Fp8Scheme(Scheme):
    block: tuple[int, int]  # the outputs and inputs that share a scale

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        name = module if len(shape) == 3 else f"{module}.weight"
        if name not in tensors or tensors[name].dtype != "F8_E4M3":
            return None
        blocks = (*shape[:-2], -(-shape[-2] // self.block[0]), -(-shape[-1] // self.block[1]))
        weight = tensors.take(name, shape, ("F8_E4M3",))
        return Fp8Matrix(weight, tensors.take(f"{name}_scale_inv", blocks), self.block, expanded=weight)


@dataclass
class Fp8Matrix(Source):
    tensor: TensorInfo
    scales: TensorInfo  # [blocks of outputs, blocks of inputs]; the last ones may be short
    block: tuple[int, int]
    first_row: int = 0  # of `tensor` in the matrix that the scales cover
    expanded: TensorInfo | None = None

    def __str__(self) -> str:
        return f"FP8 with {self.scales.dtype} scales"

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        return {"weight": self.tensor.rows(rows.start, rows.stop), "scales": self.scales}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Tensor:
        weight, scales = stored["weight"][..., columns.start : columns.stop], stored["scales"].float()
        outputs, inputs = (torch.arange(part.start, part.stop, device=weight.device) for part in (rows, columns))
        scales = scales.index_select(-1, inputs // self.block[1])
        return weight.float().mul_(scales.index_select(-2, (outputs + self.first_row) // self.block[0]))

    def expert(self, index: int, rows: range) -> Source:
        tensor = self.tensor.item(index).rows(rows.start, rows.stop)
        return replace(self, tensor=tensor, scales=self.scales.item(index), first_row=rows.start, expanded=tensor)


def read_fp8(fields: Fields) -> Fp8Scheme:
    block = fields.get("weight_block_size", list, [])
    sound = len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    fields.require(sound, "weight_block_size", "qwlab reads only FP8 with a scale for each block, such as [128, 128]")
    fields.choice("activation_scheme", ("dynamic",))
    return Fp8Scheme((block[0], block[1]))
