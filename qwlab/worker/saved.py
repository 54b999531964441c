"""Between the pools and a saved cache, whose tensors are the whole model's. `cache/file.py` has the format."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qwlab.loader.checkpoint import read_headers
from qwlab.loader.reader import PIECE_BYTES, Reader
from qwlab.spec import ModelSpec
from qwlab.step import Step
from qwlab.worker.protocol import Worker
from qwlab.worker.worker import DeviceWorker


def _share(name: str, spec: ModelSpec, rank: int, ranks: int) -> tuple[int, Tensor]:
    """The axis of a saved tensor that the ranks divide, and one rank's places along it."""
    if name in ("keys", "values"):
        return 1, torch.tensor(spec.attention.heads_of(rank, ranks)[1])
    delta = spec.delta
    assert delta
    if name == "states":
        return 1, torch.arange(delta.value_heads).chunk(ranks)[rank]
    keys = delta.key_heads * delta.key_dim
    channels = torch.arange(delta.channels).tensor_split([keys, 2 * keys])
    return 2, torch.cat([part.chunk(ranks)[rank] for part in channels])


def _joined(name: str, spec: ModelSpec, parts: list[Tensor]) -> Any:
    whole = parts[0]
    if len(parts) > 1:
        shares = [_share(name, spec, rank, len(parts)) for rank in range(len(parts))]
        axis, last = shares[-1]
        whole = whole.new_empty(*whole.shape[:axis], int(last.max()) + 1, *whole.shape[axis + 1 :])
        for (_, places), part in zip(shares, parts, strict=True):
            whole.index_copy_(axis, places, part)
    return whole.contiguous().view(torch.uint8).numpy()


def read_slot(worker: Worker, name: str, slot: int) -> Any:
    """Its bytes."""
    return _joined(name, worker.spec, worker.each(_own_slot, name, slot))


def read_pages(worker: Worker, name: str, layer: int, pages: list[int]) -> Any:
    return _joined(name, worker.spec, worker.each(_own_pages, name, layer, pages))


# The rest runs beside the pools.


def _own_slot(worker: DeviceWorker, name: str, slot: int) -> Tensor:
    with worker.settled(Step([])):
        return worker.pools.slotted[name][:, slot].to("cpu", copy=True)


def _own_pages(worker: DeviceWorker, name: str, layer: int, pages: list[int]) -> Tensor:
    with worker.settled(Step([])):
        return worker.pools.paged[name][layer].view(torch.uint8)[pages].flatten(0, 1).cpu()


def fill(worker: DeviceWorker, copies: Step, path: Path, first: int, pages: list[int], slots: dict[int, int]) -> None:
    """Read `pages`, which begin at token `first`, and a slot for each length. Any `copies` that are due go first."""
    comm, size = worker.model.comm, worker.plan.page_size

    def mine(name: str, whole: Tensor) -> Tensor:
        axis, places = _share(name, worker.spec, comm.rank, comm.ranks)
        return whole if comm.ranks == 1 else whole.index_select(axis, places.to(whole.device))

    with worker.settled(copies), open(path, "rb") as file, ThreadPoolExecutor(8) as threads:
        entries, reader = read_headers([path], {}), Reader([file], worker.device, threads, lambda count: None)
        for name, pool in worker.pools.slotted.items():
            for length, slot in slots.items():
                pool[:, slot] = mine(name, reader.stacks({0: [entries[f"{name}.{length}"]]}, {})[0][0])
        places = torch.tensor(pages, dtype=torch.int64, device=worker.device)
        for name, pool in worker.pools.paged.items():
            step = max(PIECE_BYTES // pool[0, 0].nbytes // comm.ranks, 1)
            for layer, target in enumerate(pool.view(torch.uint8)):
                if (entry := entries.get(f"{name}.{layer}")) is None:  # the draft head's, which can only cost drafts
                    target.index_fill_(0, places, 0)
                    continue
                for at in range(0, len(pages), step):
                    piece = entry.rows(first + at * size, first + min(at + step, len(pages)) * size)
                    lines = mine(name, reader.stacks({0: [piece]}, {})[0][0].view(torch.uint8))
                    target.index_copy_(0, places[at : at + step], lines.unflatten(0, (-1, size)))
        if worker.on_gpu:
            torch.cuda.synchronize(worker.device)
