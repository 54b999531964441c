"""EXPERT_OFFLOAD on a device: moving weights to the host, and the pools that cache the experts among them."""

import mmap
import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from qwlab.errors import BudgetError
from qwlab.memory import HostWeights, MemoryPlan
from qwlab.model.decoder import Decoder
from qwlab.model.layers import Experts
from qwlab.ops.offload import ExpertCache, ExpertPool, Stacks
from qwlab.ops.weights import form_of, named_tensors
from qwlab.report import GIB
from qwlab.worker.seats import download


class _Pinned:
    """Host memory that a GPU reads in place. torch's own is rounded up to a power of two, and never given back."""

    def __init__(self, size: int, device: torch.device) -> None:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)  # a fork would copy pinned pages at once
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        runtime: Any = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(address, size, 0)):
            raise BudgetError(
                f"The system refused to pin another {size / GIB:.2f} GiB of host memory for the experts (CUDA error "
                f"{code}). Free some, or set EXPERT_OFFLOAD=off."
            )
        self.__cuda_array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        weakref.finalize(self, _unpin, address, memory, device).atexit = False


def _unpin(address: int, memory: mmap.mmap, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    runtime: Any = torch.cuda.cudart()
    runtime.cudaHostUnregister(address)


def move_to_host(weights: object) -> None:
    """In place. To torch and to kernels these stay tensors of the GPU, only slow to read."""
    for _, tensor in named_tensors(weights):
        if tensor.is_cuda:
            host = torch.as_tensor(_Pinned(tensor.nbytes, tensor.device), device=tensor.device)
            tensor.set_(host.view(tensor.dtype).view(tensor.shape).copy_(tensor))  # type: ignore[call-overload]
    torch.cuda.empty_cache()  # or lasting weights would be cut from the freed blocks, and strand the rest of them


def _stacks(part: Experts) -> Stacks:
    return part.weights.gate, part.weights.up, part.weights.down


def _size(part: Experts) -> int:
    return sum(tensor.nbytes for _, tensor in named_tensors(_stacks(part)))


def _parts(model: Decoder) -> list[Experts]:
    """The draft head's experts stay on the card."""
    return [part for part in model.blocks.modules() if isinstance(part, Experts)]


def _stored_alike(model: Decoder) -> list[list[Experts]]:
    groups: dict[object, list[Experts]] = {}
    for part in _parts(model):
        groups.setdefault(form_of(_stacks(part)), []).append(part)
    return list(groups.values())


def host_weights(model: Decoder) -> HostWeights:
    least = sum(_size(part) for group in _stored_alike(model) for part in group[:2])
    return HostWeights(sum(map(_size, _parts(model))), least, 0 if model.spec.tied_head else model.embedding.nbytes)


class Offload:
    """Gives each block's `ExpertWeights` a cache, until `close`."""

    def __init__(self, model: Decoder, plan: MemoryPlan) -> None:
        device, host = model.embedding.device, host_weights(model)
        self._parts, self._edits = _parts(model), -1
        self._pools: list[ExpertPool] = []
        self._tally, self._reported = torch.zeros(2, dtype=torch.int64, device=device), [0, 0]
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        spare = (plan.parts["expert cache"] - host.least_cache_bytes) / max(
            host.expert_bytes - host.least_cache_bytes, 1
        )
        caches: dict[Experts, ExpertCache] = {}
        for group in _stored_alike(model):
            count, least = group[0].spec.count, min(len(group), 2)
            lines = least * count + int(min(spare, 1) * (len(group) - least) * count)
            self._pools.append(pool := ExpertPool([_stacks(part) for part in group], lines, self._tally))
            caches |= {part: ExpertCache(pool, index, _stacks(part)) for index, part in enumerate(group)}
        following = None
        for part in reversed(self._parts):
            cache = caches[part]
            cache.long_step, cache.stream = plan.graph_tokens, self._stream
            cache.leads, cache.following = part is self._parts[0], following
            part.weights, following = replace(part.weights, cache=cache), cache

    def after_step(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        """A step that raised may have left a copy under way."""
        if error is not None and self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def tally(self) -> Tensor:
        return download(self._tally)

    def news(self, tally: Tensor) -> tuple[int, int]:
        """How many experts were wanted, and how many fetched, between the last tally and this one."""
        before, self._reported = self._reported, tally.tolist()
        return self._reported[0] - before[0], self._reported[1] - before[1]

    def follow_edits(self, count: int) -> None:
        """Once a weight has been written to, the cache may hold what it was."""
        if count != self._edits:
            self._edits = count
            for pool in self._pools:
                pool.clear()

    def forget_warm_up(self) -> None:
        for pool in self._pools:
            pool.clear()
        self._tally.zero_()

    def close(self) -> None:
        for part in self._parts:
            part.weights = replace(part.weights, cache=None)
