"""Offloaded experts give the same bits as resident ones, and the kernels keep the books as their twin does."""

import copy
from itertools import pairwise

import pytest
import torch

from qwlab.kernels import TRITON
from qwlab.ops import TORCH
from qwlab.spec import ExpertSpec
from qwlab.worker.offload import move_to_host

from .cases import FORMATS, GPU, HEADLINE_EXPERTS, experts, offloaded, randn


def on_the_host(blocks, lines):
    blocks = copy.deepcopy(blocks)
    move_to_host(tuple((block.gate, block.up, block.down) for block in blocks))
    return offloaded(blocks, lines)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_gives_the_same_bits(format):
    spec = ExpertSpec(3, 2, 128, 0)
    (resident,) = blocks = [experts(128, spec, format)]
    (cached,) = on_the_host(blocks, 6)
    cached.cache.pool.stamps[:2] = 1  # so that no expert's line is its own number
    for tokens in (1, 5):
        h = randn(tokens, 128)
        assert torch.equal(TRITON.moe(h, cached, spec, residual=h), TRITON.moe(h, resident, spec, residual=h))


def test_the_kernels_evict_what_their_twin_does():
    spec = ExpertSpec(6, 2, 32, 0)
    blocks = [experts(64, spec, "plain") for _ in range(4)]
    ours, twins = on_the_host(blocks, 13), on_the_host(blocks, 13)
    for tokens in (1, 1, 1, 5, 2, 1):
        for one, other in zip(ours, twins, strict=True):
            h, logits = randn(tokens, 64), 100 * torch.rand(tokens, 16, device=randn(1).device).argsort()
            TRITON.moe(h, one, spec, residual=None, inputs=logits.to(h.dtype))
            TORCH.moe(h, other, spec, residual=None, inputs=logits.to(h.dtype))
            for name in ("table", "owners", "stamps", "tally"):
                assert torch.equal(getattr(one.cache.pool, name), getattr(other.cache.pool, name)), name
    wanted, fetched = ours[0].cache.pool.tally.tolist()
    assert wanted > fetched > 13


def check_a_run_of_steps(hidden, spec, format, lines, long_step, steps):
    blocks = [experts(hidden, spec, format) for _ in range(4)]
    cached, stream = on_the_host(blocks, lines), torch.cuda.Stream() if GPU else None
    cached[0].cache.leads = True
    for block, following in pairwise([*cached, None]):
        block.cache.long_step, block.cache.stream = long_step, stream
        block.cache.following = following and following.cache
    for tokens in steps:
        got = wanted = randn(tokens, hidden)
        for block in cached:
            got = TRITON.moe(got, block, spec, residual=got)
        for block in blocks:
            wanted = TRITON.moe(wanted, block, spec, residual=wanted)
        assert torch.equal(got, wanted), tokens
        if tokens > long_step:
            assert (cached[-1].cache.lines >= 0).all()


def test_a_long_step_fetches_each_block_while_the_one_before_runs():
    check_a_run_of_steps(64, ExpertSpec(4, 1, 32, 0), "plain", 8, 4, [1, 5, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("lines", [512, 700])
def test_at_full_size(lines):
    check_a_run_of_steps(2048, HEADLINE_EXPERTS, "int4", lines, 1024, [1, 1, 3, 8192, 1, 4, 32, 1000, 2048, 2, 1] * 2)
