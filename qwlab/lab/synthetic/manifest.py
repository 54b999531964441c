"""Every tensor of a random checkpoint: its published name, shape and type, and how its values are drawn.

Embeddings have unit size and each branch adds about a fifth of that. So activations stay small over many layers,
every branch shows in the logits, and a token's own embedding still decides its experts, which spreads the routing.
"""

import math
from typing import Any, NamedTuple

from qwlab.errors import ConfigError
from qwlab.loader.checkpoint import DTYPES
from qwlab.loader.fields import Fields
from qwlab.loader.formats.fp8 import Fp8Scheme
from qwlab.loader.formats.gptq import GptqScheme
from qwlab.loader.formats.modelopt import ModeloptScheme
from qwlab.loader.formats.nvfp4 import NVFP4
from qwlab.loader.layout import Layout, Shape, add_draft_head, model_layout
from qwlab.loader.metadata import Metadata, parse_metadata
from qwlab.spec import ModelSpec

LOGIT_SPREAD = 2.0
# Output size over input size, by the end of a module's name. The first match wins, and the rest have 1.
_GAINS = {
    "lm_head": LOGIT_SPREAD,
    "out_proj": 0.3,
    "mlp.down_proj": 0.35,
    "shared_expert.down_proj": 0.5,
}
# Beyond this many layers the branches shrink, by these powers of the depth. Otherwise rounding changes a pick, that
# changes more picks in the next layer, and two correct engines end 0.7 nats apart.
FULL_GAIN_LAYERS = 8
_SHRINKING = {"out_proj": 1, "mlp.down_proj": 1, "shared_expert.down_proj": 1, "down_proj": 2}
_E2M1_SPREAD = 2.93  # of codes that are all as likely
_DTYPE_NAMES = {"float16": "F16", "float32": "F32"}


class Planned(NamedTuple):
    """Floats are normal with this mean and spread. The last name of an integer tensor says what it holds."""

    dtype: str
    shape: Shape
    mean: float = 0.0
    std: float = 0.02
    quant: GptqScheme | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


Manifest = dict[str, Planned]


def plan_tensors(config: dict[str, Any], *, extras: bool = True) -> Manifest:
    """The text model, and with `extras` the draft head and the vision tower where the config has them."""
    metadata, top = parse_metadata(config, {}, {}), Fields(config)
    spec = metadata.spec
    manifest = _plan_layout(model_layout(spec), metadata, metadata.prefix)
    if extras and top.has("text_config") and metadata.has_draft_head:
        manifest |= _plan_layout(add_draft_head(Layout(), spec), metadata, "")
    if extras and metadata.tower.spec:
        tower = metadata.tower.spec.shapes()
        manifest |= {f"model.visual.{name}": Planned(_plain_dtype(spec), shape) for name, shape in tower.items()}
    return manifest


def _plan_layout(layout: Layout, metadata: Metadata, prefix: str) -> Manifest:
    spec, dtype, main = metadata.spec, _plain_dtype(metadata.spec), prefix == metadata.prefix
    manifest = {prefix + name: _plan_tensor(name, shape, spec) for name, shape in layout.tensors.items()}
    for module, shape in layout.linears.items():
        name = module if module == "lm_head" else prefix + module
        parts = _plan_linear(module, shape, metadata)
        manifest |= {f"{name}.{suffix}": planned for suffix, planned in parts.items()}
        if module.rpartition(".")[2] in metadata.biased:
            manifest[f"{name}.bias"] = Planned(dtype, shape[:1])
    for module, (count, outputs, inputs) in layout.experts.items():
        parts = _plan_linear(module.format(0), (outputs, inputs), metadata)
        if main and spec.family == "qwen3_5_moe" and len(parts) == 1:  # plain Qwen3.5 checkpoints stack their experts
            experts, matrix = module.split(".{}.")
            name, rows = (matrix, outputs) if matrix == "down_proj" else ("gate_up_proj", 2 * outputs)
            manifest[f"{prefix}{experts}.{name}"] = parts["weight"]._replace(shape=(count, rows, inputs))
            continue
        for expert in range(count):
            manifest |= {f"{prefix}{module.format(expert)}.{suffix}": planned for suffix, planned in parts.items()}
    return manifest


def _plan_tensor(name: str, shape: Shape, spec: ModelSpec) -> Planned:
    dtype = _plain_dtype(spec)
    if name == "embed_tokens.weight":
        return Planned(dtype, shape, 0.0, 1.0)
    if name.endswith("A_log"):
        return Planned("F32", shape, -3.0, 1.0)
    if name.endswith("dt_bias"):
        return Planned(dtype, shape, 0.0, 0.5)
    if name.endswith("conv1d.weight"):
        # Small enough that silu is nearly linear: its positive mean would skew the routing.
        return Planned(dtype, shape, 0.0, 0.1)
    if name.endswith("linear_attn.norm.weight"):
        return Planned("F32", shape, 1.0, 0.1)
    if name == "norm.weight" and spec.tied_head:
        # With weights of one sign, a tied head would predict its input token with certainty.
        return Planned(dtype, shape, -spec.norm_offset, LOGIT_SPREAD / spec.hidden_size**0.5)
    # Flat attention would average the context into one direction that all tokens share.
    size = 1.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1.0
    return Planned(dtype, shape, size - spec.norm_offset, 0.1)


def shrinkage(module: str, spec: ModelSpec) -> float:
    """What the model's depth multiplies a module's random weights by."""
    power = next((power for end, power in _SHRINKING.items() if module.endswith(end)), 0)
    return min(FULL_GAIN_LAYERS / len(spec.blocks), 1) ** power


def _plan_linear(module: str, shape: Shape, metadata: Metadata) -> Manifest:
    (outputs, inputs), spec, scheme, name = shape, metadata.spec, metadata.scheme, metadata.full_name(module)
    std = next((gain for end, gain in _GAINS.items() if module.endswith(end)), 1.0) / inputs**0.5
    std *= shrinkage(module, spec)
    if (form := scheme.expected(name)) is None:
        return {"weight": Planned(_plain_dtype(spec), shape, 0.0, std)}
    if form == NVFP4 and type(scheme) is ModeloptScheme:
        return {
            "weight": Planned("U8", (outputs, inputs // 2)),
            "weight_scale": Planned("F8_E4M3", (outputs, inputs // 16), 128, 16),
            "weight_scale_2": Planned("F32", (), std / 128 / _E2M1_SPREAD, 0.0),
        }
    if type(scheme) is Fp8Scheme and scheme.blocks:
        blocks = tuple(-(-size // block) for size, block in zip(shape, scheme.blocks[0], strict=True))
        return {
            "weight": Planned("F8_E4M3", shape, 0.0, 32),
            "weight_scale_inv": Planned("F32", blocks, std / 32, std / 256),
        }
    if type(scheme) is not GptqScheme or not (quant := scheme.of(name)):
        raise ConfigError(f"Random weights can be plain, GPTQ, FP8 by block or NVFP4, and {name} is none of those.")
    groups = -(-inputs // quant.group_size) if quant.group_size > 0 else 1
    scale = std / (2**quant.bits / 12**0.5)  # the codes are nearly uniform
    return {
        "qweight": Planned("I32", (inputs * quant.bits // 32, outputs), quant=quant),
        "qzeros": Planned("I32", (groups, outputs * quant.bits // 32), quant=quant),
        "scales": Planned("F16", (groups, outputs), scale, scale / 8),
        "g_idx": Planned("I32", (inputs,), quant=quant),
    }


def _plain_dtype(spec: ModelSpec) -> str:
    return _DTYPE_NAMES.get(spec.dtype, "BF16")
