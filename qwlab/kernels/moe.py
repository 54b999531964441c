"""Experts. A few tokens take three launches and no sorting; more are grouped by expert for the matrix units."""

from dataclasses import replace
from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import offload, tiles
from qwlab.kernels.launch import card_of, ceil_div, launch, power_of_two, silu, wait
from qwlab.kernels.linear import linear
from qwlab.kernels.matmul import matmul
from qwlab.kernels.matvec import RUNS, along, fetch, layout, multiply, pointers, row_sums, run_starts
from qwlab.kernels.norm import rms_norm
from qwlab.kernels.route import reroute, route, sizes
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import ExpertWeights, Projection
from qwlab.spec import ExpertSpec


@triton.jit(do_not_specialize_on_alignment=["lines"])
def _gate_up(h, inputs, norm, gate, gate_scales, gate_zeros, gate_order, up, up_scales, up_zeros, up_order, hidden,
             lines, missed, eps, STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr,
             GROUP: tl.constexpr, CODING: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr,
             EXPERT_BLOCK: tl.constexpr, PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr, ROWS: tl.constexpr,
             BLOCK_K: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes ROWS activations of one pick of one token, after routing the token for itself.

    With a cache, the kernel before only copies the `missed` experts, so the others are computed before the wait.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    pick, token = tl.program_id(1), tl.program_id(2)
    if lines is None:
        wait(PDL)
    ids, _ = reroute(inputs + token * STRIDE + 2 * SHARED, EXPERTS, EXPERT_BLOCK, PICKS, PICK_BLOCK, True, WARPS)
    expert = tl.max(tl.max(tl.where(tl.arange(0, PICK_BLOCK)[None, :] == pick, ids, 0), 1), 0)
    if lines is not None:
        each, misses = tl.arange(0, 4 * PICK_BLOCK), tl.load(missed)  # enough for `tiles.FEW_TOKENS`
        found = tl.max((tl.load(missed + 1 + each, each < misses, -1) == expert).to(tl.int32))
        late = (found > 0) | (misses == 0)  # with nothing to wait for, the next kernel should start at once
        expert = tl.load(lines + expert)
        if late:
            wait(PDL)
    x = h + token * K
    for block in tl.static_range(tl.constexpr((K + BLOCK_K - 1) // BLOCK_K)):
        k = run_starts(block * BLOCK_K, BLOCK_K, BITS)
        gate_tile = fetch(gate, gate_scales, gate_zeros, expert, rows, k, k < K, N, K, BITS, GROUP, CODING)
        up_tile = fetch(up, up_scales, up_zeros, expert, rows, k, k < K, N, K, BITS, GROUP, CODING)
        more_gate, square = multiply(gate_tile, x, norm, gate_order, expert, k, k < K, K, BITS, GROUP, CODING, False)
        more_up, _ = multiply(up_tile, x, norm, up_order, expert, k, k < K, K, BITS, GROUP, CODING, False)
        if block == 0:
            gates, ups, squares = more_gate, more_up, square
        else:
            gates, ups, squares = gates + more_gate, ups + more_up, squares + square
    scale = tl.rsqrt(tl.sum(squares) / K + eps)
    y = silu(row_sums(gates) * scale) * row_sums(ups) * scale
    if lines is not None:
        if not late:
            wait(PDL)
    tl.store(hidden + (token * PICKS + pick) * N + rows, y, rows < N)


@triton.jit(do_not_specialize_on_alignment=["lines"])
def _down(hidden, inputs, down, scales, zeros, order, shared, shared_scales, shared_zeros, shared_order, residual, out,
          lines, STRIDE: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
          CODING: tl.constexpr, SHARED_BITS: tl.constexpr, SHARED_GROUP: tl.constexpr, SHARED_CODING: tl.constexpr,
          SHARED_BLOCK: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
          PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr, RENORMALIZE: tl.constexpr, ROWS: tl.constexpr,
          BLOCK_K: tl.constexpr, WARPS: tl.constexpr, PDL: tl.constexpr):  # fmt: skip
    """One program computes ROWS outputs of one token over all its picks, so sums need no atomics and repeat exactly.

    The router finished two kernels ago, so routing, the shared expert and the first fetch all come before the wait.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1)
    line = inputs + token * STRIDE
    ids, shares = reroute(line + 2 * SHARED, EXPERTS, EXPERT_BLOCK, PICKS, PICK_BLOCK, RENORMALIZE, WARPS)
    ids, shares = tl.max(ids, 0), tl.max(shares, 0)
    if lines is not None:
        ids = tl.load(lines + ids)
    y = tl.zeros((ROWS,), tl.float32)
    for block in tl.static_range(tl.constexpr((PICKS * K + BLOCK_K - 1) // BLOCK_K)):
        # The picks lie end to end, as one long row.
        at = run_starts(block * BLOCK_K, BLOCK_K, BITS)
        pick, k, live = at // K, at % K, at < PICKS * K
        index = tl.minimum((block * BLOCK_K + tl.arange(0, BLOCK_K * BITS // 128) * (128 // BITS)) // K, PICKS - 1)
        expert, share = along(tl.gather(ids, index, 0), RUNS), along(tl.gather(shares, index, 0), RUNS)
        tile = fetch(down, scales, zeros, expert, rows, k, live, N, K, BITS, GROUP, CODING)
        if block == 0:
            if SHARED:
                first, j = tl.zeros((), tl.int32), run_starts(0, SHARED_BLOCK, SHARED_BITS)
                shared_tile = fetch(shared, shared_scales, shared_zeros, first, rows, j, j < SHARED, N,
                                    SHARED, SHARED_BITS, SHARED_GROUP, SHARED_CODING)  # fmt: skip
                part, _unused = multiply(shared_tile, line, None, shared_order, first, j, j < SHARED, SHARED,
                                         SHARED_BITS, SHARED_GROUP, SHARED_CODING, True)  # fmt: skip
                y += row_sums(part) * tl.sigmoid(tl.load(line + 2 * SHARED + EXPERTS).to(tl.float32))
            if residual is not None:
                y += tl.load(residual + token * N + rows, rows < N).to(tl.float32)
            wait(PDL)
        x = hidden + (token * PICKS + pick) * K
        runs, _ = multiply(tile, x, None, order, expert, k, live, K, BITS, GROUP, CODING, False)
        y += row_sums(runs * share)
    tl.store(out + token * N + rows, y, rows < N)


@triton.jit(do_not_specialize=["tokens"])
def _combine(results, shares, activations, shared, residual, out, tokens, WIDTH: tl.constexpr, PICKS: tl.constexpr,
             SHARED: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
             PDL: tl.constexpr):  # fmt: skip
    """One program sums BLOCK_N outputs of BLOCK_T tokens over their picks.

    The shared expert's inputs were finished three kernels ago, so its product comes before the wait.
    """
    token = tl.program_id(1).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    live, inside = token < tokens, (token < tokens) & (columns < WIDTH)
    y = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    if shared is not None:
        for first in range(0, SHARED, BLOCK_K):
            k = first + tl.arange(0, BLOCK_K)
            x = tl.load(activations + token * SHARED + k[None, :], live, 0.0)
            y = tl.dot(x, tl.load(shared + columns * SHARED + k[:, None], columns < WIDTH, 0.0), y)
    wait(PDL)
    total = tl.zeros((BLOCK_T, BLOCK_N), tl.float32)
    if residual is not None:
        total += tl.load(residual + token * WIDTH + columns, inside).to(tl.float32)
    for pick in tl.static_range(PICKS):
        pair = token * PICKS + pick
        total += tl.load(results + pair * WIDTH + columns, inside).to(tl.float32) * tl.load(shares + pair, live)
    tl.store(out + token * WIDTH + columns, total + y, inside)


def _cached(weights: ExpertWeights) -> ExpertWeights:
    gate, up, down = weights.cache.pool.stacks
    return replace(weights, gate=gate, up=up, down=down)


def _few_tokens(
    h: Tensor, weights: ExpertWeights, spec: ExpertSpec, residual: Tensor | None, inputs: Tensor | None
) -> Tensor:
    (tokens, size), out = h.shape, torch.empty_like(h)
    inputs = linear(h, weights.inputs, norm=weights.norm, residual=inputs, out=inputs)
    hidden, lines, missed = h.new_empty(tokens, spec.picks, spec.width), None, None
    if weights.cache:
        offload.fetch(weights.cache, spec, tokens, inputs=inputs)
        weights, lines, missed = _cached(weights), weights.cache.lines, weights.cache.missed
    common = {"STRIDE": inputs.stride(0), **sizes(spec)}
    stored = layout(weights.gate)
    tile = tiles.expert_gate_up(card_of(h), tokens, size, stored["BITS"], stored["CODING"])
    launch(
        _gate_up, (ceil_div(spec.width, tile["ROWS"]), spec.picks, tokens),
        h, inputs, weights.norm.weight, *pointers(weights.gate), *pointers(weights.up), hidden, lines, missed,
        weights.norm.eps, N=spec.width, K=size, WARPS=tile["num_warps"], **common, **stored, **tile,
    )  # fmt: skip
    stored = layout(weights.down)
    tile = tiles.expert_down(card_of(h), tokens, spec.picks * spec.width, stored["BITS"], stored["CODING"])
    launch(
        _down, (ceil_div(size, tile["ROWS"]), tokens),
        hidden, inputs, *pointers(weights.down), *pointers(weights.shared_down), residual, out, lines,
        N=size, K=spec.width, RENORMALIZE=spec.renormalize, SHARED_BLOCK=power_of_two(spec.shared_width),
        WARPS=tile["num_warps"], **layout(h if weights.shared_down is None else weights.shared_down, "SHARED_"),
        **common, **stored, **tile,
    )  # fmt: skip
    return out


def _many_tokens(
    h: Tensor, weights: ExpertWeights, spec: ExpertSpec, residual: Tensor | None, inputs: Tensor | None
) -> Tensor:
    (tokens, size), out = h.shape, torch.empty_like(h)
    if weights.cache:
        offload.fetch_ahead(weights.cache, spec, tokens)
    counts = h.new_empty(power_of_two(spec.count), dtype=torch.int32)
    x = rms_norm(h, weights.norm, clear=counts)
    shares, routing, activations = route(linear(x, weights.inputs, residual=inputs, out=inputs), spec, counts)
    if weights.cache:
        routing = cast(Tensor, offload.fetch(weights.cache, spec, tokens, counts=counts)), routing[1]
        weights = _cached(weights)
    shared = weights.shared_down
    if isinstance(shared, QuantWeight):
        residual, shared = linear(activations, Projection((shared,)), residual=residual), None
    hidden, results = h.new_empty(tokens * spec.picks, spec.width), h.new_empty(tokens * spec.picks, size)
    matmul(x, weights.gate, hidden, up=weights.up, routing=routing)
    matmul(hidden, weights.down, results, routing=routing)
    tile = tiles.combine(card_of(h), tokens, spec.shared_width)
    launch(
        _combine, (ceil_div(size, tile["BLOCK_N"]), ceil_div(tokens, tile["BLOCK_T"])),
        results, shares, activations, shared, residual, out, tokens, WIDTH=size, PICKS=spec.picks,
        SHARED=spec.shared_width, **tile,
    )  # fmt: skip
    return out


def moe(
    h: Tensor, weights: ExpertWeights, spec: ExpertSpec, *, residual: Tensor | None, inputs: Tensor | None = None
) -> Tensor:
    few = len(h) <= tiles.FEW_TOKENS and not card_of(h).invariant
    return (_few_tokens if few else _many_tokens)(h, weights, spec, residual, inputs)
