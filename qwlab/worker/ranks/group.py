"""RankGroup: the `Worker` protocol over one process for each rank. Every rank gets every call."""

import itertools
import logging
import os
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from qwlab.config import Config
from qwlab.errors import EngineError
from qwlab.loader.lora import Pairs
from qwlab.loader.metadata import Metadata
from qwlab.memory import MemoryPlan
from qwlab.model.comm import ALONE
from qwlab.ops import Ops
from qwlab.spec import ModelSpec
from qwlab.step import Encoder, Problem, Result, Step
from qwlab.worker.device import smi_name, uuid_of
from qwlab.worker.load import load_worker
from qwlab.worker.offload import host_weights
from qwlab.worker.ranks.comm import LOOPBACK_ONLY, STEP_TIMEOUT, Gloo, Nccl
from qwlab.worker.ranks.processes import Processes, RankFailure
from qwlab.worker.ranks.rank import Rank
from qwlab.worker.worker import DeviceWorker

log = logging.getLogger("qwlab")

JOIN_TIMEOUT_S, CAPTURE_TIMEOUT_S = 90.0, 30.0
ADVICE = {
    "nccl": "It fails without peer-to-peer transfers too. In Docker, pass --shm-size=1g. NCCL_DEBUG=INFO in the "
    "environment adds detail below. COLLECTIVES=gloo does without NCCL, slowly, and TENSOR_PARALLEL_SIZE=1 needs "
    "neither.",
    "gloo": "They need the loopback interface and room in the temporary folder. TENSOR_PARALLEL_SIZE=1 needs neither.",
}


class OutOfReach(EngineError, AttributeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} is not in this process: the ranks hold the model. Set TENSOR_PARALLEL_SIZE=1, and leave "
            "WORKER_PROCESS off."
        )


class RemoteModel:
    """Stands for a module that is in other processes."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec

    def __getattr__(self, name: str) -> Any:
        raise OutOfReach(f"model.{name}")


class Loaded(NamedTuple):
    """What a rank reports once it is ready."""

    ops: Ops
    plan: MemoryPlan
    graph_count: int
    parts: dict[str, int]  # its own; the plan has those of the largest rank


class RankGroup:
    def __init__(self, config: Config, folder: Path, metadata: Metadata, devices: list[torch.device]) -> None:
        self.spec, self.model, self.on_gpu = metadata.spec, RemoteModel(metadata.spec), devices[0].type == "cuda"
        self._tickets = itertools.count()
        backend = "nccl" if self.on_gpu and config.collectives != "gloo" else "gloo"
        self.processes, graphs = connect(devices, backend)
        try:
            if self.on_gpu and backend == "gloo" and len(devices) > 1:
                log.warning("COLLECTIVES=gloo runs without CUDA graphs, which is many times slower.")
            sharing = max(map(devices.count, devices))
            loaded = self.processes.call(_load, config, folder, metadata, graphs, sharing)
        except BaseException:
            self.close()
            raise
        self.ops, self.plan, self.graph_count = loaded[0].ops, loaded[0].plan, loaded[0].graph_count
        names = [smi_name(device) for device in devices]
        how = f"{len(devices)} ranks over {backend}" if len(devices) > 1 else "in a process of its own"
        self.description = f"{', '.join(dict.fromkeys(names))}: {how}"
        self.device_parts = {f"rank {rank}, {name}": loaded[rank].parts for rank, name in enumerate(names)}

    def each(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> list[Any]:
        """`function(worker, ...)` on every rank. It must be importable; arguments and results are pickled."""
        return self.processes.call(_apply, partial(function, **options), *args)

    def submit(self, step: Step, eager: Ops | None = None) -> int:
        self.processes.post(ticket := next(self._tickets), _apply, DeviceWorker.submit, step, eager)
        return ticket

    def collect(self, ticket: int) -> Result:
        # torch's own time-out does not cover a collective inside a graph.
        timeout_s = STEP_TIMEOUT.total_seconds() if self.on_gpu else None
        first, *others = self.processes.call(_collect, ticket, timeout_s=timeout_s)
        if any([row.tokens for row in other.rows] != [row.tokens for row in first.rows] for other in others):
            raise EngineError("The ranks chose different tokens. Check that their GPUs are of one kind and healthy.")
        return first

    def set_adapters(self, adapters: dict[int, Pairs]) -> int:
        return max(self.each(DeviceWorker.set_adapters, adapters))

    def set_encoders(self, encoders: dict[bytes, Encoder | None], adapter_bytes: int) -> int:
        return max(self.each(DeviceWorker.set_encoders, encoders, adapter_bytes))

    def hooks(self) -> tuple[Hashable, ...]:
        return ()  # the model is out of a user's reach

    def weight_edits(self) -> int:
        return 0

    def problem(self) -> Problem | None:
        return self.processes.problem()

    def abandon(self) -> None:
        self.processes.abandon()

    def close(self) -> None:
        self.processes.stop()


def connect(
    devices: list[torch.device], backend: str, graphs: bool = True, peer_to_peer: bool = True
) -> tuple[Processes, bool]:
    """Ranks whose collectives have been seen to work, and whether they also do inside a CUDA graph."""
    cards = list(dict.fromkeys(device for device in devices if device.type == "cuda"))
    environment = {"NCCL_DEBUG": "WARN", "NCCL_GRAPH_REGISTER": "0", **os.environ, **LOOPBACK_ONLY}
    if not peer_to_peer:
        environment["NCCL_P2P_DISABLE"] = "1"
    # A UUID means the same card whatever the shell hides or reorders.
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(uuid_of, cards))
    environment["OMP_NUM_THREADS"] = str(max(torch.get_num_threads() // len(devices), 1))
    theirs = [torch.device("cuda", cards.index(device)) if cards else device for device in devices]
    processes, graphs = Processes(len(devices), environment), graphs and backend == "nccl"
    processes.call(_ready)  # no time limit: importing torch from a slow disk can take minutes
    try:
        processes.call(_join, Nccl if backend == "nccl" else Gloo, processes.folder, theirs, timeout_s=JOIN_TIMEOUT_S)
    except RankFailure as failure:
        if backend == "nccl" and environment.get("NCCL_P2P_DISABLE") != "1":
            log.warning(
                "NCCL failed, so trying without peer-to-peer transfers, which hang on many PCIe machines. If that "
                "works, NCCL_P2P_DISABLE=1 in the environment saves this wait. %s", failure,
            )  # fmt: skip
            return connect(devices, backend, graphs, peer_to_peer=False)
        raise EngineError(f"The ranks cannot exchange data over {backend}. {ADVICE[backend]}\n{failure}") from None
    try:
        if graphs and len(devices) > 1:
            processes.call(_test_capture, timeout_s=CAPTURE_TIMEOUT_S)
    except RankFailure as failure:
        log.warning("NCCL works, but not inside a CUDA graph. Running without graphs, which is slower. %s", failure)
        return connect(devices, backend, False, peer_to_peer)  # a failed capture may leave CUDA unusable
    return processes, graphs


# The rest runs in the ranks.


def _ready(rank: Rank) -> None:
    pass


def _join(rank: Rank, kind: type[Gloo | Nccl], folder: Path, devices: list[torch.device]) -> None:
    rank.device = devices[rank.index]
    if len(devices) > 1:
        rank.comm = kind(folder, rank.index, len(devices), rank.device)
        rank.comm.test(captured=False)


def _test_capture(rank: Rank) -> None:
    rank.comm.test(captured=True)


def _load(rank: Rank, config: Config, folder: Path, metadata: Metadata, graphs: bool, sharing: int) -> Loaded:
    if rank.comm:
        rank.comm.capturable = graphs
    worker = rank.worker = load_worker(config, folder, metadata, rank.device, rank.comm or ALONE, sharing)
    offloaded = host_weights(worker.model).nbytes if worker.plan.host else 0
    pages = sum(tensor.nbytes for tensor in (*worker.pools.pages, *(worker.pools.wide_pages or ())))
    own = {"weights": worker.model.nbytes - offloaded, "pages": pages}
    return Loaded(worker.ops, worker.plan, worker.graph_count, worker.plan.parts | own)


def _apply(rank: Rank, function: Callable[..., Any], *args: Any) -> Any:
    return function(rank.worker, *args)


def _collect(rank: Rank, ticket: int) -> Result:
    for abandoned in [earlier for earlier in rank.kept if earlier < ticket]:
        del rank.kept[abandoned]
    return rank.worker.collect(rank.kept.pop(ticket))
