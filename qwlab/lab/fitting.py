"""Settings for a notebook, which should run on whatever model `.env` names."""

from qwlab.config import Config
from qwlab.engine.planning import find_model, require_config
from qwlab.loader.metadata import read_metadata
from qwlab.spec import ModelSpec

__all__ = ["fit_length", "model_spec"]


def model_spec(config: Config) -> ModelSpec:
    """The model's layers and sizes, without its weights."""
    require_config(config)
    return read_metadata(find_model(config, weights=False)[1], config.quantize).spec


def fit_length(config: Config) -> Config:
    """`config`, less a MAX_SEQUENCE_LENGTH that was set for a larger model. It prints what it leaves out."""
    require_config(config)
    if (length := config.max_sequence_length) and not config.yarn_factor:
        if length > (positions := model_spec(config).max_positions):
            print(f"The model has only {positions:,} positions, so MAX_SEQUENCE_LENGTH={length} is left out.")
            return config.replace(max_sequence_length=None)
    return config
