"""Matrix times one vector, without the matrix units: the pieces that decoding's fused kernels are made of.

A tile is [runs, rows, 8]. A *run* is 16 bytes of one row, and so one thread's load: 8 plain weights, or 8 words of
codes that cover 16, 32 or 64 inputs. `fetch` needs no activations, so a kernel can call it before it waits.

In that order, and with no more threads than runs, Triton gives a thread the same run of every row and of the input,
and nothing passes through shared memory before the final sum. From Triton 3.7 on that takes the first two axes the
other way round, which `along` and `row_sums` see to.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels.launch import silu
from qwlab.kernels.packed import iq4_levels, nvfp4_scale, tiny_floats
from qwlab.ops.quant import Matrix

RUNS = tl.constexpr(int(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 7)))  # their axis in a tile


def pointers(matrix: Matrix | None) -> tuple[Tensor | None, ...]:
    """A matrix as four kernel arguments: weights or codes, scales, zeros (for NVFP4, its factors), order."""
    if matrix is None or isinstance(matrix, Tensor):
        return matrix, None, None, None
    return matrix.codes, matrix.scales, matrix.zeros if matrix.factors is None else matrix.factors, matrix.order


def layout(matrix: Matrix, prefix: str = "") -> dict[str, Any]:
    bits, group, coding = (16, 0, "int") if isinstance(matrix, Tensor) else (matrix.bits, matrix.group, matrix.coding)
    return {f"{prefix}BITS": bits, f"{prefix}GROUP": group, f"{prefix}CODING": coding}


@triton.jit
def along(values, AXIS: tl.constexpr):
    if AXIS == 0:
        return values[:, None, None]
    else:
        return values[None, :, None]


@triton.jit
def run_starts(first, BLOCK_K: tl.constexpr, BITS: tl.constexpr):
    """How many weights of a row come before each run of a block, as [runs, 1, 1]."""
    return first + along(tl.arange(0, BLOCK_K * BITS // 128), RUNS) * (128 // BITS)


@triton.jit
def fetch(weights, scales, zeros, expert, rows, k, live, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr,
          GROUP: tl.constexpr, CODING: tl.constexpr):  # fmt: skip
    """The runs that start at k in `rows` [rows], and a scale and a zero for each group of a run.

    `expert` is one number, or one for each run.
    """
    rows, lanes = along(rows, 1 - RUNS), tl.arange(0, 8)[None, None, :]
    live = live & (rows < N)
    if BITS == 16:
        at = (expert.to(tl.int64) * N + rows) * K + k + lanes
        return tl.load(weights + at, live, 0.0, eviction_policy="evict_first"), (1.0,), (0.0,)
    else:
        SPAN: tl.constexpr = max(GROUP, 128 // BITS)
        span = expert.to(tl.int64) * (K // SPAN) + k // SPAN
        at = (span * N + rows) * (SPAN * BITS // 16) + k % SPAN // (128 // BITS) * 8 + lanes
        words = tl.load(weights + at, live, 0, eviction_policy="evict_first")
        run_scales, run_zeros = (), ()
        for group in tl.static_range(SPAN // GROUP):
            line = (span * (SPAN // GROUP) + group) * N + rows
            run_scales += (tl.load(scales + line, live, 0.0),)
            if zeros is None:
                run_zeros += (2.0 ** (BITS - 1),)
            elif CODING == "float":
                run_zeros += (tl.load(zeros + expert * N + rows, live, 0.0),)
            else:
                run_zeros += (tl.load(zeros + line, live, 0.0).to(tl.float32),)
        return words, run_scales, run_zeros


@triton.jit
def _inputs(x, norm, order, expert, k, live, K: tl.constexpr, GATED: tl.constexpr):
    """Inputs k in fp32, times the norm's weight; and their squares without it."""
    if order is not None:
        k = tl.load(order + expert * K + k, live, 0)
    value = tl.load(x + k, live, 0.0).to(tl.float32)
    if GATED:
        value = silu(value) * tl.load(x + K + k, live, 0.0).to(tl.float32)
    squares = value * value
    if norm is not None:
        value *= tl.load(norm + k, live, 0.0)
    return value, squares


@triton.jit
def multiply(tile, x, norm, order, expert, k, live, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
             CODING: tl.constexpr, GATED: tl.constexpr):  # fmt: skip
    """A fetched tile times x, run by run, as [runs, rows, 1]; and the squares of the inputs, as [runs, 1, 8]."""
    words, scales, zeros = tile
    lanes = tl.arange(0, 8)[None, None, :]
    if BITS == 16:
        value, squares = _inputs(x, norm, order, expert, k + lanes, live, K, GATED)
        return tl.sum(words.to(tl.float32) * value, 2, keep_dims=True), squares
    else:
        # A masked code, read as the bits of an fp32, is the subnormal code * 2^(shift - 149). Multiplying it by a
        # scaled-up input is exact, and takes the place of a shift and a conversion for every weight.
        words = words.to(tl.uint16, bitcast=True).to(tl.uint32)
        SPAN: tl.constexpr = max(GROUP, 128 // BITS)
        PLANES: tl.constexpr = 16 // BITS // (SPAN // GROUP)  # that share a scale
        k = k // SPAN * SPAN + k % SPAN // (128 // BITS) * 8 + lanes
        squares = tl.zeros(k.shape, tl.float32)
        for group in tl.static_range(SPAN // GROUP):
            products = tl.zeros(words.shape, tl.float32)
            total = tl.zeros(k.shape, tl.float32)
            for plane in tl.static_range(group * PLANES, (group + 1) * PLANES):
                value, square = _inputs(x, norm, order, expert, k + plane * (SPAN * BITS // 16), live, K, GATED)
                if CODING == "int":
                    tiny = (words & (((1 << BITS) - 1) << (BITS * plane))).to(tl.float32, bitcast=True)
                    products += tiny * (value * 2.0 ** (80 - BITS * plane))
                    total += value
                elif CODING == "float":
                    products += tiny_floats(words, BITS * plane, BITS) * (value * 2.0**80)
                else:
                    products += iq4_levels(words, BITS * plane) * value
                squares += square
            sums = tl.sum(products, 2, keep_dims=True)
            if CODING == "int":
                sums = (sums * 2.0**69 - zeros[group] * tl.sum(total, 2, keep_dims=True)) * scales[group].to(tl.float32)
            elif CODING == "iq4":
                sums *= scales[group].to(tl.float32)
            elif BITS == 8:
                sums = sums * 2.0**40 * scales[group].to(tl.float32)
            else:
                sums = sums * 2.0**46 * nvfp4_scale(scales[group], zeros[group])
            if group == 0:
                runs = sums
            else:
                runs += sums
        return runs, squares


@triton.jit
def row_sums(runs):
    """[runs, rows, 1] to [rows]."""
    return tl.sum(tl.sum(runs, 2), RUNS)
