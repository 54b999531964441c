"""Matches a checkpoint's entries to the tensors that its spec implies, before any weight is read.

Every entry is either claimed here or on the skip list, and every claim has the right shape and type.
"""

import re
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Entry
from qwlab.loader.configs import Metadata
from qwlab.loader.formats.fp8 import FP8, BlockScaled
from qwlab.loader.formats.gptq import Packed, Packing
from qwlab.loader.layout import Shape, model_layout
from qwlab.loader.sources import Form, Plain, Source
from qwlab.spec import ModelSpec

SKIPPED = re.compile(r"(model\.)?(language_model\.)?(mtp|visual)\.|.*\.rotary_emb\.inv_freq$")
PREFIXES = ("model.language_model.", "model.")
FLOATS, INTS = ("BF16", "F16", "F32", "F64"), ("I32",)


class Stored(NamedTuple):
    """One linear module in the files."""

    name: str
    weight: Source | Packed
    bias: Entry | None
    bias_order: Tensor | None = None  # where each output's bias lies in the file

    @property
    def packing(self) -> Packing | Form | None:
        return self.weight.packing if isinstance(self.weight, Packed) else self.weight.form


class Inventory:
    """`tensors`, `linears` and `experts` are keyed as in a Layout. A subclass fills them from its kind of file."""

    embedding: Stored

    def __init__(self, path: Path, entries: dict[str, Entry], settings: str) -> None:
        self._path, self._entries, self._left, self._settings = path, entries, dict(entries), settings
        self.tensors: dict[str, Entry] = {}
        self.linears: dict[str, Stored] = {}
        self.experts: dict[str, list[Stored]] = {}

    @property
    def total_bytes(self) -> int:
        return sum(entry.size for name, entry in self._entries.items() if name not in self._left)

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        """One of `tensors` as read, to what the original checkpoint holds."""
        return tensor

    def _take(self, name: str, shape: Shape, dtypes: tuple[str, ...]) -> Entry:
        entry = self._left.pop(name, None)
        if entry is None:
            problem = f"{self._path} lacks the tensor {name}."
        elif entry.dtype not in dtypes:
            problem = f"{name} is stored as {entry.dtype}, but qwlab reads it as {' or '.join(dtypes)}."
        elif entry.shape != shape:
            problem = f"{name} has shape {list(entry.shape)}, but {self._settings} implies {list(shape)}."
        else:
            return entry
        # A GPU reads the draft head unasked, so the user may never have heard of it.
        raise CheckpointError(problem + " SPECULATION=ngram or off runs without the MTP head." * ("mtp." in name))

    def _refuse_the_rest(self, skipped: re.Pattern[str], spec: ModelSpec) -> None:
        if unread := sorted(name for name in self._left if not skipped.match(name)):
            more = f" and {len(unread) - 3:,} more" if len(unread) > 3 else ""
            raise CheckpointError(
                f"{self._path} holds {', '.join(unread[:3])}{more}, which a {spec.family} model with this "
                f"{self._settings} does not use. Running without them could give wrong answers."
            )


class SafetensorsInventory(Inventory):
    def __init__(self, folder: Path, entries: dict[str, Entry], metadata: Metadata) -> None:
        super().__init__(folder, entries, "config.json")
        self._metadata = metadata
        prefix = next((p for p in PREFIXES if f"{p}embed_tokens.weight" in self._left), metadata.prefix)
        spec, quant = metadata.spec, metadata.quant
        # Matching 30,000 modules against the rules takes a while, and the files show all but symmetry and raggedness.
        self._rules = quant is not None and any(
            rule and (rule.sym, rule.group_size) != (quant.sym, quant.group_size) for _, rule in quant.rules
        )
        layout = model_layout(spec)
        if spec.tied_head:
            self._left.pop("lm_head.weight", None)
            if "lm_head.qweight" in self._left:
                layout.linears["lm_head"] = (spec.vocab_size, spec.hidden_size)

        draft_prefix = next((p for p in PREFIXES if f"{p}mtp.norm.weight" in self._left), "")

        def stored(name: str) -> str:
            return name if name == "lm_head" else (draft_prefix if name.startswith("mtp.") else prefix) + name

        self.tensors = {name: self._take(stored(name), shape, FLOATS) for name, shape in layout.tensors.items()}
        self.linears = {name: self._linear(stored(name), *shape) for name, shape in layout.linears.items()}
        self.embedding = Stored("embed_tokens", Plain(self.tensors.pop("embed_tokens.weight")), None)
        for name, shape in layout.experts.items():
            self.experts[name] = self._stacked(stored(name), *shape) or self._separate(stored(name), *shape)
            if name.endswith("up_proj"):
                _require_alike(self.experts[name.replace("up_proj", "gate_proj")][0], self.experts[name][0])
        self._refuse_the_rest(SKIPPED, spec)

    def _linear(self, name: str, outputs: int, inputs: int) -> Stored:
        weight: Source | Packed
        if f"{name}.qweight" in self._left or f"{name}.scales" in self._left:
            weight = self._packed(name, outputs, inputs)
        else:
            entry, scales = self._floats(f"{name}.weight", (outputs, inputs))
            weight = Plain(entry) if scales is None else BlockScaled(entry, scales, self._metadata.fp8_block)
        biased = f"{name}.bias" in self._left or name.rpartition(".")[2] in self._metadata.biased
        return Stored(name, weight, self._take(f"{name}.bias", (outputs,), FLOATS) if biased else None)

    def _floats(self, name: str, shape: Shape) -> tuple[Entry, Entry | None]:
        """A matrix or a stack and, if it is FP8, its scales."""
        entry = self._take(name, shape, (*FLOATS, FP8))
        if entry.dtype != FP8:
            return entry, None
        if not all(block := self._metadata.fp8_block):
            raise CheckpointError(f"{name} is stored as FP8, but config.json has no `quantization_config` for that.")
        blocks = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
        return entry, self._take(f"{name}_scale_inv", blocks, FLOATS)

    def _packed(self, name: str, outputs: int, inputs: int) -> Packed:
        quant = self._metadata.quant
        if quant is None:
            raise CheckpointError(f"{name} is quantised, but config.json has no `quantization_config`.")
        quant = (self._rules and quant.of(name)) or quant
        # Some writers vary bits and groups by module without saying so. The shapes tell.
        words, groups = self._length(f"{name}.qweight"), self._length(f"{name}.scales")
        bits = {inputs // 8: 4, inputs // 4: 8}.get(words, quant.bits)
        group = quant.group_size if quant.group_size > 0 else inputs
        if groups and groups != -(-inputs // group) and inputs % groups == 0:
            group = inputs // groups
        if group % 32 or inputs % 32:
            raise CheckpointError(f"{name} has {inputs} inputs in groups of {group}; both must be multiples of 32.")

        groups = -(-inputs // group)
        qweight = self._take(f"{name}.qweight", (inputs * bits // 32, outputs), INTS)
        scales = self._take(f"{name}.scales", (groups, outputs), FLOATS[:3])
        qzeros = self._take(f"{name}.qzeros", (groups, -(-outputs * bits // 32)), INTS)
        indexed = quant.desc_act or f"{name}.g_idx" in self._left
        g_idx = self._take(f"{name}.g_idx", (inputs,), INTS) if indexed else None
        packing = Packing(bits, group, quant.sym, quant.v2, scales.dtype, indexed)
        return Packed(name, packing, qweight, scales, qzeros, g_idx)

    def _length(self, name: str) -> int:
        entry = self._left.get(name)
        return entry.shape[0] if entry and entry.shape else 0

    def _stacked(self, pattern: str, count: int, outputs: int, inputs: int) -> list[Stored]:
        """One matrix of each expert, if the file stacks them. Gate rows come before up rows in one tensor."""
        experts, matrix = pattern.split(".{}.")
        name = f"{experts}.{'down_proj' if matrix == 'down_proj' else 'gate_up_proj'}"
        if name not in self._left:
            return []
        stack, scales = self._floats(name, (count, outputs * (1 if matrix == "down_proj" else 2), inputs))
        if matrix == "gate_proj":  # up_proj claims them next
            self._left |= {name: stack} | ({f"{name}_scale_inv": scales} if scales else {})
        start, block = outputs if matrix == "up_proj" else 0, self._metadata.fp8_block
        entries = enumerate(stack.item(expert).rows(start, start + outputs) for expert in range(count))
        weights = (BlockScaled(e, scales.item(expert), block, start) if scales else Plain(e) for expert, e in entries)
        return [Stored(name, weight, None) for weight in weights]

    def _separate(self, pattern: str, count: int, outputs: int, inputs: int) -> list[Stored]:
        modules = [self._linear(pattern.format(expert), outputs, inputs) for expert in range(count)]
        for module in modules:
            _require_alike(modules[0], module)
        return modules


def _require_alike(first: Stored, other: Stored) -> None:
    """A layer's experts run as one stack, so they have to be stored in one way."""
    kinds = [m.weight.packing if isinstance(m.weight, Packed) else str(m.weight) for m in (first, other)]
    if kinds[0] != kinds[1]:
        raise CheckpointError(
            f"A layer's experts must be stored alike, but {first.name} is {kinds[0]} and {other.name} is {kinds[1]}."
        )
