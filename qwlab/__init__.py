"""A small, readable inference engine for Qwen models, made to be opened up from a notebook."""

from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import plan
from qwlab.engine.reply.completion import Completion, Piece, Timings
from qwlab.errors import (
    BudgetError,
    CheckpointError,
    ConfigError,
    DownloadError,
    EngineError,
    QwlabError,
    RequestError,
)
from qwlab.probes import Ablate, MaskExperts, Patch, Probe, Project, Reading, Readings, Steer

__version__ = "0.2.0"
__all__ = [
    "Ablate",
    "BudgetError",
    "CheckpointError",
    "Completion",
    "Config",
    "ConfigError",
    "DownloadError",
    "EngineError",
    "InferenceEngine",
    "MaskExperts",
    "Patch",
    "Piece",
    "Probe",
    "Project",
    "QwlabError",
    "Reading",
    "Readings",
    "RequestError",
    "Steer",
    "Timings",
    "plan",
]
