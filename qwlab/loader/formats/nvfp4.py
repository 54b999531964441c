"""NVFP4: e2m1 codes, an e4m3 scale for every 16 of them, and one fp32 factor for the matrix. All stay as they are."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.loader.formats.gptq import unpack
from qwlab.loader.sources import Form, Source
from qwlab.ops.quant import QuantWeight

NVFP4 = Form(4, 16, scale_dtype=torch.uint8, coding="float")


def claim_nvfp4(tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
    """Under Model Optimizer's names or those of compressed-tensors, which stores the factor's inverse."""
    inverse = f"{module}.weight_global_scale" in tensors
    codes, factor = ("weight_packed", "weight_global_scale") if inverse else ("weight", "weight_scale_2")
    if f"{module}.{factor}" not in tensors:
        return None
    outputs, inputs = shape
    if inputs % NVFP4.span:
        raise CheckpointError(f"{module} has {inputs} inputs, but for NVFP4 qwlab needs a multiple of {NVFP4.span}.")
    return Nvfp4Matrix(
        tensors.take(f"{module}.{codes}", (outputs, inputs // 2), ("U8",)),
        tensors.take(f"{module}.weight_scale", (outputs, inputs // 16), ("F8_E4M3",))._replace(dtype="U8"),
        tensors.take(f"{module}.{factor}", (1, 1), ("F32",)),
        inverse,
    )


@dataclass
class Nvfp4Matrix(Source):
    codes: TensorInfo
    scales: TensorInfo
    factor: TensorInfo
    inverse: bool
    form: Form = NVFP4

    def __str__(self) -> str:
        return "NVFP4 with a global scale" if self.inverse else "NVFP4"

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        codes, scales = (tensor.rows(rows.start, rows.stop) for tensor in (self.codes, self.scales))
        return {"codes": codes, "scales": scales, "factor": self.factor}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> QuantWeight:
        codes = unpack(stored["codes"][..., columns.start // 2 : columns.stop // 2], 4)
        scales = stored["scales"][..., columns.start // 16 : columns.stop // 16].mT
        factors = (1 / stored["factor"] if self.inverse else stored["factor"]).expand(-1, 1, len(rows))
        return QuantWeight.pack(codes, scales, bits=4, coding="float", factors=factors)
