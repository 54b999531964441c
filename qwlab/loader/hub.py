"""A path or a hub id to a folder or a GGUF file on this machine, downloading only the files that qwlab reads."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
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


def locate(model: str, *, weights: bool = True) -> Path:
    """The model's folder or GGUF file. With `weights=False` a folder is only sure to hold the configs."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        return _check_file(path)
    if path.suffix.lower() == ".gguf" and not os.path.isdir(path):
        repository, _, name = model.partition(":")
        if name and is_hub_id(repository):
            return _download_gguf(repository, name, weights)
        raise CheckpointError(f"There is no file {model!r}. A GGUF file on the hub is named as owner/model:file.gguf.")
    if model and os.path.isdir(path):
        folder = path
    elif is_hub_id(model):
        folder = _download(model, weights)
    else:
        raise CheckpointError(f"There is no folder {model!r}, and it is not a hub id such as Qwen/Qwen3.5-0.8B.")
    try:
        _check(folder, weights)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return folder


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


def _check_file(path: Path) -> Path:
    """Ollama and some downloaders keep GGUF files under other names."""
    try:
        with open(path, "rb") as file:
            start = file.read(len(MAGIC))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    if start == MAGIC or path.suffix.lower() == ".gguf":
        return path
    if path.suffix.lower() in PICKLES:
        raise no_weights_error(str(path), [path.name.lower()])
    raise CheckpointError(f"{path} is a file, but not GGUF. Name the folder that holds config.json and the weights.")


def _check(folder: Path, weights: bool) -> None:
    configured = (folder / "config.json").is_file()
    if weights and (configured or any(folder.glob("*.gguf"))):
        shard_paths(folder)
    if not configured:
        raise CheckpointError(f"{folder} has no config.json, so it is not a model's folder.")


def _download(model: str, weights: bool) -> Path:
    try:
        everything = _list_files(model)
    except DownloadError:
        if cached := _cached(model, weights):
            return cached
        raise
    names = [name for name in everything if "/" not in name]
    wanted = [name for name in CONFIGS if name in names]
    shards = [name for name in names if name.endswith(".safetensors")]
    if not shards and (weights or "config.json" not in wanted):
        raise no_weights_error(model, everything, ":")
    if "config.json" not in wanted:
        raise CheckpointError(f"{model} has no config.json, so qwlab cannot run it.")
    if weights:
        wanted += [name for name in names if name in (*TOKENIZER_FILES, INDEX)]
        # Some repositories hold a second copy of the weights, such as consolidated.safetensors.
        wanted += [name for name in shards if name.startswith("model")] or shards
    return _fetch(model, wanted).parent


def _download_gguf(repository: str, name: str, weights: bool) -> Path:
    model, parts = f"{repository}:{name}", part_names(name)
    if any(step in ("", ".", "..") for step in name.split("/")):
        raise CheckpointError(f"{name} is not the path of a file inside {repository}.")
    cached = _first_if_cached(repository, parts)
    if cached and not weights:
        return cached
    try:
        names = _list_files(model)
    except DownloadError:
        if cached:
            return cached
        raise
    if missing := [part for part in parts if part not in names]:
        others = [other for other in names if other.lower().endswith(".gguf")]
        hint = no_weights_error(repository, others, ":") if others else "It has no GGUF files."
        raise CheckpointError(f"{repository} has no file {missing[0]}. {hint}")
    if not weights:
        raise CheckpointError(
            f"Planning for {model} needs the file itself, which is not downloaded yet. "
            f"Start an engine on it once, or run `hf download {shlex.join([repository, *parts])}`."
        )
    return _fetch(model, parts)


def download_files(repository: str, wanted: tuple[str, ...]) -> tuple[Path, list[str]]:
    """The names of a repository's files and, if all of `wanted` are among them, a folder that holds those."""
    try:
        names = _list_files(repository)
    except DownloadError:
        if cached := _first_if_cached(repository, wanted):
            return cached.parent, list(wanted)
        raise
    return _fetch(repository, wanted).parent if set(wanted) <= set(names) else Path(), names


def _list_files(model: str) -> list[str]:
    """Downloads obey HF_HUB_ETAG_TIMEOUT and retry, so this question, whose timeout is ours, comes first."""
    import huggingface_hub as hub

    with _explained(model):
        listing = hub.HfApi().model_info(model.partition(":")[0], timeout=ANSWER_TIMEOUT_S)
    return [file.rfilename for file in listing.siblings or []]


def _fetch(model: str, names: Sequence[str]) -> Path:
    """Where the first file is. The others come from the same commit, and cost no request if they are cached."""
    import huggingface_hub as hub

    repository = model.partition(":")[0]
    with _explained(model):
        first = Path(hub.hf_hub_download(repository, names[0]))
        for name in names[1:]:
            hub.hf_hub_download(repository, name, revision=first.parents[names[0].count("/")].name)
    return first


def _cached(model: str, weights: bool) -> Path | None:
    if not (config := _first_if_cached(model, ["config.json"])):
        return None
    try:
        _check(config.parent, weights)
    except CheckpointError:
        return None
    return config.parent


def _first_if_cached(repository: str, names: Iterable[str]) -> Path | None:
    """Where the first of these files is, if the hub's cache has them all."""
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(repository, name) for name in names]
    return Path(str(found[0])) if all(isinstance(path, str) for path in found) else None


@contextmanager
def _explained(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # They share no base class: the client's, its HTTP library's and the file system's.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            cause = f"the hub answered {status}. Check the name, and set HF_TOKEN if the model is gated or private"
        else:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
        raise DownloadError(f"{model} is not a local folder and could not be downloaded: {cause}.") from error
