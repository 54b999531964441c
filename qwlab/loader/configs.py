"""What a model's JSON files say: its spec, stop ids and quantisation, and from those its size in memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qwlab.loader.checkpoint import Shape
from qwlab.loader.families import read_biased, read_spec, text_fields
from qwlab.loader.fields import Fields
from qwlab.loader.formats.auto_round import read_auto_round
from qwlab.loader.formats.awq import read_awq
from qwlab.loader.formats.compressed import read_compressed
from qwlab.loader.formats.fp8 import read_fp8
from qwlab.loader.formats.gptq import read_gptq
from qwlab.loader.formats.modelopt import read_modelopt
from qwlab.loader.formats.rounding import rounded_form
from qwlab.loader.layout import ROUTER_MULTIPLE, model_layout
from qwlab.loader.sources import Form, Scheme
from qwlab.loader.tower import TowerFiles, find_tower, tower_in_config
from qwlab.spec import ModelSpec
from qwlab.text.tokenizer import Tokenizer

# By `quant_method`.
SCHEMES: dict[str, Callable[[Fields], Scheme]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "auto-round": read_auto_round,
    "intel/auto-round": read_auto_round,
    "compressed-tensors": read_compressed,
    "fp8": read_fp8,
    "modelopt": read_modelopt,
}
_METHOD_OF_FILE = {"hf_quant_config.json": "modelopt", "quant_config.json": "awq"}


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
    forms: dict[str, Form | None] = field(default_factory=dict, repr=False)  # by module, if the files have been seen
    tower: TowerFiles = field(default=TowerFiles(), repr=False)
    paths: tuple[Path, ...] = field(default=(), repr=False, compare=False)  # of the weights, if they have been seen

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

    def expert_bytes(self, itemsize: int) -> int:
        """The routed experts' part of that, without the draft head's."""
        experts = model_layout(replace(self.spec, draft_vocab_size=0)).experts
        return sum(self._matrix_bytes(module.format(0), shape, itemsize) for module, shape in experts.items())

    def tokenizer(self, folder: Path) -> Tokenizer:
        return Tokenizer(folder)

    def full_name(self, module: str) -> str:
        return module if module.startswith(("mtp.", "lm_head")) else self.prefix + module

    def held_form(self, module: str, inputs: int, itemsize: int) -> Form | None:
        form = self.forms[module] if module in self.forms else self.scheme.expected(self.full_name(module))
        form = form and form.within(range(inputs))
        return rounded_form(self.quantize, module, inputs, form) or form

    def _matrix_bytes(self, module: str, shape: Shape, itemsize: int) -> int:
        if (form := self.held_form(module, shape[-1], itemsize)) is None:
            return math.prod(shape) * itemsize
        ordered = self.scheme.desc_act and self.scheme.expected(self.full_name(module))
        return form.nbytes(shape) + (4 * math.prod(shape) // shape[-2] if ordered else 0)


def parse_metadata(
    config: dict[str, Any], generation: dict[str, Any], quantize: dict[str, Any], file: str = ""
) -> Metadata:
    """From the contents of config.json, generation_config.json and any `file` of quantisation settings."""
    spec, top = read_spec(config), Fields(config)
    sources = (Fields(generation, "generation_config.json"), top, text_fields(top))
    for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"):
        sources[0].get(key, float, 0.0)  # so that a mistake names the file, and not the first request
    stop_ids = tuple(dict.fromkeys(token for source in sources for token in _eos_ids(source)))
    inline = (top if top.has("quantization_config") else text_fields(top)).section("quantization_config")
    usual = {"quant_method": _METHOD_OF_FILE.get(file, "gptq")} if quantize else {}
    settings = Fields(usual | quantize | inline.values, inline.where if inline.values else file)
    if settings.values:
        settings.get("quant_method", str)
    return Metadata(
        spec,
        generation,
        stop_ids,
        biased=read_biased(config),
        prefix="model.language_model." if top.has("text_config") else "model.",
        scheme=SCHEMES[settings.choice("quant_method", tuple(SCHEMES))](settings) if settings.values else Scheme(),
        has_draft_head=text_fields(top).get("mtp_num_hidden_layers", int, int(spec.family == "qwen3_next")) > 0,
        tower=find_tower(tower_in_config, top, spec),
    )


def _eos_ids(source: Fields) -> list[int]:
    value = source.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    source.require(all(type(token) is int for token in ids), "eos_token_id", "it must be an id or a list of ids")
    return ids
