"""Plain weights to GPTQ's file format by rounding to nearest. It shares no code with the loader, which it tests."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Gptq:
    bits: int = 4
    group_size: int = 32  # -1 means one group
    sym: bool = True
    desc_act: bool = False  # every module gets a random order of its own
    v2: bool = False
    targets: Literal["experts", "all"] = "experts"  # "all" leaves out what quantisers do: routers, gates and the head

    def covers(self, module: str) -> bool:
        if self.targets == "experts":
            return ".experts." in module
        return re.search(r"(_proj|in_proj_qkvz?|in_proj_z)$", module) is not None

    def config(self) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        settings = {key: getattr(self, key) for key in ("bits", "group_size", "sym", "desc_act")}
        settings |= {"quant_method": "gptq", "checkpoint_format": "gptq_v2" if self.v2 else "gptq"}
        return settings | ({"dynamic": {r"-:(?!.*\.experts\.)": {}}} if self.targets == "experts" else {})


def quantize(weight: Tensor, gptq: Gptq, generator: torch.Generator) -> dict[str, Tensor]:
    """The four tensors that stand for a weight [out, in], by suffix."""
    inputs, top = weight.shape[1], 2**gptq.bits - 1
    g_idx = torch.arange(inputs) // (gptq.group_size if gptq.group_size > 0 else inputs)
    if gptq.desc_act:
        g_idx = g_idx[torch.randperm(inputs, generator=generator)]
    groups = [weight.T[g_idx == group].float() for group in range(int(g_idx.max()) + 1)]
    low, high = torch.stack([g.amin(0) for g in groups]), torch.stack([g.amax(0) for g in groups])
    if gptq.sym:
        high = torch.maximum(high, -low)
        low = -high
    # The margin keeps the range covered when fp16 rounds a scale down.
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / top * 1.001).clamp(min=1e-6).half()
    # Version 1 stores a zero less one, so it has no sound way to say 0.
    zeros = torch.full_like(low, (top + 1) // 2) if gptq.sym else (-low / scales).round().clamp(1, top)
    codes = ((weight.T / scales[g_idx].float()).round() + zeros[g_idx]).clamp(0, top)
    return {
        "qweight": pack_words(codes.T, gptq.bits).T.contiguous(),
        "qzeros": pack_words(zeros - (0 if gptq.v2 else 1), gptq.bits),
        "scales": scales,
        "g_idx": g_idx.int(),
    }


def pack_words(values: Tensor, bits: int) -> Tensor:
    """Whole numbers [rows, n] to int32 [rows, n * bits / 32], the first of each word in its lowest bits."""
    fields = values.numpy().astype(np.uint32).reshape(len(values), -1, 32 // bits)
    words = (fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, dtype=np.uint32)
    return torch.from_numpy(np.ascontiguousarray(words).view(np.int32))


def quantize_checkpoint(tensors: dict[str, Tensor], gptq: Gptq, seed: int = 0) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)
    result: dict[str, Tensor] = {}
    for name, tensor in sorted(unstack_experts(tensors).items()):
        module = name.removesuffix(".weight")
        if tensor.ndim == 2 and gptq.covers(module):
            result |= {f"{module}.{suffix}": part for suffix, part in quantize(tensor, gptq, generator).items()}
        else:
            result[name] = tensor
    return result


def unstack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same checkpoint with one tensor for each matrix of each expert."""
    result = {}
    for name, tensor in tensors.items():
        experts, _, matrix = name.rpartition(".")
        if not experts.endswith(".experts"):
            result[name] = tensor
            continue
        kinds = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
        for expert, joined in enumerate(tensor):
            for kind, weight in zip(kinds, joined.chunk(len(kinds)), strict=True):
                result[f"{experts}.{expert}.{kind}.weight"] = weight.clone()
    return result
