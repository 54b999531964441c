"""GPTQ's corners: worked examples, mixed storage, and files that GPTQModel wrote."""

import json

import pytest
import torch
from safetensors.torch import load_file

from qwlab.errors import CheckpointError
from qwlab.lab.tiny import Gptq, make_tiny, read_tensors, reference_model, write_tensors
from qwlab.lab.tiny.gptq_writer import quantize
from qwlab.loader.metadata import read_metadata
from qwlab.loader.weights import load_weights
from qwlab.ops.quant import QuantWeight
from tests.support.paths import ROOT

FIXTURES = ROOT / "tests" / "fixtures" / "gptqmodel"
LAYER = "model.layers.0"
DOWN = f"{LAYER}.mlp.down_proj"


def load(folder, **options):
    metadata = read_metadata(folder)
    return load_weights(folder, metadata, device=torch.device("cpu"), dtype=torch.float32, progress=False, **options)


def tiny(folder, family="llama", **settings):
    return read_tensors(make_tiny(folder, family, gptq=Gptq(targets="all", **settings), num_hidden_layers=1))


def fill(tensor, word):
    tensor.numpy().view("uint32")[:] = word


def requantize(tensors, module, weight, gptq):
    tensors.pop(f"{module}.weight", None)
    parts = quantize(weight, gptq, torch.Generator().manual_seed(1))
    tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_bytes())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("sym", "v2", "stored", "expected"),
    [
        (True, False, 0x77777777, [1.5] * 8),
        (True, False, 0x88888888, [1.5] * 8),
        (True, True, 0x77777777, [1.5] * 8),
        (True, True, 0x88888888, [1.5] * 8),
        (False, False, 0x33333333, [3.5] * 8),
        (False, True, 0x33333333, [4.0] * 8),
        (False, False, 0x44444440 - 0x11111111, [5.5] + [3.5] * 7),  # a zero of 0 borrowed from its neighbour
    ],
)
def test_zero_points_of_code_eleven_at_scale_one_half(tmp_path, sym, v2, stored, expected):
    tensors = tiny(tmp_path, sym=sym, v2=v2)
    fill(tensors[f"{DOWN}.qweight"], 0xBBBBBBBB)
    fill(tensors[f"{DOWN}.qzeros"], stored)
    tensors[f"{DOWN}.scales"].fill_(0.5)
    write_tensors(tmp_path, tensors)
    weight = load(tmp_path).blocks[0].ffn.down.parts[0].dequantize()
    assert torch.equal(weight, torch.tensor(expected * 16)[:, None].expand(128, 256))


@pytest.mark.parametrize("gptq", [Gptq(targets="all"), Gptq(8, -1, False, True, True, "all")], ids=str)
def test_the_writer_rounds_to_the_nearest_step(tmp_path, gptq):
    exact = reference_model(make_tiny(tmp_path / "plain", "llama")).model.layers[0].mlp.down_proj.weight
    down = load(make_tiny(tmp_path / "gptq", "llama", gptq=gptq)).blocks[0].ffn.down.parts[0]
    assert 0 < (down.dequantize() - exact).abs().max() <= 0.51 * down.scales.max()


def test_bits_and_plain_modules_may_vary_and_the_head_may_be_quantised(tmp_path):
    tensors = tiny(tmp_path, "qwen3_moe")
    tensors = {name: tensor for name, tensor in tensors.items() if ".k_proj." not in name}
    tensors[f"{LAYER}.self_attn.k_proj.weight"] = torch.randn(64, 128)
    requantize(tensors, f"{LAYER}.self_attn.v_proj", torch.randn(64, 128), Gptq(bits=8, group_size=64))
    for module in ("lm_head", f"{LAYER}.mlp.gate"):
        requantize(tensors, module, tensors[f"{module}.weight"], Gptq())
    write_tensors(tmp_path, tensors)

    weights, model = load(tmp_path), reference_model(tmp_path)
    (q, k, v), attention = weights.blocks[0].mixer.qkv.parts, model.model.layers[0].self_attn
    assert (q.bits, q.group, v.bits, v.group) == (4, 32, 8, 64)
    assert torch.equal(k, attention.k_proj.weight) and torch.equal(v.dequantize(), attention.v_proj.weight)
    router, padding = weights.blocks[0].ffn.inputs.parts[0].dequantize().split(8)
    assert torch.equal(router, model.model.layers[0].mlp.gate.weight)
    assert torch.equal(padding, torch.zeros(8, 128))
    assert torch.equal(load(tmp_path, rank=1, ranks=2).head.parts[0].dequantize(), model.lm_head.weight[160:])


def test_a_dynamic_rule_overrides_symmetry(tmp_path):
    tensors, weight = tiny(tmp_path), torch.rand(128, 256, generator=torch.Generator().manual_seed(0)) - 0.2
    requantize(tensors, DOWN, weight, Gptq(sym=False))
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(dynamic={"+:.*down": {"sym": False}}))
    ffn = load(tmp_path).blocks[0].ffn
    assert ffn.gate_up.parts[0].zeros is None
    assert (ffn.down.parts[0].dequantize() - weight).abs().max() < 1 / 15


def test_settings_may_lie_beside_the_config(tmp_path):
    tiny(tmp_path, sym=False, v2=True)
    expected = read_metadata(tmp_path).scheme
    beside = tmp_path / "quantize_config.json"
    edit_config(tmp_path, lambda config: beside.write_text(json.dumps(config.pop("quantization_config"))))
    assert read_metadata(tmp_path).scheme == expected and expected.v2


def test_g_idx_decides_the_order_and_equal_orders_fuse(tmp_path):
    tensors = tiny(tmp_path, desc_act=True)
    tensors[f"{LAYER}.mlp.up_proj.g_idx"] = tensors[f"{LAYER}.mlp.gate_proj.g_idx"].clone()
    tensors[f"{DOWN}.g_idx"] = tensors[f"{DOWN}.g_idx"].sort().values
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, lambda config: config["quantization_config"].update(desc_act=False))
    ffn, mlp = load(tmp_path).blocks[0].ffn, reference_model(tmp_path).model.layers[0].mlp
    (gate_up,) = ffn.gate_up.parts
    assert torch.equal(gate_up.dequantize(), torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]))
    assert ffn.down.parts[0].order is None
    with pytest.raises(CheckpointError, match="o_proj uses desc_act"):
        load(tmp_path, ranks=2)


def test_one_expert_may_have_an_order_that_the_others_lack(tmp_path):
    tensors = tiny(tmp_path, "qwen3_moe")
    requantize(tensors, f"{LAYER}.mlp.experts.5.up_proj", torch.randn(64, 128), Gptq(desc_act=True))
    write_tensors(tmp_path, tensors)
    ffn, experts = load(tmp_path).blocks[0].ffn, reference_model(tmp_path).model.layers[0].mlp.experts
    assert torch.equal(torch.cat([ffn.gate.dequantize(), ffn.up.dequantize()], 1), experts.gate_up_proj)
    assert ffn.gate.order is not None and ffn.down.order is None


def test_uneven_groups_are_refused(tmp_path):
    tensors = tiny(tmp_path)
    tensors[f"{DOWN}.g_idx"][0] = 99
    write_tensors(tmp_path, tensors)
    with pytest.raises(CheckpointError, match=f"{DOWN}.g_idx"):
        load(tmp_path)


@pytest.mark.parametrize("module", ["experts.0.up_proj", "shared_expert.down_proj"])
def test_zero_biases_are_dropped_and_others_on_experts_refused(tmp_path, module):
    tensors = tiny(tmp_path, "qwen3_5_moe")
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])
    write_tensors(tmp_path, tensors)
    block = load(tmp_path).blocks[0]
    assert block.mixer.inputs.bias is block.mixer.out.bias is block.ffn.inputs.bias is None
    assert isinstance(block.ffn.shared_down, QuantWeight)

    next(tensor for name, tensor in tensors.items() if name.endswith(f"{module}.bias"))[3] = 1
    write_tensors(tmp_path, tensors)
    with pytest.raises(CheckpointError, match="non-zero bias"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["asym4_desc_act", "asym8_v2"])
def test_files_from_gptqmodel_give_its_own_weights(name):
    block, theirs = load(FIXTURES / name).blocks[0], load_file(FIXTURES / f"{name}.dequantized.safetensors")
    for projection, modules in [
        (block.mixer.qkv, ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        (block.mixer.out, ["self_attn.o_proj"]),
        (block.ffn.gate_up, ["mlp.gate_proj", "mlp.up_proj"]),
        (block.ffn.down, ["mlp.down_proj"]),
    ]:
        expected = torch.cat([theirs[f"{LAYER}.{module}"] for module in modules])
        assert torch.equal(torch.cat([part.dequantize(expected.dtype) for part in projection.parts]), expected)
        assert all((part.order is not None) == ("desc_act" in name) for part in projection.parts)
