"""Symmetric int4 in groups of 128, times many bf16 tokens. Codes are expanded in the matrix units' registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from qwlab.kernels.launch import silu, wait
from qwlab.kernels.packed import nibbles
from qwlab.kernels.route import find_tile


@gluon.jit
def _request(
    sources,
    buffers,
    turn,
    STAGES: gl.constexpr,
    TURNS: gl.constexpr,
    N: gl.constexpr,
    STEPS: gl.constexpr,
    ROWS: gl.constexpr,
):
    """Start copying one turn's inputs, and both halves' codes and scales."""
    if turn < TURNS:
        stage, step = turn % STAGES, turn % STEPS
        line = step * N + turn // STEPS * ROWS
        offsets = step * 128, line * 32, line * 32, line, line
        for i in gl.static_range(5):
            async_copy.async_copy_global_to_shared(buffers[i].index(stage), sources[i] + offsets[i])
    async_copy.commit_group()


@gluon.jit
def _lines(members, first, count, T: gl.constexpr, LAYOUT: gl.constexpr):
    ranks = gl.arange(0, T, LAYOUT)
    live = ranks < count
    lines = first + gl.minimum(ranks, count - 1)
    if members is not None:
        lines = gl.load(members + lines)
    return lines.to(gl.int64), live


@gluon.jit
def _tile(x, halves, bias, residual, out, members, first, count, row, X_STRIDE: gl.constexpr, OUT_STRIDE: gl.constexpr,
          N: gl.constexpr, K: gl.constexpr, PICKS: gl.constexpr, GATED: gl.constexpr, BLOCK_N: gl.constexpr,
          T: gl.constexpr, ROUNDS: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, T, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    INPUTS: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [WARPS, 1], [1, 0])
    WORDS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [WARPS, 1], [1, 0])
    OUTPUTS: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, WARPS], [0, 1])
    STEPS: gl.constexpr = K // 128
    ROWS: gl.constexpr = BLOCK_N if GATED else 2 * BLOCK_N
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, T, 128], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK_N, 32], SWIZZLED),
        gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK_N, 32], SWIZZLED),
        gl.allocate_shared_memory(halves[2].dtype.element_ty, [STAGES, BLOCK_N], FLAT),
        gl.allocate_shared_memory(halves[3].dtype.element_ty, [STAGES, BLOCK_N], FLAT),
    )

    tokens = _lines(members, first, count, T, gl.SliceLayout(1, INPUTS))[0] // PICKS
    inputs = x + tokens[:, None] * X_STRIDE + gl.arange(0, 128, gl.SliceLayout(0, INPUTS))[None, :]
    words = gl.arange(0, BLOCK_N, gl.SliceLayout(1, WORDS))[:, None] * 32
    words += gl.arange(0, 32, gl.SliceLayout(0, WORDS))[None, :]
    rows = gl.arange(0, BLOCK_N, gl.BlockedLayout([2], [32], [WARPS], [0]))
    sources = inputs, halves[0] + words, halves[1] + words, halves[2] + rows, halves[3] + rows
    if not GATED:
        wait(PDL)
    for ahead in gl.static_range(STAGES - 1):
        _request(sources, buffers, ahead, STAGES, ROUNDS * STEPS, N, STEPS, ROWS)

    for lap in range(ROUNDS):
        left, right = gl.zeros([BLOCK_N, T], gl.float32, TOTALS), gl.zeros([BLOCK_N, T], gl.float32, TOTALS)
        for turn in range(lap * STEPS, (lap + 1) * STEPS):
            async_copy.wait_group(STAGES - 2)
            _request(sources, buffers, turn + STAGES - 1, STAGES, ROUNDS * STEPS, N, STEPS, ROWS)
            stage = turn % STAGES
            left_words, right_words = buffers[1].index(stage).load(WEIGHTS), buffers[2].index(stage).load(WEIGHTS)
            left_scale = buffers[3].index(stage).load(gl.SliceLayout(1, WEIGHTS))[:, None]
            right_scale = buffers[4].index(stage).load(gl.SliceLayout(1, WEIGHTS))[:, None]
            a, b = left, right
            for plane in gl.static_range(4):
                part = buffers[0].index(stage).slice(32 * plane, 32, 1).permute((1, 0))
                a = warpgroup_mma(nibbles(left_words, left_scale, 8.0, 4 * plane), part, a, is_async=True)
                b = warpgroup_mma(nibbles(right_words, right_scale, 8.0, 4 * plane), part, b, is_async=True)
            left, right = warpgroup_mma_wait(0, deps=(a, b))

        results = (silu(left) * right,) if GATED else (left, right)
        lines, live = _lines(members, first, count, T, gl.SliceLayout(0, OUTPUTS))
        for half in gl.static_range(len(results)):
            outputs = row + lap * ROWS + half * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(1, OUTPUTS))[:, None]
            at = lines[None, :] * OUT_STRIDE + outputs
            y = gl.convert_layout(results[half].to(out.dtype.element_ty), OUTPUTS)
            if bias is not None:
                y += gl.load(bias + outputs)
            if residual is not None:
                y += gl.load(residual + at, live[None, :])
            gl.store(out + at, y, live[None, :])


@gluon.jit(do_not_specialize=["tokens"])
def int4_matmul(x, codes, scales, up_codes, up_scales, bias, residual, out, counts, members, tokens,
                X_STRIDE: gl.constexpr, OUT_STRIDE: gl.constexpr, N: gl.constexpr, K: gl.constexpr,
                EXPERTS: gl.constexpr, EXPERT_BLOCK: gl.constexpr, PICKS: gl.constexpr, BLOCK_N: gl.constexpr,
                BLOCK_T: gl.constexpr, SIZES: gl.constexpr, ROUNDS: gl.constexpr, STAGES: gl.constexpr,
                PDL: gl.constexpr):  # fmt: skip
    """One program takes up to BLOCK_T tokens of one expert through ROUNDS pairs of BLOCK_N rows.

    A pair's halves are gate and up, or else neighbours. An expert's last tile takes the least of SIZES halving widths.
    """
    GATED: gl.constexpr = up_codes is not None
    SPAN: gl.constexpr = ROUNDS * (BLOCK_N if GATED else 2 * BLOCK_N)
    tile, row = gl.program_id(0) // (N // SPAN), gl.program_id(0) % (N // SPAN) * SPAN
    every = gl.arange(0, EXPERT_BLOCK, gl.BlockedLayout([8], [32], [gl.num_warps()], [0]))
    if GATED:  # Otherwise the gated product came between routing and this one, and only the inputs are new.
        wait(PDL)
    expert, first, count = find_tile(counts, every, tile, tokens, EXPERTS, BLOCK_T)
    line = expert * (K // 128) * N + row
    if GATED:
        halves = codes + line * 32, up_codes + line * 32, scales + line, up_scales + line
    else:
        halves = codes + line * 32, codes + (line + BLOCK_N) * 32, scales + line, scales + line + BLOCK_N
    for size in gl.static_range(SIZES):
        if (count <= BLOCK_T >> size) & (count > (0 if size == SIZES - 1 else BLOCK_T >> size + 1)):
            _tile(x, halves, bias, residual, out, members, first, count, row, X_STRIDE, OUT_STRIDE, N, K, PICKS, GATED,
                  BLOCK_N, BLOCK_T >> size, ROUNDS, STAGES, PDL)  # fmt: skip
