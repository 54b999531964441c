"""A GGUF header to Metadata, by way of the config.json that the model would have had."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qwlab.errors import CheckpointError
from qwlab.loader.configs import Metadata
from qwlab.loader.families import read_spec
from qwlab.loader.fields import Fields
from qwlab.loader.formats.gguf.header import Header, read_header
from qwlab.loader.formats.gguf.inventory import GgufInventory
from qwlab.loader.formats.gguf.mmproj import tower_beside
from qwlab.loader.formats.gguf.tokenizer import GgufTokenizer, stop_ids
from qwlab.loader.sources import Form
from qwlab.loader.tower import find_tower
from qwlab.spec import ModelSpec
from qwlab.textfile import warn_once

FAMILIES = {
    "qwen35moe": "qwen3_5_moe",
    "qwen35": "qwen3_5",
    "qwen3next": "qwen3_5_moe",  # the converter has parted its joined projections
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen2": "qwen2",
    "glm4": "glm4",
    "llama": "llama",
}
# Fields of config.json, by the key that follows the architecture's name.
_SIZES = {"embedding_length": "hidden_size", "context_length": "max_position_embeddings"}
_DENSE = {"feed_forward_length": "intermediate_size"}
_EXPERTS = {
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_DELTA = {
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
}
_OWN_SIZES = {"qwen35moe": _DELTA | _EXPERTS | _SHARED, "qwen35": _DELTA | _DENSE, "qwen3moe": _EXPERTS}
_OWN_SIZES["qwen3next"] = _OWN_SIZES["qwen35moe"]
_SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
# What llama.cpp would apply and we do not, with the values that change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.scale": (0,),
    "expert_weights_scale": (0, 1),
    "rope.scale_linear": (0, 1),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repetition_penalty"}


@dataclass(frozen=True, kw_only=True)
class GgufMetadata(Metadata):
    header: Header

    def tokenizer(self, folder: Path) -> GgufTokenizer:
        return GgufTokenizer(self.header)

    def held_form(self, module: str, inputs: int, itemsize: int) -> Form | None:
        form = super().held_form(module, inputs, itemsize)
        return form._replace(scale_dtype=torch.float16) if form and itemsize < 4 else form


def read_gguf_metadata(path: Path) -> GgufMetadata:
    header = read_header(path)
    spec = _read_spec(header)
    inventory, drafts = GgufInventory(header, spec, exact=True), False
    if spec.delta and f"blk.{len(spec.blocks)}.nextn.eh_proj.weight" in header.entries:
        try:
            inventory, drafts = GgufInventory(header, replace(spec, draft_vocab_size=1), exact=True), True
        except CheckpointError as error:
            warn_once(f"The MTP head in {path} is not used: {error}")
    biased = frozenset(name.rpartition(".")[2] for name, module in inventory.linears.items() if module.bias)
    sampling = {name: header.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    generation = {name: round(value, 6) for name, value in sampling.items() if isinstance(value, int | float)}
    return GgufMetadata(
        spec, generation, stop_ids(header), biased, "", has_draft_head=drafts, forms=inventory.forms, header=header,
        tower=find_tower(tower_beside, header, spec), paths=header.paths,
    )  # fmt: skip


def _read_spec(header: Header) -> ModelSpec:
    path = header.paths[0]
    top = Fields(header.values, str(path))
    architecture = top.get("general.architecture", str)
    top.require(top.get("general.type", str, "model") == "model", "general.type", "qwlab needs a whole model")
    top.require(architecture in FAMILIES, "general.architecture", f"qwlab runs {', '.join(FAMILIES)}")
    for key in header.values:
        top.require(".hadamard." not in key, key, "qwlab does not run weights that were rotated before quantising")
    if "token_embd.weight" not in header.entries:
        raise CheckpointError(f"{path} lacks the tensor token_embd.weight.")
    prefix = f"{architecture}."
    own = {key.removeprefix(prefix): value for key, value in header.values.items() if key.startswith(prefix)}
    config = _config(Fields(own, f"{path} ({architecture})"), architecture, header)
    try:
        spec = read_spec(config)
    except CheckpointError as error:
        raise CheckpointError(str(error).replace("config.json", str(path))) from error
    return _with_rope_divisors(replace(spec, norm_offset=0.0), header)  # the converter has added the offset


def _config(keys: Fields, architecture: str, header: Header) -> dict[str, Any]:
    refused = _NEUTRAL | ({} if FAMILIES[architecture].endswith("moe") else {"expert_count": (0,)})
    refused |= {"rope.dimension_sections": ([0] * 4,)} if architecture == "glm4" else {}
    for key, neutral in refused.items():
        keys.require(keys.values.get(key) in (None, *neutral), key, "qwlab does not run that")

    if isinstance(by_block := keys.values.get("attention.head_count_kv"), list):  # Ollama's, with 0 for a delta net
        counts = set(by_block) - {0}
        keys.require(len(counts) == 1, "attention.head_count_kv", "qwlab needs one count for all attention blocks")
        own = {"attention.head_count_kv": counts.pop(), "attention.recurrent_layers": [not n for n in by_block]}
        keys = Fields(keys.values | own, keys.where)
    sizes = _SIZES | _OWN_SIZES.get(architecture, _DENSE)
    config: dict[str, Any] = {name: keys.size(key) for key, name in sizes.items()}
    heads = keys.size("attention.head_count")
    head_dim = keys.size("attention.key_length", config["hidden_size"] // heads)
    keys.require(head_dim % 2 == 0 and head_dim <= 4096, "attention.key_length", "no head has that size")
    tensors = len(header.entries)
    keys.require(keys.size("block_count") <= tensors, "block_count", f"the file has only {tensors} tensors")
    blocks = keys.size("block_count") - keys.get("nextn_predict_layers", int, 0)
    scaling = {name: keys.values.get(f"rope.scaling.{key}") for key, name in _SCALING.items()}
    if scaling["rope_type"] is None and scaling["factor"] not in (None, 0, 1):
        scaling["rope_type"] = "linear"
    if "ssm.group_count" in sizes:
        config["linear_value_head_dim"] = keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")
        config["full_attention_interval"] = keys.size("full_attention_interval", 4)
        if recurrent := keys.get("attention.recurrent_layers", list, []):
            config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in recurrent[:blocks]]
    return config | {
        "model_type": FAMILIES[architecture],
        "vocab_size": header.entries["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.entries,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "norm_topk_prob": True,
        "rope_theta": keys.number("rope.freq_base", 10_000.0),
        "partial_rotary_factor": (keys.size("rope.dimension_count", head_dim) + 0.5) / head_dim,  # it is rounded down
        "rope_scaling": None if scaling["rope_type"] in (None, "none") else scaling,
    }


def _with_rope_divisors(spec: ModelSpec, header: Header) -> ModelSpec:
    """Llama 3's scaling arrives as a tensor that divides the frequencies."""
    rope, entry = spec.attention.rope, header.entries.get("rope_freqs.weight")
    if entry is None:
        return spec
    if (entry.dtype, entry.shape) != ("F32", (rope.dims // 2,)):
        raise CheckpointError(f"{header.paths[0]}: rope_freqs.weight should be {rope.dims // 2} values of type F32.")
    divisors = np.fromfile(header.paths[entry.shard], np.float32, rope.dims // 2, offset=entry.offset)
    frequencies = tuple((np.array(rope.frequencies, np.float32) / divisors).tolist())
    rope = replace(rope, frequencies=frequencies, trained_positions=0)
    return replace(spec, attention=replace(spec.attention, rope=rope))
