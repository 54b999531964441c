"""What a model's JSON files say: its spec, stop ids and quantisation, and from those its size in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qwlab.loader.families import read_biased, read_spec, text_fields
from qwlab.loader.fields import Fields
from qwlab.loader.formats.fp8 import read_fp8
from qwlab.loader.formats.gptq import read_gptq
from qwlab.loader.formats.rounding import rounded_form
from qwlab.loader.layout import ROUTER_MULTIPLE, Shape, model_layout
from qwlab.loader.sources import Scheme
from qwlab.spec import ModelSpec
from qwlab.text.tokenizer import Tokenizer

SCHEMES: dict[str, Callable[[Fields], Scheme]] = {"gptq": read_gptq, "fp8": read_fp8}  # by `quant_method`


@dataclass(frozen=True)
class Metadata:
    spec: ModelSpec
    generation: dict[str, Any]
    stop_ids: tuple[int, ...]
    biased: frozenset[str]  # last names of the modules that must have a bias
    prefix: str  # of the text tensors' names, as far as the config can tell
    scheme: Scheme = Scheme()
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

    def full_name(self, module: str) -> str:
        return module if module.startswith(("mtp.", "lm_head")) else self.prefix + module

    def _matrix_bytes(self, module: str, shape: Shape, itemsize: int) -> int:
        form, weights = rounded_form(self.quantize, module, shape[-1]), math.prod(shape)
        plain = form.nbytes(weights) if form else weights * itemsize
        return self.scheme.expected_bytes(self.full_name(module), shape) or plain


def parse_metadata(config: dict[str, Any], generation: dict[str, Any], quantize: dict[str, Any]) -> Metadata:
    """From the contents of config.json, generation_config.json and quantize_config.json."""
    spec, top = read_spec(config), Fields(config)
    sources = (Fields(generation, "generation_config.json"), top, text_fields(top))
    for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"):
        sources[0].get(key, float, 0.0)  # so that a mistake names the file, and not the first request
    stop_ids = tuple(dict.fromkeys(token for source in sources for token in _eos_ids(source)))
    inline = top.section("quantization_config")
    settings = Fields(quantize | inline.values, inline.where if inline.values else "quantize_config.json")
    return Metadata(
        spec,
        generation,
        stop_ids,
        biased=read_biased(config),
        prefix="model.language_model." if top.has("text_config") else "model.",
        scheme=SCHEMES[settings.choice("quant_method", tuple(SCHEMES))](settings) if settings.values else Scheme(),
        has_draft_head=text_fields(top).get("mtp_num_hidden_layers", int, 0) > 0,
    )


def _eos_ids(source: Fields) -> list[int]:
    value = source.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    source.require(all(type(token) is int for token in ids), "eos_token_id", "it must be an id or a list of ids")
    return ids
