"""How kernels start. From sm_90 on, a kernel may start while the one before it still runs (dependent launch).

Every program of every kernel calls `wait` once, and writes nothing before it. Before it, a program may read weights
and whatever was finished two kernels ago, which is how its loads overlap the previous kernel's work.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_compiling = ContextVar("compiling", default=False)
_invariant = ContextVar("invariant", default="")


class Card(NamedTuple):
    capability: int  # 90 for sm_90; 0 in the interpreter
    processors: int
    shared_bytes: int
    invariant: str = ""  # "decode" or "prefill": no kernel's order of sums may depend on the number of tokens


@cache
def _describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 2, 2**20)
    card: Any = torch.cuda.get_device_properties(device)
    return Card(card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def card_of(tensor: torch.Tensor) -> Card:
    card = _describe(tensor.device)
    return card._replace(invariant=kind) if (kind := _invariant.get()) else card


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel whose first argument is a tensor and which has a constexpr `PDL`."""
    dependent = card_of(args[0]).capability >= 90
    kernel.run(*args, grid=grid, warmup=_compiling.get(), PDL=dependent, launch_pdl=dependent, **options)


@contextmanager
def compiling() -> Iterator[None]:
    """Inside, a launch only starts to compile its kernel, on another core. Leaving waits for them all."""
    token = _compiling.set(True)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compiling.reset(token)


@contextmanager
def invariant(kind: str) -> Iterator[None]:
    """Inside, a token's result depends on nothing but its own row, among steps of this kind. Empty asks for nothing."""
    token = _invariant.set(kind)
    try:
        yield
    finally:
        _invariant.reset(token)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int) -> int:
    """The least one that is not below n."""
    return 1 << (n - 1).bit_length()


@triton.jit
def wait(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(matrix, first, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, AHEAD: tl.constexpr,
                  PDL: tl.constexpr):  # fmt: skip
    """Ask L2 for the first AHEAD weights of some rows of a 16-bit matrix, while the kernel before still runs."""
    if PDL and AHEAD:
        each = tl.arange(0, 256)
        sizes = tl.where((each < ROWS) & (first + each < N), 2 * AHEAD, 0)
        text: tl.constexpr = "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
        tl.inline_asm_elementwise(text, "=r,l,r", [matrix + (first + each).to(tl.int64) * K, sizes], tl.int32, False, 1)


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)
