"""The trained network to and from the file layout of Qwen3.5-35B-A3B-GPTQ-Int4, less the vision tower."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from qwlab.lab.synthetic.manifest import plan_tensors
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.lab.tiny.gptq_writer import Gptq, quantize
from qwlab.lab.tiny.reference import plain_tensors
from qwlab.loader.checkpoint import DTYPES

from . import network as net
from .corpus import write_tokenizer

ORIGINAL = "Qwen3.5-35B-A3B-GPTQ-Int4"
GPTQ = Gptq(group_size=128, v2=True)  # The original stores its zeros as 8, and its config names no format.


def make_config(end_of_text: int) -> dict[str, Any]:
    original = {key: value for key, value in PRESETS[ORIGINAL].items() if key != "vision_config"}
    rope = {"rope_type": "default", "rope_theta": net.THETA, "partial_rotary_factor": net.ROTARY_DIM / net.HEAD_DIM}
    sizes = {
        "vocab_size": net.VOCAB,
        "eos_token_id": end_of_text,
        "max_position_embeddings": 4096,
        "hidden_size": net.HIDDEN,
        "rms_norm_eps": net.EPS,
        "num_hidden_layers": len(net.LAYER_TYPES),
        "layer_types": net.LAYER_TYPES,
        "num_attention_heads": net.HEADS,
        "num_key_value_heads": net.KV_HEADS,
        "head_dim": net.HEAD_DIM,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
        "linear_num_key_heads": net.KEY_HEADS,
        "linear_num_value_heads": net.VALUE_HEADS,
        "linear_key_head_dim": net.DELTA_DIM,
        "linear_value_head_dim": net.DELTA_DIM,
        "linear_conv_kernel_dim": net.TAPS,
        "num_experts": net.EXPERTS,
        "num_experts_per_tok": net.CHOSEN,
        "moe_intermediate_size": net.WIDTH,
        "shared_expert_intermediate_size": net.WIDTH,
    }
    return original | {"text_config": original["text_config"] | sizes}


def _stored_names(name: str) -> list[str]:
    """What a parameter is called in the file. A stack of experts has a name for each."""
    name = name if name.startswith(("mtp.", "lm_head.")) else f"model.language_model.{name}"
    owner, _, matrix = name.rpartition(".")
    if owner.endswith(".experts"):
        return [f"{owner}.{expert}.{matrix}.weight" for expert in range(net.EXPERTS)]
    return [name]


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def save(model: net.Miniature, tokenizer: Tokenizer, folder: Path) -> None:
    ends = [tokenizer.get_vocab()[mark] for mark in ("<|im_end|>", "<|endoftext|>")]
    config = make_config(ends[1])
    planned, tensors = plan_tensors(config), {}
    for parameter, value in model.state_dict().items():
        names = _stored_names(parameter)
        for name, weight in zip(names, value.cpu() if len(names) > 1 else [value.cpu()], strict=True):
            if name in planned:
                tensors[name] = weight.to(DTYPES[planned[name].dtype], copy=True)
            else:
                parts = quantize(weight, GPTQ, torch.Generator())
                tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
    assert {name: t.shape for name, t in tensors.items()} == {name: p.shape for name, p in planned.items()}

    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.partial", {"format": "pt"})
    (folder / "model.partial").replace(folder / "model.safetensors")
    write_json(folder / "config.json", config)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.95}
    write_json(folder / "generation_config.json", {"eos_token_id": ends} | sampling)
    write_tokenizer(tokenizer, folder)


def load(folder: Path) -> net.Miniature:
    """The network with a checkpoint's weights, dequantised to fp32."""
    tensors = load_file(folder / "model.safetensors") | dict(plain_tensors(folder, {"sym": True}, "cpu"))
    model = net.Miniature()
    for name, value in model.state_dict().items():
        value.copy_(torch.stack([tensors[stored] for stored in _stored_names(name)]).view_as(value))
    return model
