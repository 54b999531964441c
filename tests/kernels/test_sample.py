"""Sampling and the seats' cursors against their twins."""

import pytest
import torch

from qwlab.kernels import TRITON
from qwlab.ops import TORCH
from qwlab.ops.types import NO_TOKEN, NOT_FINITE, Field, Seats
from qwlab.step import SamplingParams, Seating
from qwlab.worker.seats import seat_line

from .cases import DEVICE, GPU, randn, wide

VOCAB = 248_320 if GPU else 4500
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 1.5, "frequency_penalty": 0.25}
SETTINGS = {
    "greedy": {"temperature": 0.0, "top_k": 5},
    "greedy with penalties": {"temperature": 0.0, **PENALTIES},
    "no filter": {"temperature": 0.8},
    "the model's own": {"top_k": 20, "top_p": 0.95, **PENALTIES},
    "large top-k": {"top_k": 3000},
    "top-p": {"temperature": 0.7, "top_p": 0.5},
    "top-p of nothing": {"top_p": 0.0},
    "min-p": {"temperature": 2.0, "min_p": 0.3},
}


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def make_seats(settings, limit=1000, vocab=VOCAB, masked=False):
    samplings = [SamplingParams(seed=2**32 - 1 - i, **setting) for i, setting in enumerate(settings)]
    lines = [seat_line(Seating(sampling, limit, i, [], [], masked)) for i, sampling in enumerate(samplings)]
    allowed = torch.zeros(len(lines), -(-vocab // 8), device=DEVICE, dtype=torch.uint8)
    seen = torch.randint(3, (len(lines), vocab), device=DEVICE, dtype=torch.int8)
    return Seats(ints(*lines), None, randn(len(lines), vocab, dtype=torch.float32), seen, allowed)


def both(logits, positions, seat_ids, seats):
    outs, twin_seats = [torch.zeros(len(logits), 2, dtype=torch.int32, device=DEVICE) for _ in range(2)], wide(seats)
    TRITON.sample(logits, positions, seat_ids, seats, outs[0])
    TORCH.sample(logits, positions, seat_ids, twin_seats, outs[1])
    assert outs[0][:, 0].tolist() == outs[1][:, 0].tolist()
    torch.testing.assert_close(*(out.view(torch.float32)[:, 1] for out in outs), atol=1e-5, rtol=0)
    assert torch.equal(seats.table, twin_seats.table) and torch.equal(seats.seen, twin_seats.seen)
    torch.testing.assert_close(seats.bias, twin_seats.bias)
    return outs[0][:, 0].tolist()


@pytest.mark.parametrize("name", SETTINGS)
def test_the_same_tokens_are_drawn(name):
    rows = 32 if GPU else 2
    logits = randn(rows, VOCAB, scale=3, dtype=torch.float32)
    logits[0] -= 30
    both(logits, ints(*range(5, 5 + rows)), ints(*reversed(range(rows))), make_seats([SETTINGS[name]] * rows))


@pytest.mark.parametrize(("vocab", "top"), [(VOCAB, 1), (VOCAB, 5), (VOCAB, 64), (4097, 20), (7, 7)])
def test_the_likeliest_tokens(vocab, top):
    """Rows with both signs, all negative, with the best all in the last part, and with most ids ruled out."""
    logits = torch.rand(4, vocab, device=DEVICE).argsort() * (20 / vocab) - 10  # no two are equal
    logits[1] -= 30
    logits[2] = logits[2].sort().values
    logits[3, top:] = -torch.inf
    got, wanted = TRITON.likeliest(logits, top), TORCH.likeliest(logits, top)
    assert torch.equal(got[..., 0], wanted[..., 0])
    torch.testing.assert_close(*(out.view(torch.float32)[..., 1] for out in (got, wanted)), atol=1e-5, rtol=0)
    assert TRITON.likeliest(torch.zeros_like(logits), top)[0, :, 0].tolist() == list(range(top))


def test_only_allowed_ids_are_drawn():
    names = ["greedy", "no filter", "the model's own", "top-p"]
    seats = make_seats([SETTINGS[name] for name in names], masked=True)
    seats.allowed[:, 0], seats.allowed[:, 562] = 0b100, 0b1001
    drawn = both(randn(4, VOCAB, scale=3, dtype=torch.float32), ints(5, 6, 7, 8), ints(0, 1, 2, 3), seats)
    assert set(drawn) <= {2, 4496, 4499}


def test_seats_halt_at_a_stop_id_at_their_limit_and_on_nan():
    seats = make_seats([{"temperature": 0.0, "stop_ids": (3, 4499)}] * 5, limit=10)
    logits = randn(5, VOCAB, dtype=torch.float32)
    logits[0, 4499], logits[1:, [7, 300]], logits[3, 11] = 50, 50, torch.nan
    assert both(logits, ints(2, 7, 8, 2, -1), ints(0, 1, 2, 3, 4), seats) == [4499, 7, 7, NOT_FINITE, NO_TOKEN]
    assert seats.table[:, Field.HALTED].tolist() == [1, 0, 1, 1, 0]

    step = ints(-1, -1, 9, 0), ints(-1, -1, 40, 0), ints(0, 1, 2, -1), seats
    got = [tensor.tolist() for tensor in TRITON.read_cursors(*step)]
    assert got == [tensor.tolist() for tensor in TORCH.read_cursors(*step)]
    assert got == [[0, 7, 9, 0], [-1, 8, 40, -1], [0, 1, 2, 0]]
