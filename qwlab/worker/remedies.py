"""What would make a plan fit. Each remedy is planned before it is offered, and comes with its cost."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.loader.metadata import Metadata
from qwlab.memory import MemoryPlan
from qwlab.report import GIB
from qwlab.worker.ranks.placement import MOST_RANKS, rank_counts
from qwlab.worker.settle import plan_ahead, settle

Changes = dict[str, Any]
Remedy = tuple[Changes, str]  # settings, and their cost
LARGEST_GIB = 1024


def advised_plan(config: Config, metadata: Metadata, ranks: int, free: int | None = None) -> MemoryPlan:
    """The plan for these settings, before they are settled. If it lacks memory, its `problem` lists what would do."""

    def attempt(changes: Changes, freed: int = 0) -> MemoryPlan:
        count, room = changes.get("tensor_parallel_size", ranks), None if free is None else free + freed
        return plan_ahead(*settle(config.replace(**changes), metadata, count, room), count, room)

    def first_that_fits(remedies: list[Remedy]) -> Iterator[str]:
        for changes, cost in remedies:
            try:
                tried = attempt(changes)
            except ConfigError:
                continue
            if tried.fits:
                yield _describe(changes, cost, plan, tried)
                return

    if not (plan := attempt({})).over_budget:
        return plan
    counts, kinds = [count for count in rank_counts(metadata, MOST_RANKS) if count > ranks], _remedies(config, metadata)
    more_cards = [
        *first_that_fits([({"tensor_parallel_size": count}, f"needs {count} such cards") for count in counts])
    ]
    lines = more_cards + [line for remedies in kinds for line in first_that_fits(remedies)]
    if len(lines) == len(more_cards):
        lines += first_that_fits(list(accumulate((remedies[0] for remedies in kinds if remedies), _join))[1:])
    if plan.longest_possible:
        lines += first_that_fits([({"max_sequence_length": plan.longest_possible}, "shorter sequences")])
    sizes = range(1, LARGEST_GIB)
    if config.max_gpu_memory_gb:
        if (at := bisect_left(sizes, True, key=lambda gib: attempt({"max_gpu_memory_gb": gib}).fits)) < len(sizes):
            lines += first_that_fits([({"max_gpu_memory_gb": sizes[at]}, "needs a card with that much free")])
    if free is not None:
        if attempt({}, (gib := math.ceil((plan.total_bytes - (plan.budget_bytes or 0)) / GIB) + 1) * GIB).fits:
            lines.append(f"{gib} GiB more free on the card")
    advice = "Each of these would make it fit:" if lines else "No one setting would make it fit."
    return replace(plan, problem="\n- ".join([advice, *lines]))


def _join(first: Remedy, second: Remedy) -> Remedy:
    return first[0] | second[0], f"{first[1]}; {second[1]}"


def _remedies(config: Config, metadata: Metadata) -> list[list[Remedy]]:
    """On the same cards: by kind, and the mildest of each kind first."""
    kinds: list[list[Remedy]] = []
    if config.expert_offload == "off" and metadata.spec.count("experts"):
        kinds.append([({"expert_offload": "on"}, "slower")])
    if config.speculation in ("mtp", "ngram"):
        kinds.append([({"speculation": "off"}, "no drafts")])
    if config.image_input == "on":
        kinds.append([({"image_input": "off"}, "no images")])
    if seats := config.max_num_seqs:
        fewer = [seats >> shift for shift in range(1, seats.bit_length())]
        kinds.append([({"max_num_seqs": count}, "fewer sequences at a time") for count in fewer])
    if config.max_snapshots:
        kinds.append([({"max_snapshots": "auto"}, "fewer prefixes can be reused")])
    if (config.max_num_batched_tokens or 0) > 2048:
        kinds.append([({"max_num_batched_tokens": 2048}, "long prompts are read more slowly")])
    if config.kv_cache_dtype != "fp8":
        kinds.append([({"kv_cache_dtype": "fp8"}, "lossy, as keys and values are rounded")])
    coarser = {None: ["int8", "int4"], "int8": ["int4"]}.get(config.quantize, [])
    kinds.append([({"quantize": kind}, "lossy, as weights are rounded") for kind in coarser])
    margins = [margin for margin in (1, 0.5) if margin < config.safety_margin_gb]
    kinds.append([({"safety_margin_gb": margin}, "less room for other tensors and programs") for margin in margins])
    return kinds


def _describe(changes: Changes, cost: str, before: MemoryPlan, after: MemoryPlan) -> str:
    settings = " and ".join(f"{name.upper()}={value}" for name, value in changes.items())
    if after.host:
        cost += f"; {after.host_bytes / GIB:.1f} GiB of host memory, {after.expert_share:.0%} of experts on the card"
    if after.max_sequence_length != before.max_sequence_length and "max_sequence_length" not in changes:
        cost += f"; up to {after.max_sequence_length:,} tokens"
    return f"{settings}: {cost}"
