"""A full-size checkpoint of random weights in the published layout, for timing and testing without a download."""

import copy
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwlab.checks import suggest
from qwlab.errors import ConfigError
from qwlab.lab.stored import MARKER
from qwlab.lab.synthetic.manifest import Manifest, Planned, plan_tensors
from qwlab.lab.synthetic.presets import FORMATS, GENERATION, PRESETS
from qwlab.lab.tiny import write_tokenizer
from qwlab.loader.checkpoint import DTYPES
from qwlab.loader.files import INDEX, read_json
from qwlab.loader.metadata import parse_metadata

VERSION = 1  # of how weights are drawn; results from different versions are not comparable
SHARD_BYTES = 1_750_000_000  # gives Qwen3.5-35B-A3B-GPTQ-Int4 its 14 shards
PIECE_BYTES = 32 << 20
_DTYPE_ORDER = ("F32", "I32", "BF16", "F16", "F8_E4M3", "U8")  # safetensors lays out a file by type, then by name


class Part(NamedTuple):
    """Bytes `start` to `stop` of a piece, which hold all or some of a tensor from its byte `offset` on."""

    name: str
    planned: Planned
    offset: int
    start: int
    stop: int


def write_random_checkpoint(
    folder: Path | str,
    preset_or_config: str | dict[str, Any],
    *,
    layers: int | None = None,
    format: str | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> Path:
    """From a preset's name, a config.json's path or its contents. `layers` keeps the first few and only the text.

    `format`, one of FORMATS, replaces the model's own. Values are drawn on `device`, by default a GPU if there is one,
    and depend on its kind as well as on the seed.
    """
    folder, config = Path(folder).expanduser(), _resolve(preset_or_config, layers)
    if format is not None:
        if format not in FORMATS:
            raise ConfigError(f"{format!r} is not a format of random weights; {suggest(format, FORMATS, 'formats')}")
        config["quantization_config"] = FORMATS[format]
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    manifest = plan_tensors(config, extras=layers is None)
    shards, total = plan_shards(manifest), sum(planned.size for planned in manifest.values())
    _prepare(folder, total)
    (folder / MARKER).write_text(json.dumps({"version": VERSION, "seed": seed, "device": device.type}))

    with ThreadPoolExecutor(min(len(shards), os.cpu_count() or 1, 16)) as pool:
        jobs = [
            pool.submit(_write_shard, folder / name, tensors, seed * len(shards) + index, device)
            for index, (name, tensors) in enumerate(shards.items())
        ]
        for job in jobs:
            job.result()
    if device.type == "cuda":
        torch.cuda.empty_cache()

    metadata = parse_metadata(config, {}, {})
    homes = {tensor: name for name, tensors in shards.items() for tensor in tensors}
    generation = GENERATION.get(metadata.stop_ids, {"eos_token_id": list(metadata.stop_ids)})
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}))
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tokenizer(folder, images=layers is None and metadata.tower.spec is not None)
    return folder


def plan_shards(manifest: Manifest) -> dict[str, Manifest]:
    """Files of nearly equal size. A cut may fall inside a module, as it does in published checkpoints."""
    sizes = {name: manifest[name].size for name in sorted(manifest)}
    total = sum(sizes.values())
    count, position = -(-total // SHARD_BYTES), 0
    members: dict[int, list[str]] = {}
    for name, size in sizes.items():
        members.setdefault(position * count // total, []).append(name)
        position += size
    shards = {}
    for number, names in enumerate(members.values(), 1):
        names.sort(key=lambda name: _DTYPE_ORDER.index(manifest[name].dtype))
        shards[f"model.safetensors-{number:05}-of-{len(members):05}.safetensors"] = {n: manifest[n] for n in names}
    return shards


def _resolve(source: str | dict[str, Any], layers: int | None) -> dict[str, Any]:
    if isinstance(source, str):
        if source.removeprefix("Qwen/") in PRESETS:
            source = PRESETS[source.removeprefix("Qwen/")]
        elif Path(source).is_file():
            source = read_json(Path(source))
        else:
            raise ConfigError(f"{source!r} is neither a config.json nor one of the presets: {', '.join(PRESETS)}.")
    config = copy.deepcopy(source)
    if layers is not None:
        depth = len(parse_metadata(config, {}, {}).spec.blocks)
        if not 1 <= layers <= depth:
            raise ConfigError(f"layers must be between 1 and {depth}, not {layers}.")
        text = config.get("text_config") or config
        text["num_hidden_layers"] = layers
        if text.get("layer_types"):
            text["layer_types"] = text["layer_types"][:layers]
        if "mtp_num_hidden_layers" in text:
            text["mtp_num_hidden_layers"] = 0
    return config


def _prepare(folder: Path, total_bytes: int) -> None:
    """Only an earlier random checkpoint is ever overwritten: real weights take hours to fetch again."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / MARKER).exists() and any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty and does not hold random weights. Name a new folder.")
    for path in [*folder.glob("model.safetensors-*.safetensors"), *folder.glob("config.json")]:
        path.unlink()
    if (free_bytes := shutil.disk_usage(folder).free) < total_bytes:
        raise ConfigError(f"The checkpoint takes {total_bytes / 1e9:.1f} GB; {folder} has {free_bytes / 1e9:.1f} free.")


def _write_shard(path: Path, tensors: Manifest, seed: int, device: torch.device) -> None:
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
