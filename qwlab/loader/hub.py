"""A folder or a hub id to a folder on this machine, downloading only the files that qwlab reads."""

import os
import re
from pathlib import Path

from qwlab.errors import CheckpointError, DownloadError
from qwlab.loader.files import no_weights_error, shard_paths

CONFIGS = ("config.json", "generation_config.json", "quantize_config.json")
TOKENIZER_FILES = ("tokenizer.model", "merges.txt", "chat_template.jinja")  # beside the JSON ones
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
ANSWER_TIMEOUT_S = 5


def locate(model: str, *, weights: bool = True) -> Path:
    """The model's folder. With `weights=False` it is only sure to hold the configs."""
    path = Path(os.path.expanduser(model))
    if path.suffix.lower() == ".gguf":
        raise no_weights_error(model, [path.name])
    if os.path.isfile(path):
        raise CheckpointError(f"{model} is a file. Name the folder that holds config.json and the weights.")
    if model and os.path.isdir(path):
        folder = path
    elif HUB_ID.fullmatch(model):
        folder = _download(model, weights)
    else:
        raise CheckpointError(f"There is no folder {model!r}, and it is not a hub id such as Qwen/Qwen3.5-0.8B.")
    _check(folder, weights)
    return folder


def _check(folder: Path, weights: bool) -> None:
    configured = (folder / "config.json").is_file()
    if weights and (configured or any(folder.glob("*.gguf"))):
        shard_paths(folder)
    if not configured:
        raise CheckpointError(f"{folder} has no config.json, so it is not a model's folder.")


def _download(model: str, weights: bool) -> Path:
    import huggingface_hub as hub

    # The client's errors share no base class: they come from it, from its HTTP library and from the file system.
    try:
        # Downloads obey HF_HUB_ETAG_TIMEOUT and retry, so first ask a question whose timeout is ours.
        listing = hub.HfApi().model_info(model, timeout=ANSWER_TIMEOUT_S)
    except Exception as error:
        if cached := _cached(model, weights):
            return cached
        raise _download_error(model, error) from error

    names = [file.rfilename for file in listing.siblings or [] if "/" not in file.rfilename]
    wanted = [name for name in names if name in CONFIGS]
    if weights:
        shards = [name for name in names if name.endswith(".safetensors")]
        if not shards:
            raise no_weights_error(model, names)
        wanted = [name for name in names if name.endswith(".json") or name in TOKENIZER_FILES]
        # Some repositories hold a second copy of the weights, such as consolidated.safetensors.
        wanted += [name for name in shards if name.startswith("model")] or shards
    if "config.json" not in wanted:
        raise CheckpointError(f"{model} has no config.json, so qwlab cannot run it.")
    cached = _cached(model, weights)
    if cached and cached.name == listing.sha and all((cached / name).exists() for name in wanted):
        return cached
    try:
        return Path(hub.snapshot_download(model, allow_patterns=wanted))
    except Exception as error:
        raise _download_error(model, error) from error


def _cached(model: str, weights: bool) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json")
    if not isinstance(config, str):
        return None
    try:
        _check(Path(config).parent, weights)
    except CheckpointError:
        return None
    return Path(config).parent


def _download_error(model: str, error: Exception) -> DownloadError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        cause = f"the hub answered {status}. Check the name, and set HF_TOKEN if the model is gated or private"
    else:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    return DownloadError(f"{model} is not a local folder and could not be downloaded: {cause}.")
