"""The tensors that the cache is made of. The memory plan, the pools and their copies all derive from this."""

import math
from typing import NamedTuple

from qwlab.spec import CONV_WIDTH, DeltaSpec, ModelSpec

ITEMSIZE = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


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
    wide_pages: dict[str, PoolTensor]  # 8-bit pages are widened for prefills, one layer at a time

    @classmethod
    def of(cls, spec: ModelSpec, page_size: int, dtype: str, kv_dtype: str = "auto") -> "CacheLayout":
        attention, delta, deltas = spec.attention, spec.delta or DeltaSpec(0, 0, 0, 0), spec.count("delta")
        kv = PoolTensor(spec.count("attention"), (page_size, attention.kv_heads, attention.head_dim), dtype)
        slots = {
            "states": PoolTensor(deltas, (delta.value_heads, delta.value_dim, delta.key_dim), "float32"),
            "rings": PoolTensor(deltas, (CONV_WIDTH, delta.channels), dtype),
        }
        if kv_dtype != "fp8":
            return cls(page_size, {"keys": kv, "values": kv}, slots, {})
        narrow, wide = kv._replace(dtype="float8_e4m3fn"), kv._replace(layers=1)
        return cls(page_size, {"keys": narrow, "values": narrow}, slots, {"keys": wide, "values": wide})

    @property
    def token_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.pages.values(), *self.wide_pages.values())) // self.page_size

    @property
    def slot_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.slots.values())
