"""Settings for a notebook, which should run on whatever model `.env` names."""

from qwlab.config import Config
from qwlab.engine.planning import find_model, require_config
from qwlab.loader.metadata import read_metadata

__all__ = ["fit_length"]


def fit_length(config: Config) -> Config:
    """`config`, less a MAX_SEQUENCE_LENGTH that was set for a larger model. It prints what it leaves out."""
    require_config(config)
    if length := config.max_sequence_length:
        name, folder = find_model(config, weights=False)
        if length > (positions := read_metadata(folder, config.quantize).spec.max_positions):
            print(f"{name} has only {positions:,} positions, so MAX_SEQUENCE_LENGTH={length} is left out.")
            return config.replace(max_sequence_length=None)
    return config
