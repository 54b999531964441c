"""What a model's JSON files say: its spec, stop ids and quantisation, and from those its size in memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwlab.fields import Fields
from qwlab.loader.families import read_biased, read_spec, text_fields
from qwlab.loader.formats.rounding import rounded_form
from qwlab.loader.layout import ROUTER_MULTIPLE, Shape, model_layout
from qwlab.loader.quant_settings import GptqSettings, read_fp8_block, read_gptq
from qwlab.spec import ModelSpec
from qwlab.text.tokenizer import Tokenizer

# Quantisers leave these plain without saying so: the router, and projections with a handful of outputs.
_LEFT_PLAIN = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")


@dataclass(frozen=True)
class Metadata:
    spec: ModelSpec
    generation: dict[str, Any]
    stop_ids: tuple[int, ...]
    quant: GptqSettings | None
    biased: frozenset[str]  # last names of the modules that must have a bias
    prefix: str  # of the text tensors' names, as far as the config can tell
    fp8_block: tuple[int, int] = (0, 0)  # the outputs and inputs that share a scale, in an FP8 checkpoint
    quantize: str | None = None  # the QUANTIZE setting
    has_draft_head: bool = False

    def weight_bytes(self, itemsize: int) -> int:
        """What `load_weights` will hold on one rank of one, when plain weights take `itemsize` bytes each."""
        layout = model_layout(self.spec)
        total = sum(math.prod(shape) * (4 if len(shape) == 1 else itemsize) for shape in layout.tensors.values())
        for module, shape in (layout.linears | layout.experts).items():
            total += self._matrix_bytes(module.format(0), shape, itemsize)
            if module.rpartition(".")[2] in self.biased:
                total += shape[0] * itemsize
        if experts := self.spec.experts:
            outputs = experts.count + (2 * experts.shared_width + 1 if experts.shared_width else 0)
            if padding := -outputs % ROUTER_MULTIPLE:
                each = self._matrix_bytes("layers.0.mlp.gate", (padding, self.spec.hidden_size), itemsize)
                total += self.spec.count("experts") * each
        return total

    def tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer(folder)

    def expected_quant(self, module: str) -> GptqSettings | None:
        """How the config suggests that a module is stored. Only the weight files can say for certain."""
        if self.quant is None or module.endswith(_LEFT_PLAIN):
            return None
        if module == "lm_head":
            return self.quant.of(module) if self.quant.lm_head else None
        return self.quant.of(module if module.startswith("mtp.") else self.prefix + module)

    def _matrix_bytes(self, module: str, shape: Shape, itemsize: int) -> int:
        weights, quant = math.prod(shape), self.expected_quant(module)
        if quant is None:
            form = rounded_form(self.quantize, module, shape[-1])
            return form.nbytes(weights) if form else weights * itemsize
        groups = weights // math.gcd(max(quant.group_size, 0), shape[-1], 128)
        order_bytes = weights // shape[-2] * 4 if quant.desc_act else 0
        return weights * quant.bits // 8 + groups * (2 if quant.sym else 4) + order_bytes


def parse_metadata(config: dict[str, Any], generation: dict[str, Any], quantize: dict[str, Any]) -> Metadata:
    """From the contents of config.json, generation_config.json and quantize_config.json."""
    spec, top = read_spec(config), Fields(config)
    sources = (Fields(generation, "generation_config.json"), top, text_fields(top))
    for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"):
        sources[0].get(key, float, 0.0)  # so that a mistake names the file, and not the first request
    stop_ids = tuple(dict.fromkeys(token for source in sources for token in _eos_ids(source)))
    inline = top.section("quantization_config")
    settings = Fields(quantize | inline.values, inline.where if inline.values else "quantize_config.json")
    fp8 = settings.get("quant_method", str, "gptq").lower() == "fp8"
    return Metadata(
        spec,
        generation,
        stop_ids,
        quant=read_gptq(settings) if settings.values and not fp8 else None,
        biased=read_biased(config),
        prefix="model.language_model." if top.has("text_config") else "model.",
        fp8_block=read_fp8_block(settings) if fp8 else (0, 0),
        has_draft_head=text_fields(top).get("mtp_num_hidden_layers", int, 0) > 0,
    )


def _eos_ids(source: Fields) -> list[int]:
    value = source.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    source.require(all(type(token) is int for token in ids), "eos_token_id", "it must be an id or a list of ids")
    return ids
