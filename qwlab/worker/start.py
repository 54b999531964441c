"""One device runs in this process by default. Several run in a process each, so no stuck collective can hang it."""

import logging
from pathlib import Path

from qwlab.config import Config
from qwlab.errors import BudgetError
from qwlab.loader.metadata import Metadata
from qwlab.memory import CONTEXT_BYTES, describe_offload
from qwlab.report import GIB
from qwlab.worker.device import free_bytes, free_host_bytes, release_memory, shares_host_memory
from qwlab.worker.load import load_worker
from qwlab.worker.protocol import Worker
from qwlab.worker.ranks.placement import place
from qwlab.worker.remedies import advised_plan
from qwlab.worker.settle import plan_ahead, settle

log = logging.getLogger("qwlab")

HOST_RESERVE_BYTES = 2 * GIB  # for a rank's staging buffers, compilers and CUDA's own needs


def settle_here(config: Config, metadata: Metadata, ranks: int, free: int | None) -> tuple[Config, Metadata]:
    """As `settle`, with this machine's host memory in mind."""
    choice = settle(config, metadata, ranks, free)
    if choice[0].expert_offload != "on" or free is None:
        return choice
    plan = plan_ahead(*choice, ranks, free)
    needed, available = ranks * (plan.host_bytes + HOST_RESERVE_BYTES), free_host_bytes()
    if needed <= available:
        if config.expert_offload == "auto" and plan.fits:
            log.warning(
                "Offloading experts, which is slower, to make room for %s tokens. %s EXPERT_OFFLOAD=on hides this.",
                f"{plan.max_sequence_length:,}",
                describe_offload(plan.host_bytes, plan.expert_share),
            )
        return choice
    problem = f"Offloading experts needs {needed / GIB:.1f} GiB of host memory, and {available / GIB:.1f} is available."
    if config.expert_offload == "on":
        raise BudgetError(f"{problem} Free some, or set EXPERT_OFFLOAD=off.")
    choice = settle(config.replace(expert_offload="off"), metadata, ranks, free)
    if not (plan := advised_plan(config.replace(expert_offload="off"), metadata, ranks, free)).fits:
        raise BudgetError(f"{problem} Without offloading:\n{plan!r}")
    log.warning("%s Without it, sequences have up to %s tokens.", problem, f"{plan.max_sequence_length:,}")
    return choice


def start_worker(config: Config, folder: Path, metadata: Metadata) -> Worker:
    release_memory()
    devices, config = place(config, metadata)
    config, ranks, free = config.replace(device=devices[0].type), len(devices), None
    if devices[0].type == "cuda":
        free = min(free_bytes(device) // devices.count(device) for device in devices) - CONTEXT_BYTES
        if config.expert_offload == "auto" and shares_host_memory(devices[0]):
            config = config.replace(expert_offload="off")
    settled, model = settle_here(config, metadata, ranks, free)
    try:
        if ranks == 1 and not config.worker_process:
            return load_worker(settled, folder, model, devices[0])
        from qwlab.worker.ranks.group import RankGroup

        return RankGroup(settled, folder, model, devices)
    except BudgetError:
        if (plan := advised_plan(config, metadata, ranks, free)).over_budget:
            raise BudgetError(repr(plan)) from None
        raise
