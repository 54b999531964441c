"""A path or a hub id to a folder or a GGUF file on this machine, downloading only the files that qwlab reads."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from qwlab.errors import CheckpointError, DownloadError
from qwlab.loader.files import INDEX, PICKLES, no_weights_error, shard_paths
from qwlab.loader.formats.gguf.header import MAGIC, part_names

CONFIGS = ("config.json", "generation_config.json", "quantize_config.json")
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tokenizer.model", "chat_template.jinja", "chat_template.json"),
)
ANSWER_TIMEOUT_S = 5

# Picks the files to download from the names of a repository's, or raises a CheckpointError that says what it lacks.
Chooser = Callable[[list[str]], list[str]]


def locate(model: str, *, weights: bool = True) -> Path:
    """The absolute path of the model's folder or GGUF file. With `weights=False` a folder may hold only the configs."""
    path = Path(os.path.expanduser(model))
    repository, _, name = model.partition(":")
    try:
        if os.path.isfile(path):
            _check_file(path)
        elif model and os.path.isdir(path):
            _check_folder(path, weights)
        elif path.suffix.lower() == ".gguf":
            if not (name and is_hub_id(repository)):
                raise CheckpointError(f"There is no file {model!r}. One on the hub is named as owner/model:file.gguf.")
            path = _download_gguf(repository, name, weights)
        elif is_hub_id(model):
            path = download(model, partial(_choose_model_files, model, weights))
            _check_folder(path, weights)
        else:
            raise CheckpointError(f"There is no folder {model!r}, and it is not a hub id such as Qwen/Qwen3.5-0.8B.")
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return path.absolute()


def is_hub_id(name: str) -> bool:
    """As owner/name, and allowed by the hub, whose client raises its own error at a name such as out/a--b."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", name):
        return False
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def download(repository: str, choose: Chooser) -> Path:
    """A folder with the chosen files, all from one commit. If the hub does not answer, the cached one serves."""
    from huggingface_hub import hf_hub_download

    try:
        names = _list_files(repository)
    except DownloadError:
        if folder := _cached(repository, choose):
            return folder
        raise
    first, *others = choose(names)
    # snapshot_download would ask again with no time-out, and draw its bars at every start of a cached model.
    with _explained(repository):
        folder = Path(hf_hub_download(repository, first)).parents[first.count("/")]
        for name in others:
            hf_hub_download(repository, name, revision=folder.name)
    return folder


def _check_file(path: Path) -> None:
    """Ollama and some downloaders keep GGUF files under other names."""
    with open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".gguf":
            return
    if path.suffix.lower() in PICKLES:
        raise no_weights_error(str(path), [path.name.lower()])
    raise CheckpointError(f"{path} is a file, but not GGUF. Name the folder that holds config.json and the weights.")


def _check_folder(folder: Path, weights: bool) -> None:
    configured = (folder / "config.json").is_file()
    if weights and (configured or any(folder.glob("*.gguf"))):
        shard_paths(folder)
    if not configured:
        raise CheckpointError(f"{folder} has no config.json, so it is not a model's folder.")


def _choose_model_files(repository: str, weights: bool, names: list[str]) -> list[str]:
    wanted = [name for name in CONFIGS if name in names]
    shards = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    if not shards and (weights or "config.json" not in wanted):
        raise no_weights_error(repository, names, ":")
    if "config.json" not in wanted:
        raise CheckpointError(f"{repository} has no config.json, so qwlab cannot run it.")
    if weights:
        # The shards come last, so that a cache which has them all has everything.
        wanted += [name for name in (*TOKENIZER_FILES, INDEX) if name in names]
        # Some repositories hold a second copy of the weights, such as consolidated.safetensors.
        wanted += [name for name in shards if name.startswith("model")] or shards
    return wanted


def _download_gguf(repository: str, name: str, weights: bool) -> Path:
    parts = part_names(name)

    def choose(names: list[str]) -> list[str]:
        if missing := [part for part in parts if part not in names]:
            others = [other for other in names if other.lower().endswith(".gguf")]
            hint = no_weights_error(repository, others, ":") if others else "It has no GGUF files."
            raise CheckpointError(f"{repository} has no file {missing[0]}. {hint}")
        return parts

    if any(step in ("", ".", "..") for step in name.split("/")):
        raise CheckpointError(f"{name} is not the path of a file inside {repository}.")
    if folder := download(repository, choose) if weights else _cached(repository, choose):
        return folder / parts[0]
    choose(_list_files(repository))
    raise CheckpointError(
        f"Planning for {repository}:{name} needs the file itself, which is not downloaded yet. "
        f"Start an engine on it once, or run `hf download {shlex.join([repository, *parts])}`."
    )


def _list_files(repository: str) -> list[str]:
    """Downloads obey HF_HUB_ETAG_TIMEOUT and retry, so this question, whose time-out is ours, comes first."""
    from huggingface_hub import HfApi

    with _explained(repository):
        listing = HfApi().model_info(repository, timeout=ANSWER_TIMEOUT_S)
    return [file.rfilename for file in listing.siblings or []]


def _cached(repository: str, choose: Chooser) -> Path | None:
    """The cache's folder for the repository, if it holds what is needed."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(repository, local_files_only=True, allow_patterns=[]))
        if INDEX in choose([str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]):
            shard_paths(folder)
    except (OSError, CheckpointError):
        return None
    return folder


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # They share no base class: the client's, its HTTP library's and the file system's.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause = f"the hub answered {status}. Check the name, and set HF_TOKEN if the model is gated or private"
        else:
            first_line = str(error).strip().partition("\n")[0]
            cause = f"{type(error).__name__}: {first_line.rstrip('.')}"
        raise DownloadError(f"{repository} is not a local folder and could not be downloaded: {cause}.") from error
