"""Pages of 8-bit floats: rounding against torch's own conversion, and attention against its twin."""

from dataclasses import replace

import pytest
import torch

from qwlab.kernels import TRITON
from qwlab.ops import TORCH
from qwlab.ops.attention import FP8, split_heads

from . import cases
from .cases import DEVICE, DTYPE, GPU, assert_close, attention_spec, make_batch, wide
from .test_mixers import ATTENTION, qkv_for

DTYPES = [torch.bfloat16, torch.float16] if GPU else [DTYPE]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_and_tie_is_rounded_as_torch_does_and_read_back_exactly(dtype):
    sizes = torch.arange(127, dtype=torch.uint8, device=DEVICE).view(FP8).float()
    between = [sizes[:-1].lerp(sizes[1:], share) for share in (0.25, 0.5, 0.75)]
    numbers = torch.cat([sizes, *between, sizes.new_tensor([449, 464, 480, 6e4, 1e-4, 2**-10, 2**-11])])
    numbers = torch.cat([numbers, -numbers]).to(dtype).view(8, 128)
    spec = attention_spec(1, 1, 128, 64, qk_norm=False, gated=False)
    batch = make_batch(rows := [(0, 1)] * 8, rope=spec.rope)
    batch, pages = cases.narrowed(batch, cases.filled_pages(rows, batch, spec))
    qkv = torch.cat([torch.zeros_like(numbers), torch.zeros_like(numbers), numbers], 1)
    q = TRITON.rotate_and_store(qkv, cases.attention_weights(spec), spec, pages, batch)
    assert torch.equal(TRITON.attend(q, None, pages, batch), numbers.clamp(-448, 448).to(FP8).to(dtype))


def test_keys_are_turned_before_they_are_rounded():
    spec, rows = ATTENTION["gated"], [(16, 1), (-1, 1), (14, 3)]
    batch = make_batch(rows, rope=spec.rope, padded=1)
    batch, pages = cases.narrowed(batch, cases.filled_pages(rows, batch, spec))
    qkv, weights, twins = qkv_for(batch, spec), cases.attention_weights(spec), wide(pages)
    TORCH.rotate_and_store(wide(qkv), weights, spec, twins, batch)
    TRITON.rotate_and_store(qkv, weights, spec, pages, batch)
    for got, twin in zip(pages, twins, strict=True):
        assert_close(got.float().flatten(0, 1), twin.float().flatten(0, 1))


def check_attention(spec, rows, page_size=16):
    batch = make_batch(rows, page_size=page_size, padded=2 * (rows[-1][1] > 1))
    batch, pages = cases.narrowed(batch, cases.filled_pages(rows, batch, spec, page_size))
    q, gate, _, _ = split_heads(qkv_for(batch, spec), spec)
    got, live = TRITON.attend(q.contiguous(), gate, pages, batch), batch.positions >= 0
    assert_close(got[live], TORCH.attend(wide(q), wide(gate), pages, batch)[live])


@pytest.mark.parametrize(("name", "page_size"), [("gated", 16), ("odd group", 1)])
def test_attention_on_a_mixed_batch(name, page_size):
    check_attention(ATTENTION[name], [(0, 1), (-1, 1), (199, 1), (0, 65), (131, 17)], page_size)


def test_attention_on_drafts():
    spec, rows = ATTENTION["gated"], [(70, 4)]
    batch = make_batch(rows)
    batch, pages = cases.narrowed(batch, cases.filled_pages(rows, batch, spec))
    q = split_heads(qkv_for(batch, spec), spec)[0].contiguous()
    drafted = replace(batch, decodes=4, width=4, chunks=batch.chunks[:0], prefills=batch.prefills[:0])
    assert_close(TRITON.attend(q, None, pages, drafted), TORCH.attend(wide(q), None, pages, batch))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[(199_999, 1)], [(7, 1), (199_000, 300)]])
def test_attention_at_200_000_tokens(rows):
    check_attention(cases.HEADLINE_ATTENTION, rows)
