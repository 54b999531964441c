"""Safetensors shards, read lazily: where each tensor lies, checked against the size of its file."""

import json
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from qwlab.errors import CheckpointError
from qwlab.loader.files import LFS_POINTER, lfs_error

DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "I32": torch.int32}
DTYPES |= {"U8": torch.uint8, "F8_E4M3": torch.float8_e4m3fn}
_ITEMSIZES = {name: dtype.itemsize for name, dtype in DTYPES.items()}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Entry(NamedTuple):
    """Where a tensor lies."""

    shard: int
    offset: int
    size: int  # in bytes
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]

    def rows(self, start: int, stop: int) -> "Entry":
        step = self.size // self.shape[0]
        shape = (stop - start, *self.shape[1:])
        return Entry(self.shard, self.offset + start * step, shape[0] * step, self.dtype, shape)

    def item(self, index: int) -> "Entry":
        return self.rows(index, index + 1)._replace(shape=self.shape[1:])


class Checkpoint(ExitStack):
    """Open shards and the entries of all their tensors. Leaving the context closes the files."""

    def __init__(self, paths: Sequence[Path], entries: dict[str, Entry] | None = None) -> None:
        """Without `entries` the files are safetensors, whose headers give them."""
        super().__init__()
        self.files: list[BinaryIO] = []
        self.entries: dict[str, Entry] = entries or {}
        with ExitStack() as opened:
            for path in paths:
                try:
                    self.files.append(opened.enter_context(open(path, "rb")))
                    if entries is None:
                        self._add_shard(path, self.files[-1])
                except OSError as error:
                    raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
            self.push(opened.pop_all())

    def _add_shard(self, path: Path, file: BinaryIO) -> None:
        shard, file_bytes = len(self.files) - 1, os.fstat(file.fileno()).st_size
        header, base = _read_header(path, file, file_bytes)
        for name, fields in header.items():
            try:
                (start, stop), dtype, shape = fields["data_offsets"], fields["dtype"], tuple(fields["shape"])
                size, itemsize = stop - start, _ITEMSIZES.get(dtype)
                sound = type(size) is int and start >= 0 and (not itemsize or size == math.prod(shape) * itemsize)
            except (KeyError, TypeError, ValueError):
                sound = False
            if not sound:
                raise CheckpointError(f"{path} is damaged: the header's entry for {name} makes no sense.")
            if base + stop > file_bytes:
                raise _cut_off(path, file_bytes)
            if name in self.entries:
                raise CheckpointError(f"{name} is in both {self.files[self.entries[name].shard].name} and {path}.")
            self.entries[name] = Entry(shard, base + start, size, dtype, shape)


def _read_header(path: Path, file: BinaryIO, file_bytes: int) -> tuple[dict[str, Any], int]:
    """The header's tensors, and the offset that theirs count from."""
    start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        raise lfs_error(path)
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path} is not a safetensors file.")
    if 8 + length > file_bytes:
        raise _cut_off(path, file_bytes)
    file.seek(8)
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise CheckpointError(f"{path} is damaged: its header is not a JSON object.")
    header.pop("__metadata__", None)
    return header, 8 + length


def _cut_off(path: Path, file_bytes: int) -> CheckpointError:
    return CheckpointError(f"{path} is cut off after {file_bytes:,} bytes. Download it again.")
