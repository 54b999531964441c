"""Collectives between rank processes: NCCL between GPUs; gloo between CPUs, or ranks that share a card."""

import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from qwlab.model.comm import Comm

STEP_TIMEOUT = timedelta(minutes=5)
LOAD_TIMEOUT = timedelta(hours=2)  # one rank may read its weights far more slowly than another

# torch 2.13 renamed it.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

# Both libraries would listen on the machine's outward address, and NCCL's health service on a fixed port.
LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",  # a cluster's environment may name a network, or a plug-in, that we have just ruled out
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}


class Distributed(Comm):
    """Takes torch's default process group, so a process has one. The ranks meet through files in `folder`."""

    backend: str

    def __init__(self, folder: Path, rank: int, ranks: int, device: torch.device) -> None:
        self.rank, self.ranks, self.device = rank, ranks, device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=LOAD_TIMEOUT)
        self._group = dist.new_group(backend=self.backend, timeout=STEP_TIMEOUT)

    def most(self, number: int) -> int:
        dist.all_reduce(value := torch.tensor([number]), dist.ReduceOp.MAX)
        return int(value)

    def test(self, *, captured: bool) -> None:
        """Check both collectives. NCCL connects on first use, and differently by size, so this also does that."""
        for size in (2**11, 2**17, 2**23 if self.device.type == "cuda" else 2**18):
            lines = torch.zeros(self.ranks, size, device=self.device)

            def exchange(lines: Tensor = lines) -> None:
                self.gather(lines)
                self.sum(lines)

            run = capture(exchange).replay if captured else exchange
            for turn in (1, 2):
                lines[self.rank] = turn + self.rank
                run()
                expected = (turn + torch.arange(self.ranks, device=self.device)[:, None]) * self.ranks
                if not (lines == expected).all():
                    raise RuntimeError(f"{self.backend} gave wrong sums for {lines.nbytes:,} bytes.")


class Nccl(Distributed):
    """A call is ordered on the current stream like a kernel, and does not wait on the host."""

    backend = "nccl"

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self._group)
        return x

    def gather(self, lines: Tensor) -> None:
        _all_gather(lines.view(-1), lines[self.rank], group=self._group)  # this overlap is NCCL's in-place form


class Gloo(Distributed):
    """Goes through host memory."""

    backend, capturable = "gloo", False

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(host := x.cpu(), group=self._group)
        return x.copy_(host)

    def gather(self, lines: Tensor) -> None:
        host = lines.cpu()
        _all_gather(host.view(-1), host[self.rank], group=self._group)
        lines.copy_(host)


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # as the worker's are; NCCL has its own threads
        work()
    return graph
