"""What is settled before any weights are read: which model, whether its settings can be honoured, whether it fits."""

import logging
from pathlib import Path

from qwlab.config import Config
from qwlab.errors import ConfigError, DownloadError
from qwlab.memory import MemoryPlan, choose_dtype, plan_memory

FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(config: Config, *, weights: bool) -> tuple[str, Path]:
    """The model's name and folder. A model that the user named is never replaced."""
    from qwlab.loader.hub import locate

    try:
        return config.model_path, locate(config.model_path, weights=weights)
    except DownloadError:
        if not config.model_is_default:
            raise
    logging.getLogger("qwlab").warning("%s cannot be downloaded, so using %s.", config.model_path, FALLBACK_MODEL)
    return FALLBACK_MODEL, locate(FALLBACK_MODEL, weights=weights)


def refuse_unsupported(config: Config) -> None:
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, not {type(config).__name__}: try Config(model_path=...).")
    if (config.tensor_parallel_size or 1) > 1:
        raise ConfigError("This release runs on one device. Set TENSOR_PARALLEL_SIZE=1.")
    if config.speculation not in ("auto", "off"):
        raise ConfigError("This release has no speculative decoding. Set SPECULATION=off.")


def plan(config: Config | None = None) -> MemoryPlan:
    """How memory would divide on a GPU or, with DEVICE=cpu, on a CPU. Reads the model's config.json and no device."""
    from qwlab.loader.metadata import read_metadata

    config = Config() if config is None else config
    refuse_unsupported(config)
    metadata = read_metadata(find_model(config, weights=False)[1], config.quantize)
    itemsize = 4 if choose_dtype(config, metadata.weight_bytes(4), config.device != "cpu") == "float32" else 2
    on_gpu = config.device in ("auto", "cuda")
    return plan_memory(
        metadata.spec, config, weight_bytes=metadata.weight_bytes(itemsize), itemsize=itemsize, on_gpu=on_gpu
    )
