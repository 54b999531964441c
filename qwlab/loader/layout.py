"""The tensors that a ModelSpec implies, under the checkpoint's names without their `model.` prefix."""

from dataclasses import dataclass, field

from qwlab.loader.checkpoint import Shape
from qwlab.spec import CONV_WIDTH, BlockSpec, ModelSpec

EXPERT_MATRICES = ("gate_proj", "up_proj", "down_proj")
ROUTER_MULTIPLE = 16  # the projection that holds the router is padded to a multiple of this many outputs


@dataclass
class Layout:
    tensors: dict[str, Shape] = field(default_factory=dict)  # never quantised
    linears: dict[str, Shape] = field(default_factory=dict)  # by module: [out, in]
    experts: dict[str, Shape] = field(default_factory=dict)  # by module, with {} for the expert: [count, out, in]


def model_layout(spec: ModelSpec) -> Layout:
    layout = Layout({"embed_tokens.weight": (spec.vocab_size, spec.hidden_size), "norm.weight": (spec.hidden_size,)})
    if not spec.tied_head:
        layout.linears["lm_head"] = (spec.vocab_size, spec.hidden_size)
    for index, block in enumerate(spec.blocks):
        _add_block(layout, spec, block, f"layers.{index}")
    if spec.draft_vocab_size:
        add_draft_head(layout, spec)
    return layout


def add_draft_head(layout: Layout, spec: ModelSpec) -> Layout:
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        layout.tensors[f"mtp.{norm}.weight"] = (spec.hidden_size,)
    layout.linears["mtp.fc"] = (spec.hidden_size, 2 * spec.hidden_size)
    _add_block(layout, spec, spec.draft_block, "mtp.layers.0")
    return layout


def _add_block(layout: Layout, spec: ModelSpec, block: BlockSpec, name: str) -> None:
    norms = ["input", "post_attention"] + (["post_self_attn", "post_mlp"] if spec.post_norms else [])
    for norm in norms:
        layout.tensors[f"{name}.{norm}_layernorm.weight"] = (spec.hidden_size,)
    if block.mixer == "attention":
        _add_attention(layout, spec, f"{name}.self_attn")
    else:
        _add_delta(layout, spec, f"{name}.linear_attn")
    if block.ffn == "experts":
        _add_experts(layout, spec, f"{name}.mlp")
    elif joins_gate_and_up(spec):
        layout.linears[f"{name}.mlp.gate_up_proj"] = (2 * spec.dense_width, spec.hidden_size)
        layout.linears[f"{name}.mlp.down_proj"] = (spec.hidden_size, spec.dense_width)
    else:
        layout.linears |= _feed_forward(f"{name}.mlp", spec.dense_width, spec.hidden_size)


def joins_gate_and_up(spec: ModelSpec) -> bool:
    return spec.family == "glm4"


def joins_delta_inputs(spec: ModelSpec) -> bool:
    return spec.family == "qwen3_next"


def _add_attention(layout: Layout, spec: ModelSpec, name: str) -> None:
    attention, hidden = spec.attention, spec.hidden_size
    width = attention.heads * attention.head_dim
    layout.linears[f"{name}.q_proj"] = (width * (2 if attention.gated else 1), hidden)
    for kind in "kv":
        layout.linears[f"{name}.{kind}_proj"] = (attention.kv_heads * attention.head_dim, hidden)
    layout.linears[f"{name}.o_proj"] = (hidden, width)
    if attention.qk_norm:
        layout.tensors |= {f"{name}.{kind}_norm.weight": (attention.head_dim,) for kind in "qk"}


def _add_delta(layout: Layout, spec: ModelSpec, name: str) -> None:
    delta, hidden = spec.delta, spec.hidden_size
    assert delta is not None
    width = delta.value_heads * delta.value_dim
    inputs = {"qkv": delta.channels, "z": width, "b": delta.value_heads, "a": delta.value_heads}
    if joins_delta_inputs(spec):
        inputs = {"qkvz": delta.channels + width, "ba": 2 * delta.value_heads}
    for kind, outputs in inputs.items():
        layout.linears[f"{name}.in_proj_{kind}"] = (outputs, hidden)
    layout.linears[f"{name}.out_proj"] = (hidden, width)
    layout.tensors[f"{name}.conv1d.weight"] = (delta.channels, 1, CONV_WIDTH)
    layout.tensors[f"{name}.A_log"] = layout.tensors[f"{name}.dt_bias"] = (delta.value_heads,)
    layout.tensors[f"{name}.norm.weight"] = (delta.value_dim,)


def _add_experts(layout: Layout, spec: ModelSpec, name: str) -> None:
    experts, hidden = spec.experts, spec.hidden_size
    assert experts is not None
    layout.linears[f"{name}.gate"] = (experts.count, hidden)
    for module, shape in _feed_forward(name + ".experts.{}", experts.width, hidden).items():
        layout.experts[module] = (experts.count, *shape)
    if experts.shared_width:
        layout.linears |= _feed_forward(f"{name}.shared_expert", experts.shared_width, hidden)
        layout.linears[f"{name}.shared_expert_gate"] = (1, hidden)


def _feed_forward(name: str, width: int, hidden: int) -> dict[str, Shape]:
    shapes = ((width, hidden), (width, hidden), (hidden, width))
    return {f"{name}.{matrix}": shape for matrix, shape in zip(EXPERT_MATRICES, shapes, strict=True)}
