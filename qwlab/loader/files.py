"""Which files of a model folder hold what, and reading the JSON ones."""

import os
import re
from pathlib import Path
from typing import Any

from qwlab.errors import CheckpointError
from qwlab.loader.fields import Fields
from qwlab.textfile import parse_json, read_text

INDEX = "model.safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".pkl", ".ckpt")
_LATER_PART = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.")


def read_json(path: Path) -> dict[str, Any]:
    refuse_lfs_pointer(path)
    value = parse_json(read_text(path, CheckpointError), path, CheckpointError)
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} should hold a JSON object.")
    return value


def shard_paths(folder: Path) -> list[Path]:
    """The weight files, all of which exist."""
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / INDEX).exists():
        names = Fields(read_json(folder / INDEX), INDEX).get("weight_map", dict).values()
        paths = [folder / name for name in sorted(set(map(str, names)))]
    else:
        paths = sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        raise no_weights_error(str(folder), [path.name for path in folder.glob("*")])
    if missing := [path.name for path in paths if not path.is_file()]:
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}. Download the model again.")
    return paths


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
