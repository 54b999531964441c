"""One device runs in this process. Several run in a process each, so that a stuck collective cannot hang this one."""

from pathlib import Path
from typing import cast

from qwlab.config import Config
from qwlab.loader.metadata import Metadata
from qwlab.worker.load import load_worker
from qwlab.worker.placement import place
from qwlab.worker.worker import Worker


def start_worker(config: Config, folder: Path, metadata: Metadata) -> Worker:
    devices, config = place(config, metadata)
    if len(devices) == 1:
        return load_worker(config, folder, metadata, devices[0])
    from qwlab.worker.ranks import RankGroup

    return cast(Worker, RankGroup(config, folder, metadata, devices))
