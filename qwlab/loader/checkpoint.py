"""Where each tensor of a checkpoint lies, and which of them the model has claimed."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch

from qwlab.errors import CheckpointError
from qwlab.loader.files import refuse_lfs_pointer

Shape = tuple[int, ...]
DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}
DTYPES |= {"U8": torch.uint8, "I8": torch.int8, "F8_E4M3": torch.float8_e4m3fn}
FLOATS = ("BF16", "F16", "F32", "F64")


class TensorInfo(NamedTuple):
    shard: int
    offset: int
    size: int  # in bytes
    dtype: str  # as safetensors spells it
    shape: Shape

    def rows(self, start: int, stop: int) -> "TensorInfo":
        step = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return TensorInfo(self.shard, self.offset + start * step, shape[0] * step, self.dtype, shape)

    def item(self, index: int) -> "TensorInfo":
        return self.rows(index, index + 1)._replace(shape=self.shape[1:])


def read_headers(paths: Sequence[Path], homes: Mapping[str, str]) -> dict[str, TensorInfo]:
    """Of safetensors files. The library checks them, but does not tell the offsets.

    A tensor that is in two of them comes from the one that `homes` names.
    """
    tensors: dict[str, TensorInfo] = {}
    for shard, path in enumerate(paths):
        refuse_lfs_pointer(path)
        try:
            with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
                header, base = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"{path} is cut off or damaged ({error}). Download it again.") from error
        if (header.pop("__metadata__", None) or {}).get("format") == "mlx":
            raise CheckpointError(f"{path} was converted for MLX, which changes its norms. Use the original model.")
        for name, fields in header.items():
            if name in tensors and name in homes:
                if Path(homes[name]).name != path.name:
                    continue
            elif name in tensors:
                raise CheckpointError(f"{name} is in both {paths[tensors[name].shard]} and {path}.")
            start, stop = fields["data_offsets"]
            tensors[name] = TensorInfo(shard, base + start, stop - start, fields["dtype"], tuple(fields["shape"]))
    return tensors


class Unclaimed(dict[str, TensorInfo]):
    """The tensors of `path` that nothing has taken yet. `settings` names what implies their shapes."""

    def __init__(self, tensors: dict[str, TensorInfo], path: Path, settings: str) -> None:
        super().__init__(tensors)
        self.path, self.settings, self.taken_bytes = path, settings, 0

    def take(self, name: str, shape: Shape, dtypes: tuple[str, ...] = FLOATS) -> TensorInfo:
        """Axes of length one do not count, since converters drop them."""
        tensor = self.pop(name, None)
        if tensor is None:
            problem = f"{self.path} lacks the tensor {name}. {self._likest(name)}"
        elif tensor.dtype not in dtypes:
            problem = f"{name} is stored as {tensor.dtype}, but with this {self.settings} must be {'/'.join(dtypes)}."
        elif tensor.shape == shape or [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]:
            self.taken_bytes += tensor.size
            return tensor if tensor.shape == shape else tensor._replace(shape=shape)
        else:
            problem = f"{name} has shape {list(tensor.shape)}, but {self.settings} implies {list(shape)}."
        # A GPU reads the draft head unasked, so the user may never have heard of it.
        hint = " SPECULATION=ngram or off runs without the MTP head." if "mtp." in name else ""
        raise CheckpointError(problem + hint)

    def _likest(self, name: str) -> str:
        """What the file has of the same module, else under another prefix, else at all."""
        module, ending = name.rpartition(".")[0] + ".", ".".join(name.split(".")[-2:])
        found = [other for other in self if other.startswith(module)] or [o for o in self if o.endswith(ending)]
        return f"It has {', '.join(sorted(found or self)[:4])}." if self else "It has no others."

    def refuse_all_but(self, skipped: str, family: str) -> None:
        if unread := sorted(filterfalse(re.compile(skipped).match, self)):
            more = f" and {len(unread) - 3:,} more" if len(unread) > 3 else ""
            raise CheckpointError(
                f"{self.path} holds {', '.join(unread[:3])}{more}, which a {family} model with this "
                f"{self.settings} does not use. Running without them could give wrong answers."
            )
