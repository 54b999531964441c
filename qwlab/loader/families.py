"""config.json to ModelSpec, with one short function per family. What would run wrongly is refused by name."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from qwlab.errors import CheckpointError
from qwlab.loader.fields import Fields
from qwlab.loader.rope import read_rope
from qwlab.spec import CONV_WIDTH, AttentionSpec, BlockSpec, DeltaSpec, ExpertSpec, ModelSpec


def read_spec(config: dict[str, Any]) -> ModelSpec:
    top = Fields(config)
    family, text = _family(top), text_fields(top)
    dtypes = [part.get(key, str) for part in (text, top) for key in ("dtype", "torch_dtype") if part.has(key)]
    spec = _FAMILIES[family](text)
    _refuse_sliding_window(text, spec)
    return replace(
        spec,
        family=family,
        tied_head=top.get("tie_word_embeddings", bool, text.get("tie_word_embeddings", bool, False)),
        dtype=dtypes[0] if dtypes else "bfloat16",
    )


def read_biased(config: dict[str, Any]) -> frozenset[str]:
    """The projections that must have a bias. The engine needs no flag for them, but a file without one is damaged."""
    top = Fields(config)
    family, text = _family(top), text_fields(top)
    names = []
    if family == "qwen2" or text.get("attention_bias", bool, family == "glm4"):
        names += ["q_proj", "k_proj", "v_proj"] + ([] if family in ("qwen2", "glm4") else ["o_proj"])
    if family == "llama" and text.get("mlp_bias", bool, False):
        names += ["gate_proj", "up_proj", "down_proj"]
    return frozenset(names)


def text_fields(config: Fields) -> Fields:
    """The language model's settings, which a multimodal checkpoint nests."""
    return config.section("text_config") if config.has("text_config") else config


def _family(config: Fields) -> str:
    model_type = config.get("model_type", str)
    family = model_type.removesuffix("_text")
    if family not in _FAMILIES:
        raise CheckpointError(f"Unknown architecture {model_type!r}: qwlab runs {', '.join(_FAMILIES)}.")
    return family


def _llama(config: Fields) -> ModelSpec:
    return _dense(config, _decoder(config))


def _qwen3(config: Fields) -> ModelSpec:
    return _dense(config, _decoder(config, head_dim=128, qk_norm=True))


def _glm4(config: Fields) -> ModelSpec:
    spec = _decoder(config, head_dim=128, fraction=0.5, adjacent=True)
    return replace(_dense(config, spec), post_norms=True)


def _qwen3_moe(config: Fields) -> ModelSpec:
    experts = _experts(config, renormalize=config.get("norm_topk_prob", bool, False))
    return _sparse(config, _decoder(config, qk_norm=True), experts)


def _qwen3_next(config: Fields) -> ModelSpec:
    shared_width, renormalize = config.size("shared_expert_intermediate_size"), config.get("norm_topk_prob", bool, True)
    return _sparse(config, _hybrid(config), _experts(config, shared_width=shared_width, renormalize=renormalize))


def _sparse(config: Fields, spec: ModelSpec, experts: ExpertSpec) -> ModelSpec:
    """With experts in the blocks that the config does not keep dense."""
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", list, [])
    blocks = tuple(
        block if index in dense or (index + 1) % step else replace(block, ffn="experts")
        for index, block in enumerate(spec.blocks)
    )
    spec = replace(spec, blocks=blocks, experts=experts)
    return _dense(config, spec) if spec.count("dense") else spec


def _qwen3_5(config: Fields) -> ModelSpec:
    return _dense(config, _hybrid(config))


def _qwen3_5_moe(config: Fields) -> ModelSpec:
    config.require(not config.get("mlp_only_layers", list, []), "mlp_only_layers", "this family has no dense layers")
    spec = _hybrid(config)
    experts = _experts(config, shared_width=config.size("shared_expert_intermediate_size"))
    return replace(spec, blocks=tuple(replace(block, ffn="experts") for block in spec.blocks), experts=experts)


_FAMILIES: dict[str, Callable[[Fields], ModelSpec]] = {
    "qwen3_5_moe": _qwen3_5_moe,
    "qwen3_5": _qwen3_5,
    "qwen3_next": _qwen3_next,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "qwen2": _llama,  # with biases, which the loader finds in the file
    "glm4": _glm4,
    "llama": _llama,
}


def _decoder(
    config: Fields, *, head_dim: int = 0, fraction: float = 1.0, adjacent: bool = False, qk_norm: bool = False
) -> ModelSpec:
    """What all families share. `head_dim` and `fraction` are the family's defaults."""
    config.choice("hidden_act", ("silu", "swish"))
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"it must divide the {heads} query heads")
    head_dim = config.size("head_dim", head_dim or hidden // heads)
    rope, positions = read_rope(config, head_dim, fraction=fraction, adjacent=adjacent)
    return ModelSpec(
        family="",
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden,
        max_positions=positions,
        blocks=(BlockSpec("attention", "dense"),) * config.size("num_hidden_layers"),
        attention=AttentionSpec(heads, kv_heads, head_dim, rope, qk_norm=qk_norm),
        norm_eps=config.number("rms_norm_eps"),
    )


def _dense(config: Fields, spec: ModelSpec) -> ModelSpec:
    return replace(spec, dense_width=config.size("intermediate_size"))


def _experts(config: Fields, *, shared_width: int = 0, renormalize: bool = True) -> ExpertSpec:
    count = config.size("num_local_experts" if config.has("num_local_experts") else "num_experts")
    picks = config.size("num_experts_per_tok")
    config.require(picks <= count, "num_experts_per_tok", f"there are only {count} experts")
    return ExpertSpec(count, picks, config.size("moe_intermediate_size"), shared_width, renormalize)


def _hybrid(config: Fields) -> ModelSpec:
    spec = _decoder(config, head_dim=256, fraction=0.25, qk_norm=True)
    conv_width = config.size("linear_conv_kernel_dim", CONV_WIDTH)
    config.require(conv_width == CONV_WIDTH, "linear_conv_kernel_dim", f"qwlab runs only width {CONV_WIDTH}")
    config.require(config.get("attn_output_gate", bool, True), "attn_output_gate", "this family is always gated")
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    delta = DeltaSpec(*(config.size(f"linear_{key}") for key in keys))
    config.require(delta.value_heads % delta.key_heads == 0, "linear_num_key_heads", "it must divide the value heads")

    interval = config.size("full_attention_interval", 4)
    usual = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(len(spec.blocks))]
    kinds = config.get("layer_types", list, usual)
    config.require(len(kinds) == len(usual), "layer_types", f"`num_hidden_layers` is {len(usual)}")
    known = all(kind in ("linear_attention", "full_attention") for kind in kinds)
    config.require(known, "layer_types", "qwlab runs only linear_attention and full_attention")
    blocks = tuple(BlockSpec("delta" if kind == "linear_attention" else "attention", "dense") for kind in kinds)
    return replace(spec, blocks=blocks, attention=replace(spec.attention, gated=True), delta=delta, norm_offset=1.0)


def _refuse_sliding_window(config: Fields, spec: ModelSpec) -> None:
    if spec.delta is None and config.has("layer_types"):
        full = all(kind == "full_attention" for kind in config.get("layer_types", list))
        config.require(full, "layer_types", "qwlab runs only full_attention here, with no sliding window")
    if config.get("use_sliding_window", bool, False) and config.values.get("sliding_window", True):
        # Qwen3-MoE slides in every layer; the dense families only from `max_window_layers` on.
        first = 0 if spec.experts else config.get("max_window_layers", int, 28)
        config.require(first >= len(spec.blocks), "use_sliding_window", "qwlab has no sliding window")
