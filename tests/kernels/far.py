"""Run the kernels in the interpreter on data past element 2^31, and compare with the same data near the start.

python -m tests.kernels.far. An offset that wraps crashes the process, so a test runs this in one of its own.
"""

import math
import mmap
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from triton.runtime import interpreter

from qwlab.kernels import TRITON, launch, linear, matmul, moe, norm, tiles
from qwlab.ops import TORCH
from qwlab.ops.linear import swiglu
from qwlab.ops.norm import gated_norm
from qwlab.ops.types import SEAT_WIDTH, Field, Pages, Seats, Slots
from qwlab.spec import DeltaSpec

from . import cases
from .cases import assert_close, make_batch, randn

NO_RESERVE = 0x4000


def far(near, first=None):
    """A tensor that ends with `near`, after 2^31 or more untouched elements; and the index where `near` starts."""
    first = first or -(-(2**31) // near[0].numel() // 64) * 64
    shape = first + len(near), *near.shape[1:]
    memory = mmap.mmap(-1, math.prod(shape) * near.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE)
    whole = torch.frombuffer(memory, dtype=near.dtype).view(shape)
    whole[first:] = near
    return whole, first


@contextmanager
def only_program(*ids):
    builder = interpreter.interpreter_builder
    with mock.patch.object(builder, "set_grid_idx", lambda *_: setattr(builder, "grid_idx", (*ids, 0, 0)[:3])):
        yield


def pages():
    spec, rows = cases.attention_spec(4, 2, 32, 16, gated=False), [(20, 1), (3, 18)]
    batch, weights, qkv = make_batch(rows, rope=spec.rope), cases.attention_weights(spec), randn(19, 8 * 32)
    near = cases.filled_pages(rows, batch, spec)
    (keys, first), (values, _) = map(far, near)
    wanted = TORCH.attend(TORCH.rotate_and_store(qkv, weights, spec, near, batch), None, near, batch)
    distant, batch = Pages(keys, values), replace(batch, page_table=batch.page_table + first)
    assert_close(
        TRITON.attend(TRITON.rotate_and_store(qkv, weights, spec, distant, batch), None, distant, batch), wanted
    )


def slots():
    spec = DeltaSpec(1, 1, 32, 32)
    batch = make_batch([(5, 1), (11, 9)], snapshots={1: ((16, 3),)})
    weights, x = cases.delta_weights(spec), cases.delta_inputs(10, spec)
    near, outs = cases.delta_slots(4, spec), torch.empty(2, 10, 32)
    rings, first = far(near.rings)
    states, _ = far(near.states, first)
    for ops, pools, shift, out in ((TORCH, near, 0, outs[0]), (TRITON, Slots(states, rings), first, outs[1])):
        chunks = batch.chunks.clone()
        chunks[chunks[:, 3] >= 0, 3] += shift
        for op in (ops.delta_step, ops.delta_scan):
            op(x, weights, spec, pools, replace(batch, slots=batch.slots + shift, chunks=chunks), out)
    assert_close(outs[1], outs[0])
    assert_close(states[first:], near.states)
    assert_close(rings[first:, 1:], near.rings[:, 1:])


def accepted_drafts():
    """They are committed in all blocks at once, and here the second block's slots end past 2^31."""
    spec, batch = DeltaSpec(1, 1, 32, 32), replace(make_batch([(5 + index, 1) for index in range(4)]), width=4)
    near, journal = cases.delta_slots(2, spec), randn(2, 4, sum(spec.journal_parts))
    rings, first = far(near.rings)
    states, _ = far(near.states, first)
    TORCH.delta_commit(Slots(near.states[None], near.rings[None], journal[1:]), spec, batch)
    blocks = Slots(states.unflatten(0, (2, -1)), rings.unflatten(0, (2, -1)), journal)
    TRITON.delta_commit(blocks, spec, replace(batch, slots=batch.slots + first - len(states) // 2))
    assert_close(states[first:], near.states)
    assert_close(rings[first:], near.rings)


def tokens():
    x, weight = randn(16, 2048), cases.norm(2048)
    (distant, first), (out, _) = far(x), far(x)
    with only_program(first):
        launch.launch(
            norm._rms_norm, (1,), distant, weight.weight, None, out, None, 1e-6, CLEAR=0, WIDTH=2048, BLOCK=2048
        )
        assert_close(out[first, None], TORCH.rms_norm(x[:1], weight))
        launch.launch(linear._swiglu, (1,), distant, out, WIDTH=1024, BLOCK=1024)
        assert_close(out.view(-1, 1024)[first, None], swiglu(x[:1]))
        out[first], heads = x[1], cases.norm(128)
        launch.launch(
            norm._gated_norm, (1,), out, distant, heads.weight, None, heads.eps, GATE_STRIDE=2048, HEADS=16, DIM=128,
            BLOCK=16,
        )  # fmt: skip
        assert_close(out[first, None], gated_norm(x[1:2], x[:1], heads))


def expert_results():
    """With 8 picks of width 2,048, token 131,072 is the first whose results lie past 2^31."""
    hidden, matrix, token = randn(16, 128), cases.matrix(1, 2048, 128, format="int4"), 2**17
    results, first = far(torch.zeros(128, 2048))
    inputs, lines = torch.empty(len(results), 128), first + torch.arange(16, dtype=torch.int32)
    inputs[first : first + 16] = hidden
    matmul.matmul(inputs, matrix, results, routing=(lines.new_tensor([16]), lines[None]))
    wanted = hidden @ matrix[0].dequantize().T
    assert_close(results[first : first + 16], wanted)
    out, tile = torch.empty(token + 2, 2048), tiles.combine(launch.card_of(hidden), 1, 0)
    with only_program(0, token // tile["BLOCK_T"]):
        shares = torch.ones(token + 2, 8)
        launch.launch(
            moe._combine, (1,), results, shares, None, None, None, out, len(out), WIDTH=2048, PICKS=8, SHARED=0, **tile
        )
    assert_close(out[token:, :256], wanted.view(2, 8, -1).sum(1)[:, :256])


def expert_weights():
    x, near, out = randn(16, 128), cases.matrix(1, 8192, 128), torch.empty(16, 8192)
    stack, first = far(near)
    counts = torch.zeros(len(stack), dtype=torch.int32).index_fill(0, torch.tensor(first), 16)
    with mock.patch.object(
        matmul, "launch", lambda kernel, grid, *args, **options: launch.launch(kernel, (1,), *args, **options)
    ):
        matmul.matmul(x, stack, out, routing=(counts, torch.arange(16, dtype=torch.int32).repeat(len(stack), 1)))
    assert_close(out[:, :64], x @ near[0, :64].T)


def seats():
    logits, out = randn(1, 4096), torch.zeros(1, 2, dtype=torch.int32)
    (bias, seat), (seen, _) = far(randn(1, 4096)), far(torch.zeros(1, 4096, dtype=torch.int8))
    table, wanted = torch.empty(seat + 1, SEAT_WIDTH, dtype=torch.int32), (logits + bias[seat]).argmax()
    table[seat], table[seat, Field.ADJUSTS] = 0, 1
    TRITON.sample(logits, out.new_zeros(1), out.new_tensor([seat]), Seats(table, None, bias, seen, seen), out)
    assert out[0, 0] == wanted and seen[seat, wanted]


if __name__ == "__main__":
    torch.manual_seed(0)
    for check in (pages, slots, accepted_drafts, tokens, expert_results, expert_weights, seats):
        check()
        print(check.__name__, flush=True)
