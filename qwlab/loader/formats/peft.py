"""adapter_config.json as peft reads it: which modules are adapted, at what rank and scale, and what qwlab refuses."""

import math
from typing import Any

from qwlab.loader.fields import Fields

MERGE = "Merge it into the model with peft's merge_and_unload(), and load that"
_HONOURED = {
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern",
}  # fmt: skip
# These describe the training, or act only through a setting or a module that is refused.
_WITHOUT_EFFECT = {
    "auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config",
    "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "ensure_weight_tying", "loftq_config",
    "eva_config", "corda_config", "astra_config", "lora_ga_config",
}  # fmt: skip
_CHOICES: dict[str, tuple[tuple[Any, ...], str]] = {
    "peft_type": (("LORA",), "qwlab runs only LORA"),
    "task_type": (("CAUSAL_LM",), "qwlab runs only CAUSAL_LM"),
    "bias": (("none",), "qwlab does not run trained biases"),
    "init_lora_weights": ((True, "gaussian", "eva", "orthogonal"), "that changes the base weights or the formula"),
}
_REASONS = {
    "use_dora": "qwlab does not run DoRA",
    "modules_to_save": "qwlab does not replace whole modules",
    "lora_bias": "qwlab does not run trained biases",
    "target_parameters": "qwlab does not adapt routed experts or the router",
    "layer_replication": "qwlab does not repeat layers",
    "alora_invocation_tokens": "qwlab does not run activated LoRA",
    "trainable_token_indices": "qwlab does not adapt embeddings",
}


def refuse_settings(config: Fields) -> None:
    """A setting that is off is harmless. An unknown key is a trainer's note, unless it is named like a method."""
    config.get("peft_type", str)
    for key, value in config.values.items():
        matters = key in _CHOICES or key in _REASONS or key.startswith("use_") or key.endswith("_config")
        if value and matters and key not in _HONOURED | _WITHOUT_EFFECT:
            allowed, reason = _CHOICES.get(key, ((), _REASONS.get(key, "qwlab does not run that")))
            config.require(value in allowed, key, f"{reason}. {MERGE}")


def rank_of(config: Fields, module: str) -> float:
    return _for_module(config, "rank_pattern", module) or config.size("r", 8)


def scale_of(config: Fields, module: str) -> float:
    alpha = _for_module(config, "alpha_pattern", module) or config.number("lora_alpha", 8.0)
    rank = rank_of(config, module)
    return alpha / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank)


def _for_module(config: Fields, key: str, module: str) -> float | None:
    """The value of the first pattern that matches the end of the name."""
    patterns = config.section(key)
    pattern = next((each for each in patterns.values if config.pattern(rf"(.*\.)?({each})").fullmatch(module)), None)
    return None if pattern is None else patterns.size(pattern) if key == "rank_pattern" else patterns.number(pattern)


def targeted(config: Fields, module: str) -> bool:
    """As peft decides it. Without `target_modules` it goes by a table, in which our families have q and v."""

    def named(key: str, default: list[str]) -> bool:
        if isinstance(pattern := config.values.get(key), str):
            return bool(config.pattern(pattern).fullmatch(module))
        return any(f".{module}".endswith(f".{name}") for name in config.get(key, list, default))

    if named("exclude_modules", []) or not named("target_modules", ["q_proj", "v_proj"]):
        return False
    targets, layers = config.values.get("target_modules") or [], config.values.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    index = int(module.partition("layers.")[2].partition(".")[0])
    return index == layers if isinstance(layers, int) else index in config.get("layers_to_transform", list)
