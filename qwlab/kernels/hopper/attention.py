"""Prefill attention in which one tile's softmax runs while the matrix units work on the tile before."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from qwlab.kernels.launch import wait


@gluon.jit
def _places(table, tile, end, buffers, PAGE: gl.constexpr):
    """The line of the pool of every eighth key. A thread copies from 8 keys of one page, so it needs one page id."""
    BLOCK: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    EIGHTS: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [8, 1], [1, 0])
    key = tile * BLOCK + gl.arange(0, BLOCK // 8, gl.SliceLayout(1, EIGHTS)) * 8
    return gl.load(table + key // PAGE, key < end, 0) * PAGE + key % PAGE


@gluon.jit
def _request(buffers, pool, places, tile, end, STRIDE: gl.constexpr, MASKED: gl.constexpr):
    BLOCK: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    EIGHTS: gl.constexpr = places.type.layout.parent
    COPY: gl.constexpr = gl.BlockedLayout([8, 8], [256 // DIM, DIM // 8], [8, 1], [1, 0])
    spread = (places[:, None] + gl.zeros([BLOCK // 8, 8], gl.int32, EIGHTS)).reshape(BLOCK)
    starts = gl.convert_layout(spread, gl.SliceLayout(1, COPY), assert_trivial=True).to(gl.int64)[:, None] * STRIDE
    lanes, dims = gl.arange(0, BLOCK, gl.SliceLayout(1, COPY))[:, None], gl.arange(0, DIM, gl.SliceLayout(0, COPY))
    # A page's unwritten tail may hold NaN, which a weight of zero would not remove.
    live = tile * BLOCK + lanes < end if MASKED else None
    at = pool + starts + dims[None, :] + lanes % 8 * STRIDE
    async_copy.async_copy_global_to_shared(buffers.index(tile % 2), at, live)


@gluon.jit
def _softmax(scores, top, total, tile, last_seen, SCALE: gl.constexpr, MASKED: gl.constexpr):
    if MASKED:
        key = tile * scores.shape[1] + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
    weights, shrink = gl.exp2(scores * SCALE - new_top[:, None]), gl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + gl.sum(weights, 1)


@gluon.jit
def _sweep(state, q, k, v, keys, values, table, first, last, end, last_seen, SCALE: gl.constexpr,
           STRIDE: gl.constexpr, PAGE: gl.constexpr, MASKED: gl.constexpr, EARLY: gl.constexpr):  # fmt: skip
    """A turn scores one tile, adds the values of the tile before, and requests the next turn's keys and values."""
    out, weights, shrink, top, total, here, coming = state
    ROWS: gl.constexpr = q.shape[0]
    SCORES: gl.constexpr = top.type.layout.parent
    LINES: gl.constexpr = gl.SliceLayout(1, out.type.layout)
    WEIGHTS: gl.constexpr = weights.type.layout
    BLOCK: gl.constexpr = k.shape[1]
    for tile in range(first, last):
        later = _places(table, tile + 2, end, k, PAGE)
        async_copy.wait_group(0)
        if EARLY == 1:
            _request(k, keys, coming, tile + 1, end, STRIDE, MASKED)
            _request(v, values, here, tile, end, STRIDE, MASKED)
        scores = gl.zeros([ROWS, BLOCK], gl.float32, SCORES)
        scores = warpgroup_mma(q, k.index(tile % 2).permute((1, 0)), scores, use_acc=False, is_async=True)
        if EARLY == 0:
            _request(k, keys, coming, tile + 1, end, STRIDE, MASKED)
            _request(v, values, here, tile, end, STRIDE, MASKED)
        out *= gl.convert_layout(shrink, LINES, assert_trivial=True)[:, None]
        adding = warpgroup_mma(weights, v.index((tile + 1) % 2), out, is_async=True)
        if EARLY == 2:
            _request(k, keys, coming, tile + 1, end, STRIDE, MASKED)
            _request(v, values, here, tile, end, STRIDE, MASKED)
        async_copy.commit_group()
        fresh, shrink, top, total = _softmax(warpgroup_mma_wait(1, deps=(scores,)), top, total, tile, last_seen, SCALE,
                                             MASKED)  # fmt: skip
        # Naming the softmax's results here keeps the compiler from moving it to after the wait.
        out, weights, fresh, total = warpgroup_mma_wait(0, deps=(adding, weights, fresh, total))
        weights = gl.convert_layout(fresh.to(q.dtype), WEIGHTS, assert_trivial=True)
        here, coming = coming, later
    return out, weights, shrink, top, total, here, coming


@gluon.jit
def prefill(q, gate, keys, values, result, chunks, positions, seats, page_table, GATE_STRIDE: gl.constexpr,
            table_stride, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
            SCALE: gl.constexpr, CHUNK: gl.constexpr, PACK: gl.constexpr, BLOCK: gl.constexpr, EARLY: gl.constexpr,
            PDL: gl.constexpr):  # fmt: skip
    """One program takes one chunk of tokens for two query heads of one kv head, a warp group each."""
    ROWS: gl.constexpr = PACK * CHUNK
    STRIDE: gl.constexpr = KV_HEADS * DIM
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BLOCK, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, DIM, 16])
    FLAT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    SHARED: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    DTYPE: gl.constexpr = q.dtype.element_ty
    chunk = chunks + (gl.num_programs(1) - 1 - gl.program_id(1)) * 4
    first, count = gl.load(chunk), gl.load(chunk + 1)
    wait(PDL)
    if count == 0:
        return
    position, table = gl.load(positions + first), page_table + gl.load(seats + first) * table_stride
    end, kv = position + count, gl.program_id(0) * PACK // (HEADS // KV_HEADS) * DIM
    keys, values = keys + kv, values + kv
    lanes, dims = gl.arange(0, ROWS, gl.SliceLayout(1, FLAT))[:, None], gl.arange(0, DIM, gl.SliceLayout(0, FLAT))
    token, head, live = first.to(gl.int64) + lanes % CHUNK, gl.program_id(0) * PACK + lanes // CHUNK, lanes % CHUNK < count
    queries = gl.allocate_shared_memory(DTYPE, [ROWS, DIM], SHARED)
    k, v = gl.allocate_shared_memory(DTYPE, [2, BLOCK, DIM], SHARED), gl.allocate_shared_memory(DTYPE, [2, BLOCK, DIM], SHARED)
    async_copy.async_copy_global_to_shared(queries, q + (token * HEADS + head) * DIM + dims[None, :], live)
    start, here = _places(table, 0, end, k, PAGE), _places(table, 1, end, k, PAGE)
    _request(k, keys, start, 0, end, STRIDE, True)
    async_copy.commit_group()
    _request(k, keys, here, 1, end, STRIDE, True)
    _request(v, values, start, 0, end, STRIDE, True)
    async_copy.commit_group()
    coming = _places(table, 2, end, k, PAGE)
    async_copy.wait_group(1)
    fence_async_shared()

    last_seen = position + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)) % CHUNK
    top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    scores = warpgroup_mma(queries, k.index(0).permute((1, 0)), gl.zeros([ROWS, BLOCK], gl.float32, SCORES))
    fresh, shrink, top, total = _softmax(scores, top, gl.zeros_like(top), 0, last_seen, SCALE, True)
    weights = gl.convert_layout(fresh.to(DTYPE), gl.DotOperandLayout(0, OUT, 2))
    state = gl.zeros([ROWS, DIM], gl.float32, OUT), weights, shrink, top, total, here, coming
    clear, tiles = gl.maximum(position // BLOCK - 1, 1), gl.cdiv(end, BLOCK)
    state = _sweep(state, queries, k, v, keys, values, table, 1, clear, end, last_seen, SCALE, STRIDE, PAGE, False, EARLY)
    state = _sweep(state, queries, k, v, keys, values, table, clear, tiles, end, last_seen, SCALE, STRIDE, PAGE, True, EARLY)
    out, weights, shrink, top, total, here, coming = state
    async_copy.wait_group(0)
    out = warpgroup_mma(weights, v.index((tiles + 1) % 2), out * gl.convert_layout(shrink, gl.SliceLayout(1, OUT))[:, None])
    out *= gl.convert_layout(1.0 / total, gl.SliceLayout(1, OUT))[:, None]
    y = gl.convert_layout(out.to(DTYPE), FLAT)
    if gate is not None:
        opening = gl.load(gate + token * GATE_STRIDE + head * 2 * DIM + dims[None, :], live, 0.0).to(gl.float32)
        y = (y.to(gl.float32) / (1.0 + gl.exp(-opening))).to(DTYPE)
    gl.store(result + (token * HEADS + head) * DIM + dims[None, :], y, live)
