"""How many ranks a Config means on this machine, and which GPU each one gets."""

import logging
from typing import NamedTuple

import torch

from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.loader.metadata import Metadata
from qwlab.memory import CONTEXT_BYTES
from qwlab.worker.device import choose_devices, free_bytes, named_gpus
from qwlab.worker.settle import plan_ahead, settle

log = logging.getLogger("qwlab")

MOST_RANKS = 8  # that advice names


class Placement(NamedTuple):
    devices: list[torch.device]  # one for each rank; ranks that share a card repeat it
    config: Config  # with one rank's part of a shared card's limit


def _obstacle(metadata: Metadata, ranks: int) -> str | None:
    if ranks > 1 and metadata.scheme.desc_act:
        return "The checkpoint uses desc_act, so its inputs cannot be split."
    return metadata.spec.cannot_split(ranks)


def rank_counts(metadata: Metadata, most: int) -> list[int]:
    return [ranks for ranks in range(1, most + 1) if not _obstacle(metadata, ranks)]


def settled_ranks(config: Config, metadata: Metadata) -> int | None:
    """None if it depends on what the cards have free."""
    if ranks := config.tensor_parallel_size:
        if obstacle := _obstacle(metadata, ranks):
            counts = ", ".join(map(str, rank_counts(metadata, MOST_RANKS)))
            raise ConfigError(f"TENSOR_PARALLEL_SIZE is {ranks}. {obstacle} These would work: {counts}.")
        return ranks
    if config.device in ("cpu", "mps"):
        return 1
    return rank_counts(metadata, len(named))[-1] if (named := named_gpus(config)) else None


def place(config: Config, metadata: Metadata) -> Placement:
    devices, ranks = choose_devices(config), settled_ranks(config, metadata)
    if devices[0].type == "mps" and ranks != 1:
        raise ConfigError("DEVICE=mps runs one rank. Set TENSOR_PARALLEL_SIZE=1.")
    if devices[0].type != "cuda":
        if config.collectives == "nccl" and (ranks or 1) > 1:
            raise ConfigError("COLLECTIVES is nccl, which needs GPUs. Set it to auto.")
        return Placement(devices * (ranks or 1), config)
    ranks = ranks or _fewest_that_hold(config, metadata, devices)
    if named_gpus(config) and ranks < len(devices) and not config.tensor_parallel_size:
        log.warning("Using %d of the %d GPUs named. %s", ranks, len(devices), _obstacle(metadata, len(devices)))
    if ranks > len(devices):
        if config.collectives != "gloo":
            raise ConfigError(
                f"TENSOR_PARALLEL_SIZE is {ranks}, but only {len(devices)} GPU may be used. Lower it, or name more in "
                "CUDA_VISIBLE_DEVICES. For a test, COLLECTIVES=gloo lets ranks share a card."
            )
        if config.max_gpu_memory_gb:
            sharing = -(-ranks // len(devices))
            config = config.replace(
                max_gpu_memory_gb=config.max_gpu_memory_gb / sharing, safety_margin_gb=config.safety_margin_gb / sharing
            )
    return Placement([devices[rank % len(devices)] for rank in range(ranks)], config)


def _fewest_that_hold(config: Config, metadata: Metadata, devices: list[torch.device]) -> int:
    """If none do, the most, which may offload. Otherwise their plan will say what to change."""
    if config.expert_offload == "auto":
        config = config.replace(expert_offload="off")
    *fewer, most = rank_counts(metadata, len(devices))
    for ranks in fewer:
        free = min(map(free_bytes, devices[:ranks])) - CONTEXT_BYTES
        if plan_ahead(*settle(config, metadata, ranks, free), ranks, free).fits:
            return ranks
    return most
