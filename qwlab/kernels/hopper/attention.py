"""Prefill attention by three groups of warps: one copies pages into shared memory, and two take a query head each.

Within a head, one tile's softmax runs while the matrix units work on the tile before.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from qwlab.kernels.launch import wait

# A pipe is (two buffers, a barrier for each being full, a barrier for each being free). Tile t takes buffer t % 2.


@gluon.jit
def _pipe(DTYPE: gl.constexpr, BLOCK: gl.constexpr, DIM: gl.constexpr):
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(2):
        mbarrier.init(full.index(i), 128)
        mbarrier.init(free.index(i), 2)
    return gl.allocate_shared_memory(DTYPE, [2, BLOCK, DIM], gl.NVMMASharedLayout(128, 16)), full, free


@gluon.jit
def _take(pipe, tile):
    mbarrier.wait(pipe[1].index(tile & 1), tile >> 1 & 1)
    return pipe[0].index(tile & 1)


@gluon.jit
def _release(pipe, tile):
    mbarrier.arrive(pipe[2].index(tile & 1))


@gluon.jit
def _places(table, tile, end, BLOCK: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr):
    """The line of the pool of every 16th key. A thread copies from 16 keys of one page, so it needs one page id."""
    PAGES: gl.constexpr = gl.BlockedLayout([1, 16], [256 // DIM, DIM // 8], [4, 1], [1, 0])
    key = tile * BLOCK + gl.arange(0, BLOCK // 16, gl.SliceLayout(1, PAGES)) * 16
    return gl.load(table + key // PAGE, key < end, 0) * PAGE + key % PAGE


@gluon.jit
def _put(pipe, pool, places, tile, end, STRIDE: gl.constexpr):
    buffers, full, free = pipe
    BLOCK: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    COPY: gl.constexpr = gl.BlockedLayout([16, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
    PAGES: gl.constexpr = places.type.layout.parent
    spread = (places[:, None] + gl.zeros([BLOCK // 16, 16], gl.int32, PAGES)).reshape(BLOCK)
    starts = gl.convert_layout(spread, gl.SliceLayout(1, COPY), assert_trivial=True).to(gl.int64)[:, None] * STRIDE
    lanes, dims = gl.arange(0, BLOCK, gl.SliceLayout(1, COPY))[:, None], gl.arange(0, DIM, gl.SliceLayout(0, COPY))
    at = pool + starts + dims[None, :] + lanes % 16 * STRIDE
    mbarrier.wait(free.index(tile & 1), tile >> 1 & 1 ^ 1)
    if (tile + 1) * BLOCK <= end:
        async_copy.async_copy_global_to_shared(buffers.index(tile & 1), at)
    else:  # A page's unwritten tail may hold NaN, which a weight of zero would not remove.
        async_copy.async_copy_global_to_shared(buffers.index(tile & 1), at, lanes < end - tile * BLOCK)
    async_copy.mbarrier_arrive(full.index(tile & 1), increment_count=False)


@gluon.jit
def _copy(k, v, keys, values, table, end, STRIDE: gl.constexpr, PAGE: gl.constexpr):
    """Keys run a tile ahead of values, as they are used."""
    BLOCK: gl.constexpr = k[0].shape[1]
    DIM: gl.constexpr = k[0].shape[2]
    here, coming = _places(table, 0, end, BLOCK, DIM, PAGE), _places(table, 1, end, BLOCK, DIM, PAGE)
    _put(k, keys, here, 0, end, STRIDE)
    for tile in range(gl.cdiv(end, BLOCK)):
        later = _places(table, tile + 2, end, BLOCK, DIM, PAGE)
        if (tile + 1) * BLOCK < end:
            _put(k, keys, coming, tile + 1, end, STRIDE)
        _put(v, values, here, tile, end, STRIDE)
        here, coming = coming, later
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax(scores, top, total, tile, position, SCALE: gl.constexpr, MASKED: gl.constexpr):
    if MASKED:
        key = tile * scores.shape[1] + gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        last_seen = position + gl.arange(0, scores.shape[0], top.type.layout)
        scores = gl.where(key[None, :] <= last_seen[:, None], scores, -float("inf"))
    new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
    weights, shrink = gl.exp2(scores * SCALE - new_top[:, None]), gl.exp2(top - new_top)
    return weights, shrink, new_top, total * shrink + gl.sum(weights, 1)


@gluon.constexpr_function
def _rescaling(n):
    """Multiply a thread's n outputs, of two rows, unless every factor in its warp is 1.

    A row's maximum seldom rises late in a long context, and the card is short of power, so this is worth 18%.
    """
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * n + i};" for i in range(n))
    return f"""{{ .reg .pred p; setp.neu.f32 p, ${2 * n}, 1.0; setp.neu.or.f32 p, ${2 * n + 2}, 1.0, p;
        vote.sync.any.pred p, p, -1; @!p bra.uni DONE; {products} DONE: }}"""


@gluon.constexpr_function
def _operands(n):
    return ",".join(["=f"] * n + [str(i) for i in range(n)] + ["f"] * n)


@gluon.jit
def _sweep(state, q, k, v, first, last, position, SCALE: gl.constexpr, MASKED: gl.constexpr):
    """A turn scores one tile and adds the values of the tile before."""
    out, weights, shrink, top, total = state
    WEIGHTS: gl.constexpr = weights.type.layout
    EACH: gl.constexpr = out.shape[1] // 2
    SCORES: gl.constexpr = top.type.layout.parent
    for tile in range(first, last):
        scores = gl.zeros(weights.shape, gl.float32, SCORES)
        scores = warpgroup_mma(q, _take(k, tile).permute((1, 0)), scores, use_acc=False, is_async=True)
        factors = gl.convert_layout(shrink, gl.SliceLayout(1, out.type.layout), assert_trivial=True)[:, None]
        out = gl.inline_asm_elementwise(_rescaling(EACH), _operands(EACH), [out, factors], gl.float32, True, EACH)
        adding = warpgroup_mma(weights, _take(v, tile - 1), out, is_async=True)
        scores = warpgroup_mma_wait(1, deps=(scores,))
        _release(k, tile)
        fresh, shrink, top, total = _softmax(scores, top, total, tile, position, SCALE, MASKED)
        # Naming the softmax's results here keeps the compiler from moving it to after the wait.
        out, weights, fresh, total = warpgroup_mma_wait(0, deps=(adding, weights, fresh, total))
        _release(v, tile - 1)
        weights = gl.convert_layout(fresh.to(q.dtype), WEIGHTS, assert_trivial=True)
    return out, weights, shrink, top, total


@gluon.jit
def _head(k, v, queries, q, gate, result, head, first, count, position, GATE_STRIDE: gl.constexpr, HEADS: gl.constexpr,
          SCALE: gl.constexpr):  # fmt: skip
    ROWS: gl.constexpr = queries.shape[0]
    DIM: gl.constexpr = queries.shape[1]
    BLOCK: gl.constexpr = k[0].shape[1]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    FLAT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    lanes, dims = gl.arange(0, ROWS, gl.SliceLayout(1, FLAT))[:, None], gl.arange(0, DIM, gl.SliceLayout(0, FLAT))
    mine, at = (first.to(gl.int64) * HEADS + head) * DIM, lanes * HEADS * DIM + dims[None, :]
    queries.store(gl.load(q + mine + at, lanes < count, 0.0))
    fence_async_shared()

    top = gl.full([ROWS], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
    scores = warpgroup_mma(queries, _take(k, 0).permute((1, 0)), gl.zeros([ROWS, BLOCK], gl.float32, SCORES))
    _release(k, 0)
    fresh, shrink, top, total = _softmax(scores, top, gl.zeros_like(top), 0, position, SCALE, True)
    weights = gl.convert_layout(fresh.to(queries.dtype), gl.DotOperandLayout(0, OUT, 2))
    state = gl.zeros([ROWS, DIM], gl.float32, OUT), weights, shrink, top, total
    clear, tiles = gl.maximum(position // BLOCK, 1), gl.cdiv(position + count, BLOCK)
    state = _sweep(state, queries, k, v, 1, clear, position, SCALE, False)
    out, weights, shrink, top, total = _sweep(state, queries, k, v, clear, tiles, position, SCALE, True)
    out = warpgroup_mma(weights, _take(v, tiles - 1), out * gl.convert_layout(shrink, gl.SliceLayout(1, OUT))[:, None])
    queries.store((out * gl.convert_layout(1.0 / total, gl.SliceLayout(1, OUT))[:, None]).to(queries.dtype))
    y = queries.load(FLAT)
    if GATE_STRIDE:
        gate += first.to(gl.int64) * GATE_STRIDE + head * 2 * DIM
        opening = gl.load(gate + lanes * GATE_STRIDE + dims[None, :], lanes < count, 0.0).to(gl.float32)
        y = (y.to(gl.float32) / (1.0 + gl.exp(-opening))).to(queries.dtype)
    gl.store(result + mine + at, y, lanes < count)


@gluon.jit
def prefill(q, gate, keys, values, result, chunks, positions, seats, page_table, GATE_STRIDE: gl.constexpr,
            table_stride, HEADS: gl.constexpr, KV_HEADS: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
            SCALE: gl.constexpr, CHUNK: gl.constexpr, PACK: gl.constexpr, BLOCK: gl.constexpr,
            PDL: gl.constexpr):  # fmt: skip
    """One program takes one chunk of tokens for two query heads of one kv head."""
    DTYPE: gl.constexpr = q.dtype.element_ty
    chunk = chunks + (gl.num_programs(1) - 1 - gl.program_id(1)) * 4
    first, count = gl.load(chunk), gl.load(chunk + 1)
    wait(PDL)
    if count > 0:
        position, table = gl.load(positions + first), page_table + gl.load(seats + first) * table_stride
        head = gl.program_id(0) * PACK
        kv = head // (HEADS // KV_HEADS) * DIM
        k, v = _pipe(DTYPE, BLOCK, DIM), _pipe(DTYPE, BLOCK, DIM)
        left = gl.allocate_shared_memory(DTYPE, [CHUNK, DIM], gl.NVMMASharedLayout(128, 16))
        right = gl.allocate_shared_memory(DTYPE, [CHUNK, DIM], gl.NVMMASharedLayout(128, 16))
        gates = q if gate is None else gate
        gl.warp_specialize(
            [
                (_head, (k, v, left, q, gates, result, head, first, count, position, GATE_STRIDE, HEADS, SCALE)),
                (_head, (k, v, right, q, gates, result, head + 1, first, count, position, GATE_STRIDE, HEADS, SCALE)),
                (_copy, (k, v, keys + kv, values + kv, table, position + count, KV_HEADS * DIM, PAGE)),
            ],
            [4, 4],
            [232, 40],
        )
