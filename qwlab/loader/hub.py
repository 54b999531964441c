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
from qwlab.loader.files import (
    INDEX,
    PICKLES,
    PROCESSOR_FILES,
    QUANT_FILES,
    first_bytes,
    list_files,
    no_weights_error,
    weight_files,
)
from qwlab.loader.formats.gguf.header import MAGIC, part_names

CONFIGS = ("config.json", "generation_config.json", *QUANT_FILES)
TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json",
    "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip
ANSWER_TIMEOUT_S = 5

# Picks what is needed from the names of a model's files, some of which may be in the folder already. If any is missing
# it raises a CheckpointError.
Chooser = Callable[[Path, list[str]], list[str]]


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
    parts = choose(Path(), _list_files(repository)[1])
    command = shlex.join(["hf", "download", *repository.replace("@", " --revision ").split(), *parts])
    raise CheckpointError(f"Planning for {model} needs the file itself. Start an engine on it, or run `{command}`.")


def find_folder(name: str, choose: Chooser) -> Path:
    """A local folder that has the files which `choose` wants, or else a download of them."""
    path = Path(os.path.expanduser(name))
    if os.path.isfile(path):
        if path.suffix.lower() in PICKLES:
            raise no_weights_error(name, [path.name.lower()])
        raise CheckpointError(f"{name} is a file. Name the folder that holds the settings and the weights.")
    if name and os.path.isdir(path):
        choose(path, list_files(path))
        return path.absolute()
    if not _is_hub_id(name):
        raise CheckpointError(f"There is no folder {name!r}, and it is not a hub id such as Qwen/Qwen3.5-0.8B.")
    return _download(name, choose)


def _is_hub_id(name: str) -> bool:
    with suppress(ValueError):
        repository, at, revision = name.partition("@")
        validate_repo_id(repository)
        return "/" in repository and not (at and {"", ".", ".."} & set(revision.split("/")))
    return False


def _choose_model_files(model: str, weights: bool, folder: Path, names: list[str]) -> list[str]:
    if "config.json" not in names:
        if any(name.lower().endswith(".gguf") for name in names):
            raise no_weights_error(model, names)
        raise CheckpointError(f"{model} has no config.json, so qwlab cannot run it.")
    wanted = (*CONFIGS, *TOKENIZER_FILES, *PROCESSOR_FILES, INDEX) if weights else CONFIGS
    small = [name for name in wanted if name in names]
    if not weights or (INDEX in names and not (folder / INDEX).exists()):
        return small  # the index will say which weights
    return small + weight_files(model, folder, names)[0]


def _choose_gguf_parts(repository: str, name: str, folder: Path, names: list[str]) -> list[str]:
    if missing := [part for part in part_names(name) if part not in names]:
        others = [other for other in names if other.lower().endswith(".gguf")]
        hint = no_weights_error(repository, others) if others else "It has no GGUF files."
        raise CheckpointError(f"{repository} has no file {missing[0]}. {hint}")
    return part_names(name)


def _download(model: str, choose: Chooser) -> Path:
    """A folder with the chosen files, all from one commit. If the hub does not answer, a cached one serves."""
    try:
        commit, names = _list_files(model)
    except DownloadError:
        if folder := _cached(model, choose):
            return folder
        raise
    (repository, _, revision), folder = model.partition("@"), _cache_of(model) / "snapshots" / commit
    for _ in range(2):  # the index, then what it names
        wanted = choose(folder, names)
        if not all((folder / name).exists() for name in wanted):  # which spares a question, and the progress bars
            with _explained(model):
                patterns = [glob.escape(name) for name in wanted]
                folder = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
            revision = folder.name
    return folder


def _list_files(model: str) -> tuple[str, list[str]]:
    """And their commit. A download has no quick time-out, so this question comes first."""
    repository, _, revision = model.partition("@")
    with _explained(model):
        listing = HfApi().model_info(repository, revision=revision or None, timeout=ANSWER_TIMEOUT_S)
    return str(listing.sha), [file.rfilename for file in listing.siblings or []]


def _cache_of(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=model.partition("@")[0], repo_type="model"))


def _cached(model: str, choose: Chooser) -> Path | None:
    """The revision's snapshot if it holds what is needed. With no revision named, else the newest that does."""
    revision, cache = model.partition("@")[2], _cache_of(model)
    ref = cache / "refs" / (revision or "main")
    commit = ref.read_text().strip() if ref.is_file() else revision
    folders = [folder for folder in cache.glob("snapshots/*") if not revision or folder.name.startswith(commit)]
    for folder in sorted(folders, key=lambda path: (path.name == commit, path.stat().st_mtime), reverse=True):
        with suppress(CheckpointError):
            choose(folder, [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()])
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
