"""Attention and the delta rule against their twins, on scattered pages and awkward lengths."""

from dataclasses import replace

import pytest
import torch

from qwlab.kernels import TRITON
from qwlab.ops import TORCH
from qwlab.ops.attention import split_heads
from qwlab.ops.types import Slots
from qwlab.spec import DeltaSpec

from . import cases
from .cases import GPU, assert_close, attention_spec, make_batch, randn, wide

ATTENTION = {
    "gated": cases.HEADLINE_ATTENTION if GPU else attention_spec(4, 2, 64, 16),
    "odd group": attention_spec(9, 3, 64, 64, qk_norm=False, gated=False),
    "adjacent pairs": attention_spec(4, 1, 128, 64, adjacent=True, qk_norm=False, gated=False),
}
DELTA = [cases.HEADLINE_DELTA if GPU else DeltaSpec(2, 4, 32, 32), DeltaSpec(1, 3, 32, 64)]


def qkv_for(batch, spec):
    return randn(len(batch.tokens), (spec.heads * (1 + spec.gated) + 2 * spec.kv_heads) * spec.head_dim, scale=2)


@pytest.mark.parametrize(("name", "shifted"), [*((name, False) for name in ATTENTION), (next(iter(ATTENTION)), True)])
def test_rotating_and_storing(name, shifted):
    spec, rows = ATTENTION[name], [(16, 1), (-1, 1), (14, 3)]
    batch = make_batch(rows, rope=spec.rope, padded=1)
    if shifted:  # by seat, as after an image
        batch = replace(batch, shifts=batch.seats.new_tensor([0, -9, -5, -14, 0]))
    qkv, weights, pages = qkv_for(batch, spec), cases.attention_weights(spec), cases.filled_pages(rows, batch, spec)
    wanted_pages, live = wide(pages), batch.positions >= 0
    wanted = TORCH.rotate_and_store(wide(qkv), weights, spec, wanted_pages, batch)
    assert_close(TRITON.rotate_and_store(qkv, weights, spec, pages, batch)[live], wanted[live])
    for got, twin in zip(pages, wanted_pages, strict=True):
        assert_close(got.flatten(0, 1), twin.flatten(0, 1))


def check_attention(spec, rows, page_size=16):
    batch = make_batch(rows, page_size=page_size, padded=2 * (rows[-1][1] > 1))
    q, gate, _, _ = split_heads(qkv_for(batch, spec), spec)
    pages, live = cases.filled_pages(rows, batch, spec, page_size), batch.positions >= 0
    got = TRITON.attend(q.contiguous(), gate, pages, batch)
    assert_close(got[live], TORCH.attend(wide(q), wide(gate), wide(pages), batch)[live])


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_on_a_mixed_batch(name):
    check_attention(ATTENTION[name], [(0, 1), (-1, 1), (16, 1), (199, 1), (0, 65), (131, 17), (63, 2)])


@pytest.mark.parametrize("page_size", [1, 256])
def test_attention_with_other_page_sizes(page_size):
    check_attention(ATTENTION["gated"], [(300, 1), (250, 15)], page_size)


@pytest.mark.parametrize("length", [1, 64, 333])
def test_decoding_attention_split_over_the_context(length):
    check_attention(ATTENTION["adjacent pairs"], [(length - 1, 1)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows", [[(199_999, 1)], [(200_000, 1), *[(500, 1)] * 40], [(199_990, 20)], [(7, 1), (195_701, 4_299)], [(0, 8192)]]
)
def test_attention_at_200_000_tokens(rows):
    check_attention(cases.HEADLINE_ATTENTION, rows)


def advance(ops, x, weights, spec, slots, batch):
    out = x.new_zeros(len(x), spec.value_heads * spec.value_dim)
    if batch.decodes:
        ops.delta_step(x, weights, spec, slots, batch, out)
    if len(batch.prefills):
        ops.delta_scan(x, weights, spec, slots, batch, out)
    return out


@pytest.mark.parametrize("spec", DELTA, ids=["even", "odd"])
@pytest.mark.parametrize("log_rate", [-4.0, 3.0], ids=["slow decay", "fast decay"])
def test_delta_rule_on_a_mixed_batch_with_snapshots(spec, log_rate):
    rows = [(0, 1), (-1, 1), (2, 1), (77, 1), (0, 65), (15, 130), (1, 2), (31, 1)]
    snapshots = {5: ((16, 9), (96, 10)), 7: ((32, 11),)}
    batch, weights = make_batch(rows, snapshots=snapshots, padded=3), cases.delta_weights(spec, log_rate)
    x, slots = cases.delta_inputs(len(batch.tokens), spec), cases.delta_slots(13, spec)
    if log_rate > 0:  # The output is then (q . k) v, normed, and any rounding would flip it where q . k is near 0.
        width = spec.key_heads * spec.key_dim
        x[:, :width] += 2 * x[:, width : 2 * width]
        weights.conv[:, :width] = weights.conv[:, width : 2 * width]
    for pool in slots[:2]:
        pool[[1, 5, 9, 10, 11]] = torch.nan  # new sequences and snapshots inherit whatever was there
    before, wanted_slots, live = wide(slots), wide(slots), batch.positions >= 0
    wanted = advance(TORCH, wide(x), wide(weights), spec, wanted_slots, batch)
    tolerance = cases.TOLERANCE if GPU or log_rate < 0 else 1e-4  # fp32 sums of decays in the thousands
    assert_close(advance(TRITON, x, weights, spec, slots, batch)[live], wanted[live], tolerance)
    assert_close(slots.states, wanted_slots.states, tolerance)
    for slot, length in {1: 1, 3: 3, 4: 78, 5: 65, 6: 145, 7: 3, 8: 32, 9: 16, 10: 96, 11: 32}.items():
        lines = [position % 4 for position in range(max(length - 3, 0), length)]
        assert torch.equal(slots.rings[slot, lines].float(), wanted_slots.rings[slot, lines])
    for pool, old in zip(slots[:2], before[:2], strict=True):
        assert torch.equal(pool[[0, 2, 12]].float(), old[[0, 2, 12]])


def test_the_chunked_twin_equals_the_twin_that_takes_one_token_at_a_time():
    spec = DELTA[1]
    weights, x = wide(cases.delta_weights(spec)), wide(cases.delta_inputs(130, spec))
    slots, stepped = (wide(cases.delta_slots(2, spec)) for _ in range(2))
    steps = [advance(TORCH, x[at : at + 1], weights, spec, stepped, make_batch([(at, 1)])) for at in range(130)]
    assert_close(advance(TORCH, x, weights, spec, slots, make_batch([(0, 130)])), torch.cat(steps), 1e-5)
    assert_close(slots.states[1], stepped.states[1], 1e-5)


def test_the_chunked_rule_is_stable_when_every_key_is_the_same():
    spec = DELTA[0]
    weights, x = cases.delta_weights(spec, -9.0), cases.delta_inputs(128, spec)
    keys = 2 * spec.key_heads * spec.key_dim
    x[:, :keys], x[:, -2 * spec.value_heads : -spec.value_heads] = x[0, :keys].clone(), 4.0
    slots, batch = cases.delta_slots(2, spec), make_batch([(0, 128)])
    wanted = advance(TORCH, wide(x), wide(weights), spec, wide(slots), batch)
    assert_close(advance(TRITON, x, weights, spec, slots, batch), wanted, 3e-2 if GPU else 1e-4)


@pytest.mark.gpu
def test_delta_rule_at_200_000_tokens():
    spec = cases.HEADLINE_DELTA
    weights, slots = cases.delta_weights(spec, -7.0), cases.delta_slots(2, spec)
    wanted_slots = wide(slots)
    for at, n in [*((at, 8000) for at in range(0, 200_000, 8000)), (200_000, 1)]:
        x, batch = cases.delta_inputs(n, spec), make_batch([(at, n)])
        wanted = advance(TORCH, wide(x), wide(weights), spec, wanted_slots, batch)
        assert_close(advance(TRITON, x, weights, spec, slots, batch), wanted)
    assert_close(slots.states[1], wanted_slots.states[1])


def drafted_batch(rows):
    """Rows of (position, tokens), each padded to four."""
    batch = make_batch([(at + n - 1, 1) for at, n in rows])
    positions = [at + index if index < n else -1 for at, n in rows for index in range(4)]
    tokens, seats = (t.repeat_interleave(4) for t in (batch.tokens, batch.seats))
    changes = {"tokens": tokens, "positions": tokens.new_tensor(positions), "seats": seats, "slots": seats}
    return replace(batch, **changes, decodes=len(tokens), width=4)


@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("rows", [[(126, 4)], [(1, 4), (0, 0), (62, 4), (199_000 if GPU else 190, 2)]])
def test_attention_on_drafts(name, rows):
    spec, batch = ATTENTION[name], drafted_batch(rows)
    q, gate, _, _ = split_heads(qkv_for(batch, spec), spec)
    pages, live = cases.filled_pages(rows, batch, spec), batch.positions >= 0
    got = TRITON.attend(q.contiguous(), gate, pages, batch)
    assert_close(got[live], TORCH.attend(wide(q), wide(gate), wide(pages), batch)[live])


@pytest.mark.parametrize("spec", DELTA, ids=["even", "odd"])
@pytest.mark.parametrize("ops", [TRITON, TORCH], ids=["triton", "torch"])
def test_only_accepted_drafts_reach_the_state(spec, ops):
    rows, accepted = [(1, 4), (0, 0), (30, 4), (9, 2), (6, 4)], [(1, 1), (0, 0), (30, 4), (9, 2), (6, 3)]
    batch, weights, x = drafted_batch(rows), cases.delta_weights(spec), cases.delta_inputs(20, spec)
    blocks = Slots(*map(torch.stack, zip(*(cases.delta_slots(6, spec)[:2] for _ in range(2)), strict=True)))
    journal = blocks.states.new_full((2, 24, sum(spec.journal_parts)), torch.nan)
    blocks = blocks._replace(journal=journal, updates=journal[:, :0])
    wanted_blocks, live = wide(blocks), batch.positions >= 0
    outs = [advance(ops, x, weights, spec, Slots(*block), batch) for block in zip(*blocks, strict=True)]
    ops.delta_commit(blocks, spec, drafted_batch(accepted))
    for block, out in zip(zip(*wanted_blocks, strict=True), outs, strict=True):
        for counts, slots in ((rows, wide(Slots(*block))), (accepted, Slots(*block))):
            steps = [make_batch([(at + index if index < n else -1, 1) for at, n in counts]) for index in range(4)]
            plain = [advance(TORCH, wide(x[i::4]), wide(weights), spec, slots, step) for i, step in enumerate(steps)]
            if counts is rows:
                assert_close(out[live], torch.stack(plain, 1).flatten(0, 1)[live])
    assert_close(blocks.states.flatten(0, 1), wanted_blocks.states.flatten(0, 1))
    for slot, (at, n) in enumerate(accepted, 1):
        lines = [position % 4 for position in range(max(at + n - 3, 0), at + n)]
        assert torch.equal(blocks.rings[:, slot, lines].float(), wanted_blocks.rings[:, slot, lines])


@pytest.mark.parametrize("spec", DELTA, ids=["even", "odd"])
@pytest.mark.parametrize("ops", [TRITON, TORCH], ids=["triton", "torch"])
@pytest.mark.parametrize("log_rate", [-4.0, 0.0], ids=["slow decay", "fast decay"])
def test_deferred_updates_give_the_outputs_and_the_state_of_plain_steps(spec, ops, log_rate):
    """The rows begin a sequence, halt at once, halt half-way, and fill all 16 places."""
    starts, steps = [0, 5, 9, 70], [3, 0, 2, 16]
    weights, slots = cases.delta_weights(spec, log_rate), cases.delta_slots(6, spec)
    slots.states[1] = torch.nan
    plain = wide(slots)
    slots = slots._replace(updates=slots.states.new_full((6, 16, sum(spec.update_parts)), torch.nan))
    for step in range(16):
        batch = make_batch([(at + step if step < n else -1, 1) for at, n in zip(starts, steps, strict=True)])
        x, live = cases.delta_inputs(4, spec), batch.positions >= 0
        out = x.new_full((4, spec.value_heads * spec.value_dim), torch.nan)
        ops.delta_defer(x, weights, spec, slots, replace(batch, deferred=torch.full_like(batch.seats, step)), out)
        assert_close(out[live], advance(TORCH, wide(x), wide(weights), spec, plain, batch)[live])
        assert not out[~live].any()
    blocks = Slots(torch.stack([slots.states] * 2), None, None, torch.stack([slots.updates] * 2))
    due = batch.seats[:, None].repeat(1, 2)
    ops.delta_flush(blocks, spec, due, due.new_tensor([0, *steps, 0]))
    for states in blocks.states:
        assert_close(states, plain.states, 1e-5)  # on a GPU too: the state is fp32 throughout


def test_a_graphs_spare_decode_rows_and_prefills_change_nothing():
    rows, delta, attention = [(0, 1), (40, 1), (0, 70), (33, 5)], DELTA[0], ATTENTION["gated"]
    exact = make_batch(rows, padded=3)
    spare = exact.prefills.new_zeros(2, 4)
    roomy = replace(exact, decodes=8, prefills=torch.cat([exact.prefills, spare]))
    weights, x, slots = cases.delta_weights(delta), cases.delta_inputs(80, delta), cases.delta_slots(6, delta)
    q, gate, _, _ = split_heads(qkv_for(exact, attention), attention)
    pages = cases.filled_pages(rows, exact, attention)
    wanted_slots = wide(slots)
    wanted = advance(TORCH, wide(x), wide(weights), delta, wanted_slots, exact)
    for ops, widen in ((TORCH, wide), (TRITON, lambda value: value)):
        own = widen(Slots(slots.states.clone(), slots.rings.clone()))
        assert_close(advance(ops, widen(x), widen(weights), delta, own, roomy)[:77], wanted[:77])
        assert_close(own.states, wanted_slots.states)
        got = ops.attend(widen(q.contiguous()), widen(gate), widen(pages), roomy)
        assert_close(got[:77], TORCH.attend(wide(q), wide(gate), wide(pages), exact)[:77])
