"""Which files of a model folder hold what, and reading the JSON ones."""

import os
import re
from pathlib import Path
from typing import Any

from qwlab.errors import CheckpointError
from qwlab.loader.fields import Fields
from qwlab.textfile import parse_json, read_text

INDEX = "model.safetensors.index.json"
QUANT_FILES = ("quantize_config.json", "hf_quant_config.json", "quant_config.json")  # for settings not in config.json
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")  # of images
PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.")


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    value = parse_json(read_text(path, CheckpointError), path, CheckpointError)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object.")
    return value


def weight_files(model: str, folder: Path, names: list[str]) -> tuple[list[str], dict[str, str]]:
    """Of the files that a model has, those with its weights; and each tensor's file, if an index in `folder` says."""
    homes: dict[str, str] = {}
    if INDEX in names:
        weight_map = Fields(read_json(folder / INDEX), INDEX).get("weight_map", dict)
        homes = {tensor: str(file) for tensor, file in weight_map.items()}
        missing = sorted(set(homes.values()).difference(names))
        if homes and not missing:
            return sorted(set(homes.values())), homes
        # Saving a model as one file may leave the index of the shards that it was loaded from.
        if missing and ("model.safetensors" not in names or "model.safetensors" in homes.values()):
            raise CheckpointError(f"{model} lacks {', '.join(missing)}. Download the model again.")
    files = sorted(name for name in names if re.fullmatch(r"[^./][^/]*\.safetensors", name))
    if not files:
        raise no_weights_error(model, names)
    # Some repositories hold a second copy of the weights, such as consolidated.safetensors.
    shards = ["model.safetensors"] if "model.safetensors" in files else [n for n in files if n.startswith("model")]
    return sorted({*shards, *(name for name in files if "mtp" in name)}) if shards else files, {}


def list_files(folder: Path) -> list[str]:
    """Those in the folder and in the folders just below it."""
    try:
        below = [f"{path.parent.name}/{path.name}" for path in folder.glob("[!.]*/*")]
        return [name for name in (*os.listdir(folder), *below) if os.path.isfile(folder / name)]
    except OSError as error:
        raise CheckpointError(f"Cannot read {folder}: {error.strerror}.") from error


def no_weights_error(model: str, names: list[str]) -> CheckpointError:
    if ggufs := sorted(name for name in names if name.lower().endswith(".gguf") and not _LATER_PART.search(name)):
        separator = "/" if os.path.isdir(os.path.expanduser(model)) else ":"
        listed = ", ".join(ggufs[:30]) + (f" and {len(ggufs) - 30} more" if len(ggufs) > 30 else "")
        return CheckpointError(f"{model} holds GGUF files. Name one, as in {model}{separator}{ggufs[0]}: {listed}.")
    if any(name.endswith(PICKLES) for name in names):
        return CheckpointError(f"{model} has only pickled weights, which can run code. Convert them to safetensors.")
    return CheckpointError(f"{model} has no .safetensors files.")


def refuse_lfs_pointer(path: Path) -> None:
    if first_bytes(path).startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def first_bytes(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(32)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
