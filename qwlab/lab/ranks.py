"""Trying two ranks without two cards: settings for whatever this machine has, and a plan for cards that it lacks."""

from typing import Any

import torch

from qwlab.config import Config
from qwlab.engine.planning import plan_for, require_config
from qwlab.lab.agreement import Agreement, Answers, answer, compare_answers
from qwlab.lab.presets import preset_metadata
from qwlab.memory import MemoryPlan
from qwlab.worker.device import choose_devices

__all__ = ["Agreement", "Answers", "answer", "compare_answers", "plan_preset", "two_ranks"]


def two_ranks(config: Config) -> Config:
    """`config` on two cards if it may use two. Otherwise the ranks share the one card over gloo, or run on the CPU."""
    require_config(config)
    config = config.replace(tensor_parallel_size=2)
    if config.device in ("cpu", "mps") or not torch.cuda.is_available():
        return config.replace(device="cpu", collectives="gloo")
    if len(choose_devices(config)) > 1:
        return config
    # Start-up runs every size of batch once, which is slow through host memory.
    return config.replace(collectives="gloo", max_num_seqs=config.max_num_seqs or 2)


def plan_preset(name: str, **settings: Any) -> MemoryPlan:
    """A GPU's plan for one of `PRESETS`, from these settings and no file. It downloads nothing."""
    config = Config(env_file=False).replace(**settings | {"device": "cuda"})
    return plan_for(config, preset_metadata(name, config.quantize))
