"""From a path or a hub id to a local folder or GGUF file, with errors that say what is wrong with it."""

import glob
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id

from qwlab.errors import CheckpointError, DownloadError
from qwlab.loader.files import INDEX, PICKLES, first_bytes, no_weights_error, shard_paths
from qwlab.loader.formats.gguf.header import MAGIC, part_names

CONFIGS = ("config.json", "generation_config.json", "quantize_config.json")
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
ANSWER_TIMEOUT_S = 5

# Picks what is needed from the names of a folder's files, or raises a CheckpointError that says what it lacks.
Chooser = Callable[[list[str]], list[str]]


def locate(model: str, *, weights: bool = True) -> Path:
    """The absolute path of the model's folder or GGUF file. With `weights=False` a folder may hold only the configs."""
    path, (repository, _, name) = Path(os.path.expanduser(model)), model.partition(":")
    if os.path.isfile(path) and (path.suffix.lower() == ".gguf" or first_bytes(path).startswith(MAGIC)):
        return path.absolute()  # Ollama keeps GGUF files under other names
    if path.suffix.lower() != ".gguf" or os.path.isdir(path):
        return find_folder(model, partial(_choose_model_files, model, weights))
    if not _is_hub_id(repository) or {"", ".", ".."} & set(name.split("/")):
        raise CheckpointError(f"There is no file {model!r}. One on the hub is named as owner/model:file.gguf.")
    choose = partial(_choose_gguf_parts, repository, name)
    if folder := _download(repository, choose) if weights else _cached(repository, choose):
        return folder / part_names(name)[0]
    command = shlex.join(["hf", "download", repository, *choose(_list_files(repository)[1])])
    raise CheckpointError(f"Planning for {model} needs the file itself. Start an engine on it, or run `{command}`.")


def find_folder(name: str, choose: Chooser) -> Path:
    """A local folder that has the files which `choose` wants, or else a download of them."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if path.suffix.lower() in PICKLES:
            raise no_weights_error(name, [path.name.lower()])
        raise CheckpointError(f"{name} is a file. Name the folder that holds the settings and the weights.")
    if name and os.path.isdir(path):
        try:
            choose(os.listdir(path))
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
        return path.absolute()
    if not _is_hub_id(name):
        raise CheckpointError(f"There is no folder {name!r}, and it is not a hub id such as Qwen/Qwen3.5-0.8B.")
    return _download(name, choose)


def _is_hub_id(name: str) -> bool:
    with suppress(ValueError):
        validate_repo_id(name)
        return "/" in name
    return False


def _choose_model_files(model: str, weights: bool, names: list[str]) -> list[str]:
    shards = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if not shards and (weights or "config.json" not in names):
        raise no_weights_error(model, names)
    if "config.json" not in names:
        raise CheckpointError(f"{model} has no config.json, so qwlab cannot run it.")
    # Some repositories hold a second copy of the weights, such as consolidated.safetensors.
    shards = [name for name in shards if name.startswith("model")] or shards
    return [name for name in ([*CONFIGS, *TOKENIZER_FILES, INDEX, *shards] if weights else CONFIGS) if name in names]


def _choose_gguf_parts(repository: str, name: str, names: list[str]) -> list[str]:
    if missing := [part for part in part_names(name) if part not in names]:
        others = [other for other in names if other.lower().endswith(".gguf")]
        hint = no_weights_error(repository, others) if others else "It has no GGUF files."
        raise CheckpointError(f"{repository} has no file {missing[0]}. {hint}")
    return part_names(name)


def _download(repository: str, choose: Chooser) -> Path:
    """A folder with the chosen files, all from one commit. If the hub does not answer, the cached one serves."""
    try:
        commit, names = _list_files(repository)
    except DownloadError:
        if folder := _cached(repository, choose):
            return folder
        raise
    wanted, folder = choose(names), _snapshots(repository) / commit
    if all((folder / name).exists() for name in wanted):  # which spares a second question, and the progress bars
        return folder
    with _explained(repository):
        return Path(snapshot_download(repository, allow_patterns=[glob.escape(name) for name in wanted]))


def _list_files(repository: str) -> tuple[str, list[str]]:
    """And their commit. A download has no quick time-out, so this question comes first."""
    with _explained(repository):
        listing = HfApi().model_info(repository, timeout=ANSWER_TIMEOUT_S)
    return str(listing.sha), [file.rfilename for file in listing.siblings or []]


def _snapshots(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "snapshots")


def _cached(repository: str, choose: Chooser) -> Path | None:
    """The newest snapshot that holds what is needed."""
    for folder in sorted(_snapshots(repository).glob("*"), key=os.path.getmtime, reverse=True):
        with suppress(CheckpointError):
            wanted = choose([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()])
            if INDEX in wanted:
                shard_paths(folder)
            return folder
    return None


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # They share no base class: the client's, its HTTP library's and the file system's.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(".")
        if (status := getattr(getattr(error, "response", None), "status_code", None)) in (401, 403, 404):
            cause = f"the hub answered {status}. Check the name, and set HF_TOKEN if the model is gated or private"
        raise DownloadError(f"{repository} is not a local folder and could not be downloaded: {cause}.") from error
