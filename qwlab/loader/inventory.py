"""Matches a checkpoint's tensors to those that its spec implies, before any weight is read.

Every tensor is either claimed here or on the skip list, and every claim has the right shape and type.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed, read_headers
from qwlab.loader.configs import Metadata
from qwlab.loader.files import list_files, weight_files
from qwlab.loader.layout import EXPERT_MATRICES, model_layout
from qwlab.loader.sources import Form, Plain, Source

# Other parts of the model, a trainer's value head, and scales for activations and the KV cache, which stay at 16 bits.
_UNUSED = r"rotary_emb\.inv_freq|(input|input_global|activation|[qkv])_scale|input_zero_point"
SKIPPED = rf"(.*\.)?(mtp|visual|v_head)\.|.*\.({_UNUSED})$"


class Linear(NamedTuple):
    """One linear module in the files."""

    name: str
    weight: Source
    bias: TensorInfo | None = None
    bias_order: Tensor | None = None  # where each output's bias lies in the file


class Shards(NamedTuple):
    folder: Path
    paths: list[Path]
    tensors: dict[str, TensorInfo]

    def prefix_of(self, ending: str) -> str | None:
        """Each wrapper that a model was saved in adds to the front of its names."""
        names = (name for name in self.tensors if name.endswith(ending))
        prefixes = (name.removesuffix(ending) for name in names)
        return next((prefix for prefix in prefixes if not re.search(r"(^|\.)(mtp|visual)\.", prefix)), None)

    @property
    def head(self) -> str | None:
        return next((name.rpartition(".")[0] for name in self.tensors if "lm_head." in name), None)


def read_shards(folder: Path) -> Shards:
    """The plan and then the load ask for them, and 100,000 tensors take over a second, so the last answer is kept."""
    stats = {name: (folder / name).stat() for name in sorted(list_files(folder))}
    return _read_shards(
        folder.absolute(), tuple((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in stats.items())
    )


def forget_shards() -> None:
    """So many objects would slow the garbage collector while the model runs."""
    _read_shards.cache_clear()


@lru_cache(1)
def _read_shards(folder: Path, stamps: tuple[tuple[str, int, int, int], ...]) -> Shards:
    names, homes = weight_files(str(folder), folder, [name for name, *_ in stamps])
    paths = [folder / name for name in names]
    return Shards(folder, paths, read_headers(paths, homes))


class Inventory:
    """A subclass fills these from its kind of file. The dicts are keyed as in a Layout."""

    paths: list[Path]
    left: Unclaimed
    embedding: Linear
    tensors: dict[str, TensorInfo]
    linears: dict[str, Linear]
    experts: dict[str, list[Linear]]

    @property
    def forms(self) -> dict[str, Form | None]:
        """By module, the first expert standing for all."""
        modules = self.linears | {name.format(0): experts[0] for name, experts in self.experts.items()}
        return {name: module.weight.form for name, module in modules.items()}

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        """One of `tensors` as read, to what the original checkpoint holds."""
        return tensor


class SafetensorsInventory(Inventory):
    def __init__(self, shards: Shards, metadata: Metadata, *, sample: bool = False) -> None:
        """With `sample`, only each block's first expert is looked at."""
        self.paths, self._metadata, spec = shards.paths, metadata, metadata.spec
        self.left = Unclaimed(shards.tensors, shards.folder, "config.json")
        prefix, head = shards.prefix_of("embed_tokens.weight"), shards.head or "lm_head"
        if prefix is None:
            prefix = shards.prefix_of("layers.0.input_layernorm.weight") or metadata.prefix
        if spec.tied_head and (copy := self.left.pop(f"{head}.weight", None)):
            self.left.setdefault(f"{prefix}embed_tokens.weight", copy)  # safetensors keeps either name of a tied pair
        draft_prefix, layout = shards.prefix_of("mtp.norm.weight") or "", model_layout(spec)

        def stored(name: str) -> str:
            return head if name == "lm_head" else (draft_prefix if name.startswith("mtp.") else prefix) + name

        self.tensors = {name: self.left.take(stored(name), shape) for name, shape in layout.tensors.items()}
        self.linears = {name: self._linear(stored(name), shape) for name, shape in layout.linears.items()}
        self.embedding = Linear("embed_tokens", Plain(self.tensors.pop("embed_tokens.weight")))
        self.experts = {}
        for name, shape in layout.experts.items():
            if name.endswith("gate_proj"):
                block = name.removesuffix(".{}.gate_proj")
                stacks = zip(EXPERT_MATRICES, self._experts(stored(block), shape, sample), strict=True)
                self.experts |= {f"{block}.{{}}.{matrix}": stack for matrix, stack in stacks}
        self.left.refuse_all_but(rf"{SKIPPED}|.*\.experts\.(?!0\.)\d" if sample else SKIPPED, spec.family)

    def _weight(self, module: str, shape: Shape) -> Source:
        if quantised := self._metadata.scheme.claim(self.left, module, shape):
            return quantised
        if f"{module}.qweight" in self.left or f"{module}.weight_packed" in self.left:
            raise CheckpointError(f"{module} is quantised, but config.json has no `quantization_config` for that.")
        return Plain(self.left.take(module if len(shape) == 3 else f"{module}.weight", shape))

    def _linear(self, name: str, shape: Shape) -> Linear:
        biased = f"{name}.bias" in self.left or name.rpartition(".")[2] in self._metadata.biased
        return Linear(name, self._weight(name, shape), self.left.take(f"{name}.bias", shape[:1]) if biased else None)

    def _experts(self, name: str, shape: Shape, sample: bool) -> list[list[Linear]]:
        """A block's gate, up and down matrices. The file has a module for each, or two stacks."""
        count, width, hidden = shape
        indices = range(1 if sample else count)
        if f"{name}.down_proj" in self.left:
            gate_up = self._weight(f"{name}.gate_up_proj", (count, 2 * width, hidden))
            down = self._weight(f"{name}.down_proj", (count, hidden, width))
            cuts = (gate_up, range(width)), (gate_up, range(width, 2 * width)), (down, range(hidden))
            return [[Linear(name, stack.expert(index, rows)) for index in indices] for stack, rows in cuts]
        gates, ups, downs = (
            [self._linear(f"{name}.{index}.{matrix}", size) for index in indices]
            for matrix, size in zip(EXPERT_MATRICES, [(width, hidden), (width, hidden), (hidden, width)], strict=True)
        )
        for first, *others in (gates + ups, downs):  # each runs as one kernel
            kind = str(first.weight)
            if odd := next((other for other in others if str(other.weight) != kind), None):
                both = f"{first.name} is {kind} and {odd.name} is {odd.weight}"
                raise CheckpointError(f"A layer's experts must be stored alike, but {both}.")
        return [gates, ups, downs]
