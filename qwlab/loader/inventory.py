"""Matches a checkpoint's tensors to those that its spec implies, before any weight is read.

Every tensor is either claimed here or on the skip list, and every claim has the right shape and type.
"""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed, read_headers
from qwlab.loader.configs import Metadata
from qwlab.loader.files import shard_paths
from qwlab.loader.layout import EXPERT_MATRICES, model_layout
from qwlab.loader.sources import Plain, Source

SKIPPED = r"(model\.)?(language_model\.)?(mtp|visual)\.|.*\.rotary_emb\.inv_freq$"
PREFIXES = ("model.language_model.", "model.")


class Linear(NamedTuple):
    """One linear module in the files."""

    name: str
    weight: Source
    bias: TensorInfo | None = None
    bias_order: Tensor | None = None  # where each output's bias lies in the file


class Inventory:
    """A subclass fills these from its kind of file. The dicts are keyed as in a Layout."""

    paths: list[Path]
    left: Unclaimed
    embedding: Linear
    tensors: dict[str, TensorInfo]
    linears: dict[str, Linear]
    experts: dict[str, list[Linear]]

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        """One of `tensors` as read, to what the original checkpoint holds."""
        return tensor


class SafetensorsInventory(Inventory):
    def __init__(self, folder: Path, metadata: Metadata) -> None:
        self.paths, self._metadata, spec = shard_paths(folder), metadata, metadata.spec
        self.left = Unclaimed(read_headers(self.paths), folder, "config.json")
        prefix = next((p for p in PREFIXES if f"{p}embed_tokens.weight" in self.left), metadata.prefix)
        draft_prefix = next((p for p in PREFIXES if f"{p}mtp.norm.weight" in self.left), "")
        layout = model_layout(spec)
        if spec.tied_head:
            self.left.pop("lm_head.weight", None)
            if "lm_head.qweight" in self.left:
                layout.linears["lm_head"] = (spec.vocab_size, spec.hidden_size)

        def stored(name: str) -> str:
            return name if name == "lm_head" else (draft_prefix if name.startswith("mtp.") else prefix) + name

        self.tensors = {name: self.left.take(stored(name), shape) for name, shape in layout.tensors.items()}
        self.linears = {name: self._linear(stored(name), shape) for name, shape in layout.linears.items()}
        self.embedding = Linear("embed_tokens", Plain(self.tensors.pop("embed_tokens.weight")))
        self.experts = {}
        for name, shape in layout.experts.items():
            if name.endswith("gate_proj"):
                block = name.removesuffix(".{}.gate_proj")
                stacks = zip(EXPERT_MATRICES, self._experts(stored(block), *shape), strict=True)
                self.experts |= {f"{block}.{{}}.{matrix}": stack for matrix, stack in stacks}
        self.left.refuse_all_but(SKIPPED, spec.family)

    def _weight(self, module: str, shape: Shape) -> Source:
        if quantised := self._metadata.scheme.claim(self.left, module, shape):
            return quantised
        if f"{module}.qweight" in self.left:
            raise CheckpointError(f"{module} is quantised, but config.json has no `quantization_config` for that.")
        return Plain(self.left.take(module if len(shape) == 3 else f"{module}.weight", shape))

    def _linear(self, name: str, shape: Shape) -> Linear:
        biased = f"{name}.bias" in self.left or name.rpartition(".")[2] in self._metadata.biased
        return Linear(name, self._weight(name, shape), self.left.take(f"{name}.bias", shape[:1]) if biased else None)

    def _experts(self, name: str, count: int, width: int, hidden: int) -> list[list[Linear]]:
        """A block's gate, up and down matrices. The file has a module for each, or two stacks."""
        if f"{name}.down_proj" in self.left:
            gate_up = self._weight(f"{name}.gate_up_proj", (count, 2 * width, hidden))
            down = self._weight(f"{name}.down_proj", (count, hidden, width))
            cuts = (gate_up, range(width)), (gate_up, range(width, 2 * width)), (down, range(hidden))
            return [[Linear(name, stack.expert(index, rows)) for index in range(count)] for stack, rows in cuts]
        gates, ups, downs = (
            [self._linear(f"{name}.{index}.{matrix}", shape) for index in range(count)]
            for matrix, shape in zip(EXPERT_MATRICES, [(width, hidden), (width, hidden), (hidden, width)], strict=True)
        )
        for first, *others in (gates + ups, downs):  # each runs as one kernel
            kind = str(first.weight)
            if odd := next((other for other in others if str(other.weight) != kind), None):
                both = f"{first.name} is {kind} and {odd.name} is {odd.weight}"
                raise CheckpointError(f"A layer's experts must be stored alike, but {both}.")
        return [gates, ups, downs]
