"""The sizes of some published models in config.json's terms, for random checkpoints and plans without a download."""

from dataclasses import replace
from typing import Any

from qwlab.errors import ConfigError
from qwlab.loader.metadata import Metadata, parse_metadata

_HYBRID = {
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "eos_token_id": 248_044,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-6,
    "full_attention_interval": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",  # qwlab's state is always fp32; vLLM's is only if this says so
    "mtp_num_hidden_layers": 1,
}
_VISION = {
    "in_channels": 3,
    "patch_size": 16,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
    "num_position_embeddings": 2304,
}
_LARGE_VISION = {**_VISION, "depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}

_SMALL = ["shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "mtp.fc"]
# A `quantization_config` for each format. All leave the head, the routers and the gates plain, as quantisers do.
FORMATS: dict[str, dict[str, Any]] = {
    "int4": {"quant_method": "gptq", "bits": 4, "group_size": 128, "modules_to_not_convert": ["mtp"]},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": _SMALL},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "mtp", *_SMALL]},
}

PRESETS: dict[str, dict[str, Any]] = {
    "Qwen3.5-35B-A3B-GPTQ-Int4": {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "tie_word_embeddings": False,
        "text_config": {
            **_HYBRID,
            "model_type": "qwen3_5_moe_text",
            "num_hidden_layers": 40,
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "linear_num_value_heads": 32,
            "num_experts": 256,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
        },
        "vision_config": {**_LARGE_VISION, "out_hidden_size": 2048},
        "quantization_config": {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 128,
            "sym": True,
            "desc_act": False,
            "dynamic": {f"-:.*{plain}.*": {} for plain in ("attn", "shared_expert", "mtp", "visual")},
        },
    },
    "Qwen3.5-27B": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": {
            **_HYBRID,
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 64,
            "hidden_size": 5120,
            "num_attention_heads": 24,
            "num_key_value_heads": 4,
            "linear_num_value_heads": 48,
            "intermediate_size": 17408,
        },
        "vision_config": {**_LARGE_VISION, "out_hidden_size": 5120},
    },
    "Qwen3.5-0.8B": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {
            **_HYBRID,
            "model_type": "qwen3_5_text",
            "num_hidden_layers": 24,
            "hidden_size": 1024,
            "num_attention_heads": 8,
            "linear_num_value_heads": 16,
            "intermediate_size": 3584,
        },
        "vision_config": {
            **_VISION,
            "depth": 12,
            "hidden_size": 768,
            "num_heads": 12,
            "intermediate_size": 3072,
            "out_hidden_size": 1024,
        },
    },
    "Qwen3-0.6B": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "tie_word_embeddings": True,
        "dtype": "bfloat16",
        "vocab_size": 151_936,
        "eos_token_id": 151_645,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 3072,
    },
}

# generation_config.json by the end tokens of config.json, where it says more than they do.
GENERATION: dict[tuple[int, ...], dict[str, Any]] = {
    (248_044,): {"eos_token_id": [248_046, 248_044], "do_sample": True, "temperature": 1.0, "top_k": 20, "top_p": 0.95},
}


def preset_metadata(name: str, quantize: str | None = None) -> Metadata:
    """As `read_metadata` would give for a folder with this preset's config.json."""
    if name not in PRESETS:
        raise ConfigError(f"There is no preset {name!r}. These exist: {', '.join(PRESETS)}.")
    return replace(parse_metadata(PRESETS[name], {}, {}), quantize=quantize)
