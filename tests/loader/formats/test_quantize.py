"""QUANTIZE: what is rounded, how closely, and that the plan counts it."""

import pytest
import torch

import qwlab
from qwlab import Config, InferenceEngine
from qwlab.lab.tiny import Gptq, make_tiny, reference_model
from qwlab.loader import reader
from qwlab.loader.formats.rounding import round_weight, rounded_form
from qwlab.loader.metadata import read_metadata
from qwlab.loader.weights import load_weights
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import named_tensors
from tests.loader.test_weights import assert_same, reassemble

# Of normal weights. Rounding to 15 steps across a group of 32 loses 8%, and to 254 across a group of 128, 0.65%.
ERRORS = {"int4": 0.09, "int8": 0.008}


def load(folder, quantize, dtype=torch.float32, device="cpu", **options):
    metadata = read_metadata(folder, quantize)
    return load_weights(folder, metadata, device=torch.device(device), dtype=dtype, progress=False, **options)


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("quantize", ERRORS)
@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_moe", 1), ("qwen3_5_moe", 2), ("glm4", 2)])
def test_every_matrix_is_rounded_and_stays_close(tmp_path, family, ranks, quantize):
    folder = make_tiny(tmp_path, family)
    slices = [load(folder, quantize, rank=rank, ranks=ranks) for rank in range(ranks)]
    ours = reassemble(read_metadata(folder).spec, slices)
    for name, wanted in reference_model(folder).state_dict().items():
        if wanted.ndim == 1 or name.endswith(("embed_tokens.weight", "conv1d.weight")):
            assert error(ours[name], wanted) < 1e-6, name
            continue
        sensitive = name.removesuffix(".weight").endswith(("lm_head", "gate", "in_proj_a", "in_proj_b", ".v_proj"))
        assert 0.003 < error(ours[name], wanted) < ERRORS["int8" if sensitive else quantize], name


@pytest.mark.parametrize("quantize", ERRORS)
@pytest.mark.parametrize(("family", "heads"), [("qwen3_5_moe", 4), ("qwen3_moe", 12)])
def test_the_rounded_weights_do_not_depend_on_the_ranks(tmp_path, family, heads, quantize):
    spec = read_metadata(make_tiny(tmp_path, family, num_attention_heads=heads)).spec
    one, two = (reassemble(spec, [load(tmp_path, quantize, rank=r, ranks=n) for r in range(n)]) for n in (1, 2))
    torch.testing.assert_close(two, one, rtol=0, atol=0)


def test_a_gptq_checkpoint_keeps_its_codes_and_each_projection_stays_one_part(tmp_path):
    folder = make_tiny(tmp_path, gptq=Gptq())
    before, after = load(folder, None), load(folder, "int8")
    for old, new in zip(before.blocks, after.blocks, strict=True):
        assert_same((old.ffn.gate, old.ffn.up, old.ffn.down), (new.ffn.gate, new.ffn.up, new.ffn.down))
    first = after.blocks[0]
    for (part,) in (after.head.parts, first.mixer.inputs.parts, first.ffn.inputs.parts, [first.ffn.shared_down]):
        assert part.bits == 8


@pytest.mark.parametrize("quantize", ERRORS)
@pytest.mark.parametrize("options", [{}, {"gptq": Gptq()}, {"family": "qwen2", "tie_word_embeddings": True}], ids=str)
def test_the_plan_counts_the_bytes_held(tmp_path, options, quantize):
    folder = make_tiny(tmp_path, **options)
    held = {tensor.data_ptr(): tensor.nbytes for _, tensor in named_tensors(load(folder, quantize, torch.bfloat16))}
    rounded, whole = (qwlab.plan(Config(model_path=str(folder), quantize=q)) for q in (quantize, "none"))
    assert sum(held.values()) == rounded.parts["weights"] < 0.7 * whole.parts["weights"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quantize", ERRORS)
def test_small_pieces_change_nothing(tmp_path, monkeypatch, quantize, device):
    expected = load(make_tiny(tmp_path), quantize, device=device)
    monkeypatch.setattr(reader, "PIECE_BYTES", 2**18 if device == "cpu" else 2**13)
    assert_same(load(tmp_path, quantize, device=device), expected)


@pytest.mark.parametrize("quantize", ERRORS)
def test_awkward_groups(quantize):
    weight = torch.randn(6, 128, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2], weight[3] = 0, 3, weight[2] * 1e-3, weight[3].abs() * -1e3
    weight[4, 5] = torch.nan
    got = round_weight(weight, rounded_form(quantize, "up_proj", 128)).dequantize()
    assert not got[0].any() and got[4, 5].isnan()
    assert all(error(got[row], weight[row]) < 1.3 * ERRORS[quantize] for row in (1, 2, 3, 5))


def test_a_width_that_groups_do_not_divide_stays_plain_and_says_so(tmp_path, caplog):
    ffn = load(make_tiny(tmp_path, "llama", intermediate_size=200), "int8").blocks[0].ffn
    assert isinstance(ffn.gate_up.parts[0], QuantWeight) and isinstance(ffn.down.parts[0], torch.Tensor)
    assert "leaves 4 matrices plain, such as model.layers.0.mlp.down_proj" in caplog.text


@pytest.mark.parametrize("quantize", ERRORS)
def test_the_engine_runs_the_rounded_weights(tmp_path, quantize):
    folder, ids = make_tiny(tmp_path), torch.arange(3, 60)
    model = reference_model(folder)
    model.load_state_dict(reassemble(read_metadata(folder).spec, [load(folder, quantize)]))
    wanted = model(ids[None], use_cache=False).logits[0].log_softmax(-1)[:-1].gather(1, ids[1:, None])[:, 0]
    with InferenceEngine(Config(model_path=str(folder), device="cpu", quantize=quantize)) as engine:
        torch.testing.assert_close(torch.tensor(engine.score(ids.tolist())).float(), wanted, rtol=0, atol=1e-4)
