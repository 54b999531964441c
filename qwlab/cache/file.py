"""A saved cache: one safetensors file, which depends on neither the page size nor the number of ranks.

Its tensors are `tokens`; `keys.N` and `values.N` [tokens, kv heads, dim] for attention layer N; and `states.L` and
`rings.L`, a slot's tensors for all layers after L tokens. Its metadata has the format, the version and the identity.
"""

import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from qwlab.cache.layout import ITEMSIZE, CacheLayout
from qwlab.errors import RequestError

FORMAT, VERSION = "qwlab-cache", "1"
_CODES = {"int32": "I32", "float32": "F32", "bfloat16": "BF16", "float16": "F16", "float8_e4m3fn": "F8_E4M3"}


class Contents(NamedTuple):
    identity: dict[str, str]  # of what computed it
    tokens: list[int]
    length: int  # the pages cover this many of them
    layers: int  # of attention, with any draft head's
    states: list[int]  # their lengths, the most useful first
    images: tuple[tuple[int, bytes], ...] = ()  # each one's first token and digest, as in a `CacheKey`

    def tensors(self, layout: CacheLayout) -> dict[str, tuple[str, list[int]]]:
        """Each one's dtype and shape, in the file's order. `layout` is the whole model's."""
        tensors = {"tokens": ("int32", [len(self.tokens)])}
        for length in sorted(self.states):
            tensors |= {f"{name}.{length}": (t.dtype, [t.layers, *t.shape]) for name, t in layout.slots.items()}
        for name, t in layout.pages.items():
            tensors |= {f"{name}.{layer}": (t.dtype, [self.length, *t.shape[1:]]) for layer in range(self.layers)}
        return tensors


def write(file: BinaryIO, contents: Contents, layout: CacheLayout, pieces: Iterable[Any]) -> None:
    """`pieces` are the bytes of the tensors, in order. The library would want them all in memory at once."""
    notes = {"identity": contents.identity, "length": contents.length, "layers": contents.layers}
    notes["images"] = [(start, digest.hex()) for start, digest in contents.images]
    metadata = {"format": FORMAT, "version": VERSION, "contents": json.dumps(notes | {"states": contents.states})}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, (dtype, shape) in contents.tensors(layout).items():
        start, end = end, end + math.prod(shape) * ITEMSIZE.get(dtype, 4)
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for piece in pieces:
        file.write(piece)


def read(path: Path, layout: CacheLayout) -> tuple[Contents, bool]:
    """And whether its tensors have the shapes and dtypes of this layout."""
    import safetensors

    if not path.is_file():
        raise RequestError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise RequestError(f"{path} was not written by save_cache.")
            if (version := metadata.get("version")) != VERSION:
                raise RequestError(f"{path} has format version {version!r:.20}, and this release reads {VERSION}.")
            notes, tokens = json.loads(metadata["contents"]), file.get_tensor("tokens").tolist()
            identity, states = dict(notes["identity"]), [int(length) for length in notes["states"]]
            images = tuple((int(start), bytes.fromhex(digest)) for start, digest in notes.get("images", ()))
            contents = Contents(identity, tokens, int(notes["length"]), int(notes["layers"]), states, images)
            found = {
                name: (part.get_dtype(), part.get_shape()) for name in file.keys() for part in [file.get_slice(name)]
            }
            if not (max(states, default=0) <= contents.length <= len(tokens) and contents.layers < len(found)):
                raise ValueError("its lengths disagree")
    except (safetensors.SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise RequestError(f"{path} is cut off or damaged, or is no saved cache ({error}).") from error
    return contents, found == {
        name: (_CODES[dtype], shape) for name, (dtype, shape) in contents.tensors(layout).items()
    }


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes this name once it is whole. Only an earlier saved cache is overwritten."""
    name = None
    try:
        with suppress(FileNotFoundError):
            if path.exists() and not path.is_file():
                raise RequestError(f"{path} is not a file. Give the name of one, such as book.safetensors.")
            with open(path, "rb") as old:
                if (start := old.read(256)) and FORMAT.encode() not in start:
                    raise RequestError(f"{path} exists, and is no saved cache. Choose another name.")
        descriptor, name = tempfile.mkstemp(".partial", ".qwlab-", path.resolve().parent)
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(name, path.resolve())
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if name:
            Path(name).unlink(missing_ok=True)
