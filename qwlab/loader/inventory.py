"""Matches a checkpoint's entries to the tensors that its spec implies, before any weight is read.

Every entry is either claimed here or on the skip list, and every claim has the right shape and type.
"""

import re
from typing import NamedTuple

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Checkpoint, Entry
from qwlab.loader.gptq import Packed, Packing
from qwlab.loader.layout import Shape, model_layout
from qwlab.loader.metadata import Metadata
from qwlab.loader.sources import Form, Plain, Source

SKIPPED = re.compile(r"(model\.)?(language_model\.)?(mtp|visual)\.|.*\.rotary_emb\.inv_freq$")
PREFIXES = ("model.language_model.", "model.")
FLOATS, INTS = ("BF16", "F16", "F32", "F64"), ("I32",)


class Stored(NamedTuple):
    """One linear module in the files."""

    name: str
    weight: Source | Packed
    bias: Entry | None

    @property
    def packing(self) -> Packing | Form | None:
        return self.weight.packing if isinstance(self.weight, Packed) else self.weight.form


class Inventory:
    """The entries of `tensors`, `linears` and `experts`, keyed as in a Layout."""

    def __init__(self, checkpoint: Checkpoint, metadata: Metadata) -> None:
        self._folder, self._metadata, self._left = checkpoint.folder, metadata, dict(checkpoint.entries)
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

        self.tensors = {name: self._take(prefix + name, shape, FLOATS) for name, shape in layout.tensors.items()}
        self.linears = {
            name: self._linear(name if name == "lm_head" else prefix + name, *shape)
            for name, shape in layout.linears.items()
        }
        self.experts: dict[str, list[Stored]] = {}
        for name, shape in layout.experts.items():
            self.experts[name] = self._stacked(prefix + name, *shape) or self._separate(prefix + name, *shape)
            if name.endswith("up_proj"):
                _require_alike(self.experts[name.replace("up_proj", "gate_proj")][0], self.experts[name][0])

        if unread := sorted(name for name in self._left if not SKIPPED.match(name)):
            more = f" and {len(unread) - 3:,} more" if len(unread) > 3 else ""
            raise CheckpointError(
                f"{self._folder} holds {', '.join(unread[:3])}{more}, which a {spec.family} model with this "
                "config.json does not use. Running without them could give wrong answers."
            )
        self.total_bytes = sum(e.size for e in checkpoint.entries.values()) - sum(e.size for e in self._left.values())

    def _take(self, name: str, shape: Shape, dtypes: tuple[str, ...]) -> Entry:
        entry = self._left.pop(name, None)
        if entry is None:
            raise CheckpointError(f"{self._folder} lacks the tensor {name}.")
        if entry.dtype not in dtypes:
            raise CheckpointError(f"{name} is stored as {entry.dtype}, but qwlab reads it as {' or '.join(dtypes)}.")
        if entry.shape != shape:
            raise CheckpointError(f"{name} has shape {list(entry.shape)}, but config.json implies {list(shape)}.")
        return entry

    def _linear(self, name: str, outputs: int, inputs: int) -> Stored:
        weight: Source | Packed
        if f"{name}.qweight" in self._left or f"{name}.scales" in self._left:
            weight = self._packed(name, outputs, inputs)
        else:
            weight = Plain(self._take(f"{name}.weight", (outputs, inputs), FLOATS))
        biased = f"{name}.bias" in self._left or name.rpartition(".")[2] in self._metadata.biased
        return Stored(name, weight, self._take(f"{name}.bias", (outputs,), FLOATS) if biased else None)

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
        stack = self._take(name, (count, outputs * (1 if matrix == "down_proj" else 2), inputs), FLOATS)
        if matrix == "gate_proj":
            self._left[name] = stack  # up_proj claims it next
        start = outputs if matrix == "up_proj" else 0
        return [Stored(name, Plain(stack.item(index).rows(start, start + outputs)), None) for index in range(count)]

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
