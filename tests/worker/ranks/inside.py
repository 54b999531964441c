"""What tests run inside the ranks. It imports little, since every rank has to."""

import ctypes
import os
import signal
import time

import torch

from qwlab.errors import RequestError
from qwlab.worker.load import agree_on_plan
from qwlab.worker.ranks import comm


def seed_differently(worker):
    torch.manual_seed(worker.model.comm.rank)


def cursors(worker):
    return worker.tables.seats.table.tolist()


def bytes_held(worker):
    return {
        "weights": worker.model.nbytes,
        "pages": sum(tensor.nbytes for tensor in worker.pools.paged.values()),
        "state": sum(tensor.nbytes for tensor in worker.pools.slotted.values()),
    }


def reserved_bytes(worker):
    return torch.cuda.memory_reserved(worker.device)


def plan_with(worker, config, free):
    group = worker.model.comm
    return agree_on_plan(group, worker.model.spec, config, "float32", free[group.rank], 0)


def terms(rank, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(rank)).bfloat16()


def add_up(rank, size):
    return rank.comm.sum(terms(rank.index, size))


def refuse(worker):
    raise RequestError("no such thing")


def divide_by_rank(rank):
    return 1 / (1 - rank.index)


class HangsInCapture(comm.Gloo):
    def test(self, *, captured):
        time.sleep(1000 * captured * self.rank)
        super().test(captured=False)


class HangsWithPeerToPeer(comm.Gloo):
    def test(self, *, captured):
        time.sleep(1000 * (os.environ.get("NCCL_P2P_DISABLE") != "1"))
        super().test(captured=False)


def environment(rank):
    return dict(os.environ)


def print_from_c_and_die(rank):
    ctypes.CDLL(None).printf(b"NCCL WARN the last words")
    os.kill(os.getpid(), signal.SIGKILL)
