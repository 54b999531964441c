"""NVIDIA's Model Optimizer: its settings, over FP8 and NVFP4 tensors, which may be mixed."""

import re
from dataclasses import dataclass

from qwlab.loader.checkpoint import Shape, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.formats.fp8 import FP8, Fp8Scheme
from qwlab.loader.formats.nvfp4 import NVFP4, claim_nvfp4
from qwlab.loader.sources import Form, Source, name_pattern

# By `quant_algo`. They differ also in how they round activations, which qwlab keeps at 16 bits.
FORMS = dict.fromkeys(("nvfp4", "w4a16_nvfp4"), NVFP4) | dict.fromkeys(
    ("fp8", "fp8_per_channel_per_token", "fp8_pb_wo"), FP8
)


@dataclass(frozen=True)
class ModeloptScheme(Fp8Scheme):
    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        return claim_nvfp4(tensors, module, shape) or super().claim(tensors, module, shape)


def read_modelopt(fields: Fields) -> ModeloptScheme:
    fields = Fields(fields.section("quantization").values | fields.values, fields.where)  # hf_quant_config.json nests
    plain = [*fields.get("ignore", list, []), *fields.get("exclude_modules", list, [])]
    forms: list[tuple[re.Pattern[str], Form | None]] = [(name_pattern(name), None) for name in plain]
    if (algorithm := fields.choice("quant_algo", (*FORMS, "mixed_precision"))) in FORMS:
        forms.append((re.compile(""), FORMS[algorithm]))
    layers = fields.section("quantized_layers")
    for name in layers.values:
        forms.append((name_pattern(name), FORMS[layers.section(name).choice("quant_algo", tuple(FORMS))]))
    return ModeloptScheme(((128, 128),), forms=tuple(forms))
