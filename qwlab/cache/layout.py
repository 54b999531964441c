"""The tensors that the cache is made of. The memory plan, the pools and their copies all derive from this."""

import math
from typing import NamedTuple

from qwlab.spec import CONV_WIDTH, DeltaSpec, ModelSpec

ITEMSIZE = {"float32": 4, "bfloat16": 2, "float16": 2}


class PoolTensor(NamedTuple):
    """It is allocated as [layers, pages or slots, *shape]."""

    layers: int
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        """Of one page or slot, in all layers."""
        return self.layers * math.prod(self.shape) * ITEMSIZE[self.dtype]


class CacheLayout(NamedTuple):
    """One rank's. The names are the fields of `Pages` and `Slots` in `ops/types.py`."""

    page_size: int
    pages: dict[str, PoolTensor]  # the KV cache of the attention layers
    slots: dict[str, PoolTensor]  # what the delta net carries from token to token

    @classmethod
    def of(cls, spec: ModelSpec, page_size: int, dtype: str) -> "CacheLayout":
        attention, delta, deltas = spec.attention, spec.delta or DeltaSpec(0, 0, 0, 0), spec.count("delta")
        kv = PoolTensor(spec.count("attention"), (page_size, attention.kv_heads, attention.head_dim), dtype)
        slots = {
            "states": PoolTensor(deltas, (delta.value_heads, delta.value_dim, delta.key_dim), "float32"),
            "rings": PoolTensor(deltas, (CONV_WIDTH, delta.channels), dtype),
        }
        return cls(page_size, {"keys": kv, "values": kv}, slots)

    @property
    def token_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.pages.values()) // self.page_size

    @property
    def slot_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.slots.values())
