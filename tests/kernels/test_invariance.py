"""Inside `invariant`, a token's result is right and, on a GPU, has the same bits in steps of any size."""

import pytest
import torch

from qwlab.kernels import TRITON
from qwlab.ops import TORCH
from qwlab.ops.weights import Projection
from qwlab.spec import ExpertSpec

from .cases import GPU, HEADLINE_EXPERTS, assert_close, experts, matrix, norm, randn, wide

pytestmark = pytest.mark.kernels

SIZES = (1, 7, 32, 48, 200, 1100) if GPU else (1, 70)


def check(kind, op):
    """`op` takes how many of the tokens to run."""
    with TRITON.invariant(kind):
        *fewer, most = map(op, SIZES)
    for some in fewer:
        assert torch.equal(some, most[: len(some)]) if GPU else torch.allclose(some, most[: len(some)], atol=1e-4)
    return most


@pytest.mark.parametrize("kind", ["decode", "prefill"])
@pytest.mark.parametrize(
    ("n", "format"), [(2048, "plain"), (12352, "plain"), (2048, "int4")] if GPU else [(40, "plain")]
)
def test_linear(kind, n, format):
    k = 2048 if GPU else 256
    projection, x, weight = Projection((matrix(n, k, format=format),)), randn(SIZES[-1], k), norm(k)
    got = check(kind, lambda tokens: TRITON.linear(x[:tokens], projection, norm=weight))
    assert_close(got, TORCH.linear(wide(x), wide(projection), norm=weight))


@pytest.mark.parametrize("kind", ["decode", "prefill"])
def test_experts(kind):
    hidden, spec = (2048, HEADLINE_EXPERTS) if GPU else (128, ExpertSpec(3, 2, 128, 128))
    weights, h = experts(hidden, spec), randn(SIZES[-1], hidden)
    got = check(kind, lambda tokens: TRITON.moe(h[:tokens], weights, spec, residual=None))
    errors = (got - (wanted := TORCH.moe(wide(h), wide(weights), spec, residual=None))).norm(dim=1) / wanted.norm(dim=1)
    assert errors.median() < (1e-2 if GPU else 1e-5)  # in 16 bits, a few tokens break a tie in routing the other way
