"""What is settled before any weights are read: which model, and whether it fits."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from qwlab.config import Config
from qwlab.errors import CheckpointError, ConfigError, DownloadError
from qwlab.memory import MemoryPlan

if TYPE_CHECKING:
    from qwlab.loader.metadata import Metadata

FALLBACK_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(config: Config, *, weights: bool) -> tuple[str, Path]:
    """The model's name and folder. A model that the user named is never replaced."""
    from qwlab.loader.hub import locate

    try:
        return config.model_path, locate(config.model_path, weights=weights).absolute()
    except CheckpointError as error:
        if (source := config.source("model_path")) not in ("argument", "default"):
            place = "the environment" if source == "environment" else source
            raise type(error)(f"{error} MODEL_PATH is set in {place}.") from error
        if not (config.model_is_default and isinstance(error, DownloadError)):
            raise
    logging.getLogger("qwlab").warning("%s cannot be downloaded, so using %s.", config.model_path, FALLBACK_MODEL)
    return FALLBACK_MODEL, locate(FALLBACK_MODEL, weights=weights)


def require_config(config: object) -> None:
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, not {type(config).__name__}: try Config(model_path=...).")


def plan(config: Config | None = None) -> MemoryPlan:
    """How memory would divide on a GPU or, with DEVICE=cpu, on a CPU. Reads no weights and asks no device."""
    from qwlab.loader.metadata import read_metadata

    config = Config() if config is None else config
    require_config(config)
    return plan_for(config, read_metadata(find_model(config, weights=False)[1], config.quantize))


def plan_for(config: Config, metadata: "Metadata") -> MemoryPlan:
    """As `plan`, for this model rather than the one that `config` names."""
    from qwlab.worker.ranks.placement import settled_ranks
    from qwlab.worker.remedies import advised_plan

    return advised_plan(config, metadata, settled_ranks(config, metadata) or 1)
