"""One safetensors file of random weights, drawn and written piece by piece."""

import json
import zlib
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwlab.lab.synthetic.manifest import Manifest, Planned
from qwlab.loader.checkpoint import DTYPES

PIECE_BYTES = 32 << 20


class Part(NamedTuple):
    """Bytes `start` to `stop` of a piece, which hold all or some of a tensor from its byte `offset` on."""

    name: str
    planned: Planned
    offset: int
    start: int
    stop: int


def write_shard(path: Path, tensors: Manifest, seed: int, device: torch.device) -> None:
    generator = torch.Generator(device).manual_seed(seed)
    host = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    with open(path, "wb") as file:
        file.write(_header(tensors))
        for parts in _pieces(tensors):
            piece = host[: parts[-1].stop]
            draw = _draw_codes if parts[0].planned.quant else _draw_floats
            piece.copy_(draw(parts, generator).view(torch.uint8))
            _fill_indexes(piece, parts)
            file.write(piece.numpy().data)


def _header(tensors: Manifest) -> bytes:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, planned in tensors.items():
        start, end = end, end + planned.size
        header[name] = {"dtype": planned.dtype, "shape": planned.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _pieces(tensors: Manifest) -> Iterator[list[Part]]:
    """The file's data in pieces of one type, so that one call draws many small tensors."""
    for _, alike in groupby(tensors.items(), lambda item: (item[1].dtype, item[1].quant and item[1].quant.bits)):
        parts: list[Part] = []
        for name, planned in alike:
            offset, size = 0, planned.size
            while offset < size:
                start = parts[-1].stop if parts else 0
                stop = min(start + size - offset, PIECE_BYTES)
                parts.append(Part(name, planned, offset, start, stop))
                offset += stop - start
                if stop == PIECE_BYTES:
                    yield parts
                    parts = []
        if parts:
            yield parts


def _draw_floats(parts: list[Part], generator: torch.Generator) -> Tensor:
    dtype = DTYPES[parts[0].planned.dtype]
    if dtype == torch.uint8:  # pairs of e2m1 codes, whose mean is zero
        return torch.randint(256, (parts[-1].stop,), dtype=dtype, generator=generator, device=generator.device)
    values = torch.empty(parts[-1].stop // dtype.itemsize, dtype=torch.float32, device=generator.device)
    for (mean, std), alike in groupby(parts, lambda part: (part.planned.mean, part.planned.std)):
        run = list(alike)
        values[run[0].start // dtype.itemsize : run[-1].stop // dtype.itemsize].normal_(mean, std, generator=generator)
    return values.to(dtype)


def _draw_codes(parts: list[Part], generator: torch.Generator) -> Tensor:
    """Uniform codes, but with 0 moved to mid-range. Any mean would add one direction to every token's state."""
    assert parts[0].planned.quant is not None
    bits = parts[0].planned.quant.bits
    shape, device = (parts[-1].stop // 4,), generator.device
    words = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator, device=device)
    any_set = words
    for shift in (1, 2) if bits == 4 else (1, 2, 4):
        any_set = any_set | (any_set >> shift)
    return words | ((~any_set & _lowest_bits(bits)) << (bits - 1))


def _fill_indexes(piece: Tensor, parts: list[Part]) -> None:
    """Replace the random bytes of qzeros and g_idx."""
    if parts[0].planned.quant is None:
        return
    words = piece.numpy().view(np.uint32)
    for name, planned, offset, start, stop in parts:
        quant = planned.quant
        assert quant is not None
        if name.endswith(".qzeros"):
            # Qwen's symmetric files store the zero itself although they are labelled version 1.
            zero = 2 ** (quant.bits - 1) - (0 if quant.sym or quant.v2 else 1)
            words[start // 4 : stop // 4] = zero * _lowest_bits(quant.bits)
        elif name.endswith(".g_idx"):
            (inputs,) = planned.shape
            groups = _groups(inputs, quant.group_size if quant.group_size > 0 else inputs)
            if quant.desc_act:
                groups = np.random.default_rng(zlib.crc32(name.encode())).permutation(groups)
            words[start // 4 : stop // 4] = groups[offset // 4 : (offset + stop - start) // 4]


@cache
def _groups(inputs: int, group: int) -> np.ndarray:
    return np.arange(inputs, dtype=np.uint32) // group


def _lowest_bits(bits: int) -> int:
    return 0x11111111 if bits == 4 else 0x01010101
