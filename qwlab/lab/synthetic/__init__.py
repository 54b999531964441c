"""A full-size checkpoint of random weights in the published layout, for timing and testing without a download."""

import copy
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from qwlab.checks import suggest
from qwlab.errors import ConfigError
from qwlab.lab.stored import MARKER
from qwlab.lab.synthetic.manifest import Manifest, plan_tensors
from qwlab.lab.synthetic.presets import FORMATS, GENERATION, PRESETS
from qwlab.lab.synthetic.shard import write_shard
from qwlab.lab.tiny import write_tokenizer
from qwlab.loader.files import INDEX, read_json
from qwlab.loader.metadata import parse_metadata

VERSION = 1  # of how weights are drawn; results from different versions are not comparable
SHARD_BYTES = 1_750_000_000  # gives Qwen3.5-35B-A3B-GPTQ-Int4 its 14 shards
_DTYPE_ORDER = ("F32", "I32", "BF16", "F16", "F8_E4M3", "U8")  # safetensors lays out a file by type, then by name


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
            pool.submit(write_shard, folder / name, tensors, seed * len(shards) + index, device)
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
