"""Norms, projections and experts against their twins."""

import pytest
import torch

from qwlab.kernels import TRITON, tiles
from qwlab.kernels.launch import card_of
from qwlab.kernels.route import route
from qwlab.ops import TORCH
from qwlab.ops import moe as plain_moe
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import Bank, Projection
from qwlab.spec import ExpertSpec

from .cases import FORMATS, GPU, HEADLINE_EXPERTS, assert_close, experts, matrix, norm, randn, wide


@pytest.mark.parametrize("width", [576, 2048])
def test_rms_norm(width):
    x, residual, weight = randn(3, width, scale=5), randn(3, width), norm(width)
    assert_close(TRITON.rms_norm(x, weight), TORCH.rms_norm(wide(x), weight))
    assert_close(TRITON.rms_norm(x, weight, residual=residual), TORCH.rms_norm(wide(x), weight, residual=residual))


@pytest.mark.parametrize("tokens", [1, 3, 17, 200])
@pytest.mark.parametrize("format", FORMATS)
def test_linear_with_a_norm_a_bias_and_mixed_parts(format, tokens):
    n, k = (1000, 4224) if GPU else (72, 384)
    projection = Projection((matrix(n, k, format=format), matrix(8, k)), randn(n + 8))
    x, weight = randn(tokens, k, scale=3), norm(k)
    assert_close(TRITON.linear(x, projection, norm=weight), TORCH.linear(wide(x), wide(projection), norm=weight))


@pytest.mark.parametrize("tokens", [1, 16, 65])
@pytest.mark.parametrize("format", ["plain", "int4 zeros order"])
def test_gated_linear_with_a_residual(format, tokens):
    n, k = (1024, 3072) if GPU else (64, 256)
    projection, x, residual = Projection((matrix(n, k, format=format),)), randn(tokens, 2 * k), randn(tokens, n)
    kept = residual.clone()
    got = TRITON.linear(x, projection, gated=True, residual=residual)
    assert_close(got, TORCH.linear(wide(x), wide(projection), gated=True, residual=residual))
    assert torch.equal(residual, kept)


@pytest.mark.parametrize(("tokens", "n"), [(1, 7000), (1, 16480), (1, 34816), (2, 7000), (5, 7000), (16, 7000)])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_large_quantised_matrices_and_a_few_tokens(format, tokens, n, monkeypatch):
    k = 5120
    if not GPU:  # the large matrix's tile, on a small one
        tile, n, k = tiles.quantised_skinny(card_of(randn(1)), tokens, n, k, 128), 40, 2048
        monkeypatch.setattr(tiles, "fuses", lambda *shape: False)
        monkeypatch.setattr(tiles, "quantised_skinny", lambda *shape: tile)
    projection = Projection((matrix(n, k, format=format),), randn(n))
    x, residual = randn(tokens, 2 * k), randn(tokens, n)
    got = TRITON.linear(x, projection, gated=True, residual=residual)
    assert_close(got, TORCH.linear(wide(x), wide(projection), gated=True, residual=residual))


@pytest.mark.gpu
@pytest.mark.parametrize("k", [5120, 6144])
@pytest.mark.parametrize("format", ["plain", "int4", "fp8", "q2_k"])
def test_one_token_and_rows_of_several_blocks(format, k):
    projection, x, weight = Projection((matrix(1001, k, format=format),)), randn(1, k), norm(k)
    assert_close(TRITON.linear(x, projection, norm=weight), TORCH.linear(wide(x), wide(projection), norm=weight))


@pytest.mark.parametrize("tokens", [1, 2, 20])
def test_logits_come_out_in_fp32(tokens):
    projection, x = Projection((matrix(321, 128),)), randn(tokens, 128)
    out = TRITON.linear(x, projection, out=randn(tokens, 321, dtype=torch.float32))
    assert_close(out, TORCH.linear(wide(x), wide(projection)), 1e-5)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "iq4"])
def test_each_code_has_its_own_value(format, tokens):
    """In a sum, a wrong subnormal would hide behind the large codes."""
    like = matrix(256, 128, format=format)
    codes = (torch.arange(256, device=like.codes.device) % 2**like.bits).to(torch.uint8)
    codes = codes.masked_fill(codes & 127 == 127, 0)[:, None].expand(-1, 128)
    weight = QuantWeight.pack(codes, like.scales, bits=like.bits, coding=like.coding, factors=like.factors)
    x = randn(tokens, 128).abs()
    got, wanted = TRITON.linear(x, Projection((weight,))), TORCH.linear(wide(x), Projection((weight,)))
    assert_close(got.T, wanted.T)


@pytest.mark.parametrize("format", ["int4", "fp8", "nvfp4"])
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_packed_codes_keep_their_precision_for_tiny_and_huge_inputs(scale, format):
    projection, x = Projection((matrix(64, 256, format=format),)), randn(1, 256, scale=scale)
    assert_close(TRITON.linear(x, projection), TORCH.linear(wide(x), projection))


@pytest.mark.parametrize("spec", [HEADLINE_EXPERTS, ExpertSpec(12, 3, 64, 0, renormalize=False)])
def test_routing_picks_the_same_experts_even_on_ties_and_stays_in_range_on_nan(spec):
    inputs = randn(9, 2 * spec.shared_width + spec.count + 16)
    inputs[1], inputs[2], inputs[3], inputs[8] = inputs[1].round(), -inputs[2].abs(), 0, torch.nan
    shares, (counts, members), _ = route(inputs, spec, inputs.new_zeros(spec.count, dtype=torch.int32))
    ids = torch.full((9 * spec.picks,), -1, device=inputs.device)
    for expert, count in enumerate(counts.tolist()):
        ids[members[expert, :count]] = expert
    wanted_ids, wanted_shares = plain_moe.route(inputs[:8], spec)
    assert torch.equal(ids.view(9, -1)[:8], wanted_ids)
    assert_close(shares[:8], wanted_shares, 1e-5)
    assert len(set(ids[-spec.picks :].tolist()) - {-1}) == spec.picks


def check_experts(hidden, spec, tokens, *formats, residual=True):
    weights, h = experts(hidden, spec, *formats), randn(4 * tokens + 60, hidden)
    # Rounding may flip a near-tie for the last pick, so only tokens with a clear one are compared.
    inputs = TORCH.linear(wide(h), wide(weights.inputs), norm=weights.norm)
    best = inputs[:, 2 * spec.shared_width :][:, : spec.count].topk(spec.picks + 1).values
    h = h[best[:, -2] - best[:, -1] > 0.03][:tokens]
    assert len(h) == tokens
    before = randn(tokens, hidden, scale=0.1) if residual else None
    got = TRITON.moe(h, weights, spec, residual=before)
    assert_close(got, TORCH.moe(wide(h), wide(weights), spec, residual=before), 1.5e-2 if GPU else 1e-5)
    assert torch.equal(got, TRITON.moe(h, weights, spec, residual=before)) if GPU else True


@pytest.mark.parametrize("tokens", [1, 2, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_experts_in_each_format(format, tokens):
    check_experts(256, ExpertSpec(5, 3, 128, 128), tokens, format, format)


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_with_no_shared_one_no_renormalising_and_no_residual(tokens):
    check_experts(128, ExpertSpec(6, 2, 96, 0, renormalize=False), tokens, "int4 zeros order", residual=False)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 32, 1000, 8192])
def test_experts_at_full_size(tokens):
    check_experts(2048, HEADLINE_EXPERTS, tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 8192])
@pytest.mark.parametrize("format", ["fp8", "nvfp4", "q2_k", "iq4"])
def test_experts_of_other_codings_at_full_size(format, tokens):
    check_experts(2048, HEADLINE_EXPERTS, tokens, format, format)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [8, 70, 300])
def test_few_experts_in_each_tile_of_hoppers_kernel(tokens):
    """Small enough for racecheck."""
    check_experts(512, ExpertSpec(4, 2, 256, 128), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 30, 129, 1000])
def test_dense_int4_at_sizes_that_hopper_has_a_kernel_for(tokens):
    projection = Projection((matrix(1024, 1536, format="int4"),), randn(1024))
    x, residual = randn(tokens, 1536), randn(tokens, 1024)
    got = TRITON.linear(x, projection, residual=residual)
    assert_close(got, TORCH.linear(wide(x), wide(projection), residual=residual))


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_lora_gives_each_token_its_own_adapter(tokens):
    n, k = (1296, 2048) if GPU else (72, 96)
    owners = randn(48, dtype=torch.int32).new_tensor([1] * 16 + [2] * 24 + [-1] * 8)
    bank, adapters = Bank(matrix(48, k), matrix(n, 48), owners), owners.new_tensor([2, 0, 1, 1, 2] * 8)[:tokens]
    x, residual = randn(tokens, 2 * k + 16), randn(tokens, n, scale=0.1)
    for inputs, options in [
        (x[:, :k].contiguous(), {"norm": norm(k)}),
        (x[:, : 2 * k], {"gated": True, "mix": x[:, 2 * k], "residual": residual}),
    ]:
        wanted = TORCH.lora(wide(inputs), wide(bank), adapters, **{name: wide(v) for name, v in options.items()})
        assert_close(TRITON.lora(inputs, bank, adapters, **options), wanted)


@pytest.mark.parametrize("tokens", [1, 2, 20, 40])
def test_experts_go_by_inputs_that_something_was_added_to(tokens):
    spec = ExpertSpec(6, 2, 128, 128)
    weights, h, added = experts(256, spec), randn(tokens, 256), randn(tokens, 272)
    added[:, 256:260] = -1e4  # which leaves two experts
    wanted_inputs = wide(added)
    wanted = TORCH.moe(wide(h), wide(weights), spec, residual=None, inputs=wanted_inputs)
    assert_close(TRITON.moe(h, weights, spec, residual=None, inputs=added), wanted, 1.5e-2 if GPU else 1e-5)
    assert_close(added[:, :256], wanted_inputs[:, :256])
