"""How many ranks a Config means on this machine, and which GPU each one gets."""

import logging
from dataclasses import replace
from typing import NamedTuple

import torch

from qwlab.cache.layout import ITEMSIZE
from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.loader.metadata import Metadata
from qwlab.memory import CONTEXT_BYTES, MemoryPlan, choose_dtype, plan_memory, share_of_weights
from qwlab.step import CHUNK
from qwlab.worker.device import choose_devices, free_bytes, named_gpus

log = logging.getLogger("qwlab")


class Placement(NamedTuple):
    devices: list[torch.device]  # one for each rank; ranks that share a card repeat it
    config: Config  # with one rank's part of a shared card's limit


def _obstacle(metadata: Metadata, ranks: int) -> str | None:
    if ranks > 1 and metadata.scheme.desc_act:
        return "The checkpoint uses desc_act, so its inputs cannot be split."
    return metadata.spec.cannot_split(ranks)


def _counts(metadata: Metadata, most: int) -> list[int]:
    return [ranks for ranks in range(1, most + 1) if not _obstacle(metadata, ranks)]


def settled_ranks(config: Config, metadata: Metadata) -> int | None:
    """None if it depends on what the cards have free."""
    if ranks := config.tensor_parallel_size:
        if obstacle := _obstacle(metadata, ranks):
            counts = ", ".join(map(str, _counts(metadata, 8)))
            raise ConfigError(f"TENSOR_PARALLEL_SIZE is {ranks}. {obstacle} These would work: {counts}.")
        return ranks
    if config.device in ("cpu", "mps"):
        return 1
    return _counts(metadata, len(named))[-1] if (named := named_gpus(config)) else None


def plan_ahead(config: Config, metadata: Metadata, ranks: int, free: int | None = None) -> MemoryPlan:
    """One rank's plan, from the model's config alone."""
    dtype = choose_dtype(config, metadata.weight_bytes(4), config.device != "cpu")
    itemsize = ITEMSIZE[dtype]
    weights = share_of_weights(metadata.spec, metadata.weight_bytes(itemsize), itemsize, ranks)
    gaps = 0 if config.device == "cpu" else weights // 160  # CUDA's allocator leaves 0.5% among the 35B model's
    return plan_memory(
        metadata.spec, config, weight_bytes=weights, dtype=dtype, on_gpu=config.device in ("auto", "cuda"),
        free_bytes=free, unforeseen_bytes=gaps, ranks=ranks,
    )  # fmt: skip


def settle_speculation(
    config: Config, metadata: Metadata, ranks: int, free: int | None = None
) -> tuple[Config, Metadata]:
    """`auto` takes the best kind of draft that does not shorten the longest sequence; on a CPU, none."""

    def using(kind: str) -> tuple[Config, Metadata]:
        drafted = min(config.draft_vocab_size, metadata.spec.vocab_size) if kind == "mtp" else 0
        spec = replace(metadata.spec, draft_vocab_size=drafted)
        return config.replace(speculation=kind), replace(metadata, spec=spec)

    if config.batch_invariant:
        config = _for_invariance(config, ranks)
    if config.speculation == "mtp" and not metadata.has_draft_head:
        raise ConfigError(
            "SPECULATION is mtp, but this checkpoint has no MTP head that qwlab reads: no tensors named mtp.* in "
            "safetensors files, or nextn.* in a GGUF file. Use ngram or off."
        )
    if config.speculation != "auto":
        return using(config.speculation)
    if config.device not in ("cpu", "mps"):
        length = plan_ahead(*using("off"), ranks, free).max_sequence_length
        for kind in ("mtp", "ngram") if metadata.has_draft_head else ("ngram",):
            if (plan := plan_ahead(*using(kind), ranks, free)).fits and plan.max_sequence_length >= length:
                return using(kind)
    return using("off")


def _for_invariance(config: Config, ranks: int) -> Config:
    """Pages become whole chunks, so that a cached prefix ends where a cold prefill would have ended a chunk."""
    if config.speculation not in ("auto", "off"):
        raise ConfigError("BATCH_INVARIANT runs without drafts. Set SPECULATION=off.")
    if ranks > 2:
        raise ConfigError("BATCH_INVARIANT takes two ranks at most, since a longer sum has no fixed order.")
    if (config.max_num_batched_tokens or CHUNK) < CHUNK:
        raise ConfigError(f"BATCH_INVARIANT needs MAX_NUM_BATCHED_TOKENS of {CHUNK} or more.")
    size = max(config.block_size, CHUNK)
    pages = config.num_gpu_blocks and max(config.num_gpu_blocks * config.block_size // size, 1)
    return config.replace(speculation="off", block_size=size, num_gpu_blocks=pages)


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
    """If none do, the most, whose plan will say what to change."""
    *fewer, most = _counts(metadata, len(devices))
    for ranks in fewer:
        free = min(map(free_bytes, devices[:ranks])) - CONTEXT_BYTES
        if plan_ahead(*settle_speculation(config, metadata, ranks, free), ranks, free).fits:
            return ranks
    return most
