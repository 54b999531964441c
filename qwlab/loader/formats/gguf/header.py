"""What a GGUF file, or the parts of a split one, says before its weights: its settings and where each tensor lies."""

import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import FLOATS, TensorInfo
from qwlab.loader.files import first_bytes, refuse_lfs_pointer

MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    paths: tuple[Path, ...]
    values: dict[str, Any] = field(repr=False)
    entries: dict[str, TensorInfo] = field(repr=False)  # with ggml's names for types, and shapes in torch's order


def part_names(name: str) -> list[str]:
    """Every part of the split file that this one belongs to; or just itself."""
    match = _PART.fullmatch(name)
    parts = [f"{match[1]}-{part + 1:05}-of-{match[2]}{match[3]}" for part in range(int(match[2]))] if match else []
    return parts if name in parts else [name]


def decodable_types() -> tuple[str, ...]:
    """Floats, and whatever else the gguf package can expand."""
    import gguf

    return tuple(dict.fromkeys((*FLOATS, *(kind.name for kind in gguf.quants._type_traits))))


def read_header(path: Path) -> Header:
    paths = tuple(path.with_name(name) for name in part_names(path.name))
    if missing := [part.name for part in paths if not part.is_file()]:
        raise CheckpointError(f"{path} is part of a split file that lacks {', '.join(missing)}. Download every part.")
    header = Header(paths, {}, {})
    for shard, part in enumerate(paths):
        values, entries = _read_part(part, shard)
        count, number = values.get("split.count") or 1, values.get("split.no", 0)
        if (count, number) != (len(paths), shard):
            raise CheckpointError(
                f"{part} says that it is part {number + 1} of {count}, but its name does not. "
                "A split file's parts are found by names such as model-00001-of-00003.gguf."
            )
        if twice := entries.keys() & header.entries.keys():
            raise CheckpointError(f"{part} holds {min(twice)}, and so does an earlier part. Download them again.")
        header.values.update(values | header.values)
        header.entries.update(entries)
    return header


def _read_part(path: Path, shard: int) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
    refuse_lfs_pointer(path)
    if not MAGIC.startswith((start := first_bytes(path))[:4]):
        raise CheckpointError(f"{path} is not a GGUF file: it starts with {start[:8]!r}.")
    try:
        reader = _reader_type()(path)
        values = {key: item.contents() for key, item in reader.fields.items()}
    except (ArithmeticError, LookupError, RecursionError, ValueError, struct.error) as error:
        raise CheckpointError(
            f"{path} ({path.stat().st_size:,} bytes) is cut off, damaged or too new for the gguf package, which says: "
            f"{str(error)[:200]}. Download it again."
        ) from error
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    return values, {
        t.name: TensorInfo(shard, t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape.tolist()[::-1]))
        for t in reader.tensors
    }


def _reader_type() -> Any:
    from gguf import GGUFReader, GGUFValueType

    class Reader(GGUFReader):
        """The package makes numpy arrays for each element of a list, which is slow for a vocabulary. This does not."""

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
            if raw_type == GGUFValueType.ARRAY and self.byte_order == "I":
                data, at = self.data.data, orig_offs + 12
                kind, count = struct.unpack_from("<IQ", data, orig_offs)
                types = [GGUFValueType.ARRAY, GGUFValueType(kind)]
                if kind in self.gguf_scalar_to_np:
                    numbers = self._get(at, self.gguf_scalar_to_np[kind], count)
                    return 12 + count * numbers.itemsize, [numbers], [0], types
                if kind == GGUFValueType.STRING:
                    texts = []
                    for _ in range(count):
                        first = at + 8
                        at = first + struct.unpack_from("<Q", data, at)[0]
                        texts.append(data[first:at])
                    return at - orig_offs, texts, list(range(count)), types
            return super()._get_field_parts(orig_offs, raw_type)

    return Reader
