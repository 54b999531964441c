"""The oracle: transformers' own model for a folder, filled without any of qwlab's loader."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

_READ_WITH_A_WEIGHT = ("qzeros", "scales", "g_idx", "inv_freq", "weight_scale_inv", "weight_scale", "weight_scale_2")
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def reference_model(folder: Path | str, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu") -> Any:
    """The text model, in evaluation mode. GPTQ, FP8 and NVFP4 weights are expanded in fp32, then rounded to `dtype`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = json.loads((Path(folder) / "config.json").read_bytes())
    quant = settings.pop("quantization_config", {})
    text = settings.get("text_config", settings)
    config = AutoConfig.for_model(**text | {"tie_word_embeddings": settings.get("tie_word_embeddings", False)})
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    model.to_empty(device=device).requires_grad_(False).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight

    parameters = dict(model.named_parameters())
    missing = {name: parameter.numel() for name, parameter in parameters.items()}
    for name, tensor in plain_tensors(Path(folder), quant, device):
        name = name.replace("model.language_model.", "model.")
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            name = f"{match[1]}.{'down_proj' if match[3] == 'down' else 'gate_up_proj'}"
            start = len(tensor) if match[3] == "up" else 0
            parameters[name][int(match[2]), start : start + len(tensor)] = tensor
        elif name in parameters:
            parameters[name].copy_(tensor)
        elif name == "lm_head.weight" or (name.endswith(".bias") and not tensor.any()):
            continue
        else:
            raise ValueError(f"transformers' model has no place for {name}")
        missing[name] -= tensor.numel()
    if unfilled := [name for name, count in missing.items() if count]:
        raise ValueError(f"{folder} does not fill {unfilled}")
    return model


def plain_tensors(folder: Path, quant: dict[str, Any], device: torch.device | str) -> Iterator[tuple[str, Tensor]]:
    """The text model's tensors, with each quantised module's turned into its `.weight`."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("*.safetensors"))]
        homes = {name: file for file in files for name in file.offset_keys()}
        for name, file in homes.items():
            module, _, suffix = name.rpartition(".")
            if re.search(r"(^|\.)(mtp|visual)\.", name) or suffix in _READ_WITH_A_WEIGHT:
                continue
            if suffix == "qweight":
                names = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]
                qweight, qzeros, scales, g_idx = (homes[part].get_tensor(part).to(device) for part in names)
                yield f"{module}.weight", _dequantize(qweight, qzeros, scales, g_idx.long(), quant)
            elif f"{name}_scale_inv" in homes:
                codes, scales = (
                    homes[part].get_tensor(part).to(device).float() for part in (name, f"{name}_scale_inv")
                )
                for axis, block in zip((-2, -1), quant["weight_block_size"], strict=True):
                    scales = scales.repeat_interleave(block, axis).narrow(axis, 0, codes.shape[axis])
                yield name, codes * scales
            elif f"{name}_scale_2" in homes:
                names = [name, f"{name}_scale", f"{name}_scale_2"]
                pairs, scales, factor = (homes[part].get_tensor(part).to(device) for part in names)
                values = factor.new_tensor(_E2M1)[torch.stack((pairs & 15, pairs >> 4), -1).flatten(1).long()]
                yield name, values * (scales.float() * factor).repeat_interleave(16, 1)
            else:
                yield name, file.get_tensor(name).to(device)


def _dequantize(qweight: Tensor, qzeros: Tensor, scales: Tensor, g_idx: Tensor, quant: dict[str, Any]) -> Tensor:
    """W[n, k] = scales[g, n] * (code[k, n] - zero[g, n]), with g = g_idx[k]."""
    bits = 32 * len(qweight) // len(g_idx)
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=qweight.device)
    codes = ((qweight[:, None, :] >> shifts[:, None]) & (2**bits - 1)).flatten(0, 1)
    if quant.get("sym", True):
        return (scales.float()[g_idx] * (codes - 2 ** (bits - 1))).T
    zeros = ((qzeros[:, :, None] >> shifts) & (2**bits - 1)).flatten(1)
    if quant.get("checkpoint_format", quant.get("format")) != "gptq_v2":
        zeros = zeros + 1
    return (scales.float()[g_idx] * (codes - zeros[g_idx])).T
