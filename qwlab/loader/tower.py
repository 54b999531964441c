"""A checkpoint's vision tower: whether it has one that qwlab runs, and its tensors."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import DTYPES, FLOATS, TensorInfo, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.files import PROCESSOR_FILES, read_json
from qwlab.spec import ModelSpec, VisionSpec

SECTIONS = [11, 11, 10]  # of the text model's rotary pairs, how many turn by time, row and column
ALIGNMENT = 128  # elements
READERS = 4
_SIZES = {
    "depth": "depth",
    "width": "hidden_size",
    "heads": "num_heads",
    "mlp_width": "intermediate_size",
    "out_width": "out_hidden_size",
    "patch": "patch_size",
    "frames": "temporal_patch_size",
    "merge": "spatial_merge_size",
    "positions": "num_position_embeddings",
}


class TowerFiles(NamedTuple):
    """Where there is no `spec`, `absent` says why. A fault in the tower must not keep a model from running text."""

    spec: VisionSpec | None = None
    absent: str = "This model has no vision tower."
    paths: tuple[Path, ...] = ()
    tensors: dict[str, list[TensorInfo]] = {}  # as in `VisionSpec.shapes`; several are stacked along the frames


def find_tower(find: Callable[..., TowerFiles], *args: Any) -> TowerFiles:
    try:
        return find(*args)
    except CheckpointError as error:
        return TowerFiles(absent=f"This model's vision tower cannot be used: {error}")


def tower_in_config(top: Fields, text: ModelSpec) -> TowerFiles:
    if not (top.has("vision_config") and text.family.startswith("qwen3_5")):
        return TowerFiles()
    config = top.section("vision_config")
    config.choice("hidden_act", ("gelu_pytorch_tanh",))
    config.require(config.size("in_channels", 3) == 3, "in_channels", "qwlab reads RGB")
    config.require(not config.get("deepstack_visual_indexes", list, []), "deepstack_visual_indexes", "it must be empty")
    sizes: dict[str, Any] = {name: config.size(key) for name, key in _SIZES.items()}
    axes = axes_of(top.section("text_config").section("rope_parameters"), "mrope_section", text)
    return TowerFiles(checked(VisionSpec(**sizes, axes=axes), text, config.where))


def axes_of(settings: Fields, key: str, text: ModelSpec) -> tuple[int, ...]:
    """The sections are interleaved, whatever the `rope_type`: time, row, column, time and so on."""
    sections = settings.get(key, list, SECTIONS)
    settings.require(len(sections) >= 3 and all(type(n) is int for n in sections), key, "it must be three counts")
    return tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(text.attention.rope.dims // 2))


def checked(spec: VisionSpec, text: ModelSpec, where: str) -> VisionSpec:
    if spec.out_width != text.hidden_size:
        raise CheckpointError(f"{where} is for a model of width {spec.out_width}, and this has {text.hidden_size}.")
    if spec.width % (4 * spec.heads) or math.isqrt(spec.positions) ** 2 != spec.positions or spec.depth > 1024:
        raise CheckpointError(f"{where} has sizes that no tower can have.")
    return spec


def channel_values(settings: Fields, key: str) -> tuple[float, ...]:
    values = settings.get(key, list, [0.5] * 3)
    usable = len(values) == 3 and all(isinstance(x, int | float) and (x > 0 or "std" not in key) for x in values)
    settings.require(usable, key, "it must be a number for each channel")
    return tuple(values)


def tower_in_folder(found: TowerFiles, folder: Path, paths: list[Path], tensors: dict[str, TensorInfo]) -> TowerFiles:
    """What the config promised, as the processor's settings and the shards have it."""
    if (spec := found.spec) is None:
        return found
    ending = "visual.pos_embed.weight"
    if (name := next((name for name in tensors if name.endswith(ending)), None)) is None:
        return TowerFiles(absent="This checkpoint was saved without its vision tower.")
    prefix, left = name.removesuffix("pos_embed.weight"), Unclaimed(tensors, folder, "config.json")
    taken = {name: [left.take(prefix + name, shape, FLOATS)] for name, shape in spec.shapes().items()}
    if unused := [name for name in left if name.startswith(prefix)]:
        raise CheckpointError(f"{folder} holds {min(unused)}, which the tower does not use.")
    settings = Fields({})
    for path in filter(Path.exists, (folder / name for name in PROCESSOR_FILES)):
        whole = Fields(read_json(path), path.name)
        if path.name == PROCESSOR_FILES[0] or whole.has("image_processor"):
            settings = whole.section("image_processor") if whole.has("image_processor") else whole
    size = settings.section("size")
    least = settings.size("min_pixels", size.size("shortest_edge", spec.least_pixels))
    most = settings.size("max_pixels", size.size("longest_edge", spec.most_tokens * spec.token_side**2))
    mean, std = channel_values(settings, "image_mean"), channel_values(settings, "image_std")
    spec = replace(spec, mean=mean, std=std, least_pixels=least, most_tokens=max(most // spec.token_side**2, 1))
    return TowerFiles(spec, paths=tuple(paths), tensors=taken)


def load_tower(files: TowerFiles, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """They share one allocation, so the allocator leaves no gaps among them."""
    assert files.spec
    shapes = files.spec.shapes()
    sizes = [-(-math.prod(shape) // ALIGNMENT) * ALIGNMENT for shape in shapes.values()]
    tensors, whole = {}, torch.empty(sum(sizes), dtype=dtype, device=device)
    with ThreadPoolExecutor(READERS) as pool:
        read = pool.map(lambda name: [_read(files.paths[entry.shard], entry) for entry in files.tensors[name]], shapes)
        for (name, shape), place, parts in zip(shapes.items(), whole.split(sizes), read, strict=True):
            stored = parts[0] if len(parts) == 1 else torch.stack(parts, 2)
            tensors[name] = place[: math.prod(shape)].view(shape).copy_(stored).detach()
    return tensors


def _read(path: Path, entry: TensorInfo) -> Tensor:
    try:
        data = np.fromfile(path, np.uint8, entry.size, offset=entry.offset)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) < entry.size:
        raise CheckpointError(f"{path} was cut off while it was being read.")
    if entry.dtype in FLOATS:
        return torch.from_numpy(data).view(DTYPES[entry.dtype]).view(entry.shape)
    import gguf

    return torch.from_numpy(
        gguf.dequantize(data.reshape(entry.shape[0], -1), gguf.GGMLQuantizationType[entry.dtype])
    ).view(entry.shape)
