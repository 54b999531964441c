"""One device runs in this process by default. Several run in a process each, so no stuck collective can hang it."""

from pathlib import Path

from qwlab.config import Config
from qwlab.loader.metadata import Metadata
from qwlab.memory import CONTEXT_BYTES
from qwlab.worker.device import free_bytes
from qwlab.worker.load import load_worker
from qwlab.worker.protocol import Worker
from qwlab.worker.ranks.placement import place, settle_speculation


def start_worker(config: Config, folder: Path, metadata: Metadata) -> Worker:
    devices, config = place(config, metadata)
    free = None
    if devices[0].type == "cuda":
        free = min(free_bytes(device) // devices.count(device) for device in devices) - CONTEXT_BYTES
    config, metadata = settle_speculation(config.replace(device=devices[0].type), metadata, len(devices), free)
    if len(devices) == 1 and not config.worker_process:
        return load_worker(config, folder, metadata, devices[0])
    from qwlab.worker.ranks.group import RankGroup

    return RankGroup(config, folder, metadata, devices)
