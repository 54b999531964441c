import copy
import json
import runpy
from collections import Counter

import pytest
import torch
from transformers import AutoModelForImageTextToText

from qwlab.errors import ConfigError
from qwlab.lab import synthetic
from qwlab.lab.synthetic import plan_shards, write_random_checkpoint
from qwlab.lab.synthetic.manifest import plan_tensors
from qwlab.lab.synthetic.presets import FORMATS, PRESETS
from qwlab.lab.tiny import read_tensors, reference_model
from qwlab.loader.metadata import parse_metadata, read_metadata
from qwlab.loader.weights import load_weights

HEADLINE = "Qwen3.5-35B-A3B-GPTQ-Int4"
NARROW = {"hidden_size": 256, "vocab_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
NARROW_HYBRID = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 16, "num_experts_per_tok": 4}
NARROW_WIDTHS = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64, "intermediate_size": 128}


def narrow(preset=HEADLINE, layers=4, **quant):
    config = copy.deepcopy(PRESETS[preset])
    config.get("text_config", config).update(NARROW | NARROW_HYBRID | NARROW_WIDTHS, num_hidden_layers=layers)
    config.get("vision_config", {}).update(
        depth=1, hidden_size=32, num_heads=2, intermediate_size=32, out_hidden_size=256
    )
    config.get("quantization_config", {}).update(quant, group_size=32)
    return config


def load(folder):
    return load_weights(folder, read_metadata(folder), device=torch.device("cpu"), dtype=torch.float32, progress=False)


def test_the_largest_preset_has_the_published_tensors():
    manifest = plan_tensors(PRESETS[HEADLINE])
    shards = plan_shards(manifest)
    assert (len(manifest), sum(planned.size for planned in manifest.values())) == (124_611, 24_403_162_208)
    assert list(shards) == [f"model.safetensors-{n:05}-of-00014.safetensors" for n in range(1, 15)]
    assert sum(map(len, shards.values())) == len(manifest)
    roots = Counter(name.removeprefix("model.").partition(".")[0] for name in manifest)
    assert roots == {"language_model": 122_880 + 612, "lm_head": 1, "mtp": 785, "visual": 333}
    assert manifest["model.language_model.layers.39.mlp.experts.255.down_proj.scales"][:2] == ("F16", (4, 2048))

    loaded = [p for name, p in manifest.items() if not any(s in name for s in ("mtp.", "visual.", "qzeros", "g_idx"))]
    widened = sum(p.size for p in loaded if len(p.shape) == 1 and p.dtype == "BF16")  # vectors are held in fp32
    padding = 40 * 15 * 2048 * 2  # beside each router
    assert parse_metadata(PRESETS[HEADLINE], {}, {}).weight_bytes(2) == sum(p.size for p in loaded) + widened + padding


def test_presets_plan_what_the_published_configs_do(real_configs):
    for name, preset in PRESETS.items():
        published = json.loads((real_configs / name / "config.json").read_bytes())
        ours, theirs = ({n: (p.dtype, p.shape) for n, p in plan_tensors(c).items()} for c in (preset, published))
        assert ours == theirs
        assert parse_metadata(preset, {}, {}).weight_bytes(2) == parse_metadata(published, {}, {}).weight_bytes(2)
    assert len(plan_tensors(json.loads((real_configs / "Qwen3.5-35B-A3B/config.json").read_bytes()))) == 1811


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("quant", [{}, {"bits": 8, "sym": False, "desc_act": True}], ids=str)
def test_the_files_hold_the_plan_and_load(tmp_path, monkeypatch, quant, device):
    monkeypatch.setattr(synthetic, "SHARD_BYTES", 2_000_000)
    monkeypatch.setattr(synthetic.shard, "PIECE_BYTES", 30_000)
    config = narrow(**quant)
    tensors = read_tensors(write_random_checkpoint(tmp_path, config, device=device))
    assert {name: t.shape for name, t in tensors.items()} == {n: p.shape for n, p in plan_tensors(config).items()}
    zeros = torch.cat([tensor.flatten() for name, tensor in tensors.items() if name.endswith("qzeros")])
    assert (zeros.numpy().view("uint32") == (0x7F7F7F7F if quant else 0x88888888)).all()
    assert read_metadata(tmp_path).stop_ids == (248046, 248044)
    assert json.loads((tmp_path / "random_weights.json").read_bytes())["version"] == 1

    gates = torch.stack([block.ffn.gate.dequantize() for block in load(tmp_path).blocks])
    assert torch.equal(gates[3], reference_model(tmp_path).model.layers[3].mlp.experts.gate_up_proj[:, :32])
    assert len(gates.flatten(0, 1).unique(dim=0)) == 4 * 16
    assert gates.mean().abs() < 0.005 * gates.std()


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_loads_with_the_size_and_spread_of_its_plan(tmp_path, format):
    config = narrow()
    config["text_config"] |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    folder = write_random_checkpoint(tmp_path, config, format=format)
    block, theirs = load(folder).blocks[3], reference_model(folder).model.layers[3]
    assert torch.equal(block.ffn.down.dequantize(), theirs.mlp.experts.down_proj)
    assert torch.equal(out := block.mixer.out.parts[0].dequantize(), theirs.self_attn.o_proj.weight)
    assert out.std() == pytest.approx(256**-0.5, rel=0.15)
    from_config = parse_metadata(config | {"quantization_config": FORMATS[format]}, {}, {})
    assert from_config.weight_bytes(2) == read_metadata(folder).weight_bytes(2)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("preset", [HEADLINE, "Qwen3.5-27B"])
def test_at_full_size_each_format_takes_about_its_stored_size(preset, format):
    config = PRESETS[preset] | {"quantization_config": FORMATS[format]}
    stored = sum(planned.size for planned in plan_tensors(config, extras=False).values())
    assert parse_metadata(config, {}, {}).weight_bytes(2) == pytest.approx(stored, rel=0.04)


def test_transformers_finds_every_tensor_of_the_multimodal_layout(tmp_path):
    folder = write_random_checkpoint(tmp_path, narrow("Qwen3.5-0.8B"))
    _, found = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found


def test_forty_layers_stay_finite_and_spread_their_routing(tmp_path):
    model, picks, sizes = reference_model(write_random_checkpoint(tmp_path, narrow(layers=40))), [], []
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_hook(lambda _, __, output: picks.append(output[-1].flatten().bincount()))
        elif name.endswith(("out_proj", "o_proj", "mlp.experts", "mlp.shared_expert")):
            # At five times the depth of full gain, a branch is a fifth as large, and the routed experts a 25th.
            undo = 1 if name.endswith("o_proj") else 25 if name.endswith("mlp.experts") else 5
            module.register_forward_hook(lambda _, __, output, undo=undo: sizes.append(undo * output.std()))
    logits = model(torch.randperm(1024, generator=torch.Generator().manual_seed(0))[None]).logits
    assert 1.5 < logits.std() < 2.5
    assert len(sizes) == 120 and 0.1 < min(sizes) and max(sizes) < 0.5
    shares = torch.stack(picks) / 256  # 1,024 tokens pick 4 of 16
    assert 0.4 < shares.min() and shares.max() < 1.8


@pytest.mark.parametrize("preset", ["Qwen3.5-0.8B", "Qwen3-0.6B"])
def test_a_tied_model_does_not_echo_its_input(tmp_path, preset):
    folder, ids = write_random_checkpoint(tmp_path, narrow(preset)), torch.arange(64)[None]
    logits = reference_model(folder)(ids).logits
    assert 1.5 < logits.std() < 2.5 and (logits.argmax(-1) == ids).sum() < 16
    assert len(load(folder).blocks) == 4


def test_the_command_keeps_only_the_layers_asked_for(tmp_path, monkeypatch):
    config = narrow()
    config["text_config"]["layer_types"] = ["linear_attention", "full_attention"] * 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("sys.argv", ["synthetic", str(tmp_path / "config.json"), str(tmp_path / "out"), "--layers=2"])
    runpy.run_module("qwlab.lab.synthetic", run_name="__main__")
    assert len(load(tmp_path / "out").blocks) == 2
    assert not any("mtp" in name or "visual" in name for name in read_tensors(tmp_path / "out"))


def test_only_random_weights_are_overwritten_and_seeds_repeat(tmp_path):
    heads = [read_tensors(write_random_checkpoint(tmp_path, narrow(), seed=s))["lm_head.weight"] for s in (0, 1, 0)]
    assert torch.equal(heads[0], heads[2]) and not torch.equal(heads[0], heads[1])
    (tmp_path / "random_weights.json").unlink()
    with pytest.raises(ConfigError, match="not empty"):
        write_random_checkpoint(tmp_path, narrow())


@pytest.mark.parametrize(("preset", "layers", "named"), [("Qwen9", None, HEADLINE), (HEADLINE, 41, "between 1 and 40")])
def test_bad_arguments_are_named(tmp_path, preset, layers, named):
    with pytest.raises(ConfigError, match=named):
        write_random_checkpoint(tmp_path, preset, layers=layers)
