"""Small random checkpoints of every family, built and saved by transformers, for tests and CPU notebooks.

Default initialisation hides mistakes: norms of one, biases of zero, uniform attention and a state that is forgotten
at once. Here every weight shows in the logits.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from qwlab.errors import ConfigError
from qwlab.lab.tiny.gptq_writer import Gptq, quantize_checkpoint
from qwlab.lab.tiny.reference import reference_model

__all__ = ["FAMILIES", "Gptq", "make_tiny", "read_tensors", "reference_model", "write_tensors", "write_tokenizer"]

TURN_END = 258  # the id that `write_tokenizer` gives to <|im_end|>
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IMAGE_MARKERS = {"vision_start": 261, "vision_end": 262, "image_pad": 263}  # their ids there, if it has them
_PARTS = (
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
_TOWER = {"depth": 2, "hidden_size": 48, "num_heads": 2, "intermediate_size": 80, "num_position_embeddings": 36}
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"shortest_edge": 4096, "longest_edge": 2**24},
    "patch_size": 16,
    "image_mean": [0.5, 0.4, 0.6],
    "image_std": [0.5, 0.3, 0.4],
}

_COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": TURN_END,
}
_DENSE = {"intermediate_size": 256}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_HYBRID = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3_5": _HYBRID | _DENSE,
    "qwen3_next": _HYBRID | _DENSE | _EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen3": _DENSE | {"head_dim": 64},
    "qwen3_moe": _DENSE | _EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen2": _DENSE,
    "glm4": _DENSE | {"head_dim": 32},
    "llama": _DENSE,
}


def make_tiny(
    folder: Path | str,
    family: str = "qwen3_5_moe",
    *,
    seed: int = 0,
    gptq: Gptq | None = None,
    shards: int = 1,
    tokenizer: bool = True,
    images: bool = False,
    **config_overrides: Any,
) -> Path:
    """Write an fp32 checkpoint into `folder`. The overrides are fields of config.json. `images` adds a tower."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    if family not in FAMILIES:
        raise ConfigError(f"Unknown family {family!r}: choose from {', '.join(FAMILIES)}.")
    folder, hybrid = Path(folder).expanduser(), family.startswith("qwen3_5")
    settings = copy.deepcopy(_COMMON | FAMILIES[family] | config_overrides)
    config = AutoConfig.for_model(f"{family}_text" if hybrid else family, **settings)
    if images:
        if not hybrid:
            raise ConfigError(f"The family {family} has no vision tower.")
        config.rope_parameters["mrope_section"] = [3, 3, 2]
        ids = {f"{name.removesuffix('_pad')}_token_id": token for name, token in IMAGE_MARKERS.items()}
        parts = {"text_config": config.to_dict(), "vision_config": _TOWER | {"out_hidden_size": config.hidden_size}}
        config = AutoConfig.for_model(family, tie_word_embeddings=config.tie_word_embeddings, **parts, **ids)
    with torch.random.fork_rng(devices=[]):
        kind = AutoModelForImageTextToText if images else AutoModelForCausalLM
        model: Any = kind.from_config(config, dtype=torch.float32)
    generator, centred = torch.Generator().manual_seed(seed), hybrid or family == "qwen3_next"
    for name, parameter in sorted(model.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(_scaled(name, noise, centred_norms=centred, tied=config.tie_word_embeddings))
    model.save_pretrained(folder)

    if gptq or shards > 1:
        tensors = load_file(folder / "model.safetensors")
        write_tensors(folder, quantize_checkpoint(tensors, gptq, seed) if gptq else tensors, shards)
    if gptq:
        saved = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(saved | {"quantization_config": gptq.config()}, indent=2))
    if tokenizer:
        write_tokenizer(folder, images=images)
    if images:
        (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    return folder


def _scaled(name: str, noise: Tensor, *, centred_norms: bool, tied: bool) -> Tensor:
    if name.endswith("A_log"):
        return 0.7 * noise - 4  # the state loses a few percent a token
    if name.endswith("dt_bias"):
        return 0.5 * noise
    if "visual." in name and name.endswith(".weight"):
        return 0.2 * noise + 1 if noise.ndim == 1 else noise / (1 if "pos_embed" in name else noise[0].numel() ** 0.5)
    if name.endswith("norm.weight"):
        return 0.2 * noise + (0 if centred_norms and "linear_attn" not in name else 1)
    if name.endswith(".bias"):
        return 0.3 * noise
    if "embed_tokens" in name and not tied:
        return noise
    # Branches add less than they read, which keeps fp32 rounding from growing through the layers.
    gain = 0.5 if any(kind in name for kind in ("o_proj", "out_proj", "down_proj")) else 1.0
    return noise * (1.5 if "lm_head" in name or "embed_tokens" in name else gain) / noise.shape[-1] ** 0.5


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Copies of all the tensors in a folder."""
    paths = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for path in paths for name, tensor in load_file(path).items()}


def write_tensors(folder: Path, tensors: dict[str, Tensor], shards: int = 1) -> None:
    """Replace a folder's weights. Tensors are dealt to the shards in turn, so that a module's lie apart."""
    for path in [*folder.glob("model*.safetensors"), *folder.glob("model.safetensors.index.json")]:
        path.unlink()
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    homes = {name: files[index % shards] for index, name in enumerate(sorted(tensors))}
    for file in files:
        held = {name: tensors[name].contiguous() for name in homes if homes[name] == file}
        save_file(held, folder / (file if shards > 1 else "model.safetensors"), {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def write_tokenizer(folder: Path, *, images: bool = False) -> None:
    """A tokenizer whose first 256 ids are the bytes, with ChatML's marks and the thinking tags after them."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    # Byte-level vocabularies spell a printable byte as itself, and the others as characters from 256 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(character for character in alphabet if ord(character) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens([f"<|{name}|>" for name in IMAGE_MARKERS if images])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    template = CHAT_TEMPLATE.replace("{{ message.content }}", _PARTS) if images else CHAT_TEMPLATE
    (folder / "chat_template.jinja").write_text(template)
