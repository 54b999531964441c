"""Block-scaled FP8 checkpoints, quantised and dequantised by transformers' own functions."""

import json
from types import SimpleNamespace

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import qwlab
from qwlab.errors import CheckpointError
from qwlab.lab.tiny import make_tiny, read_tensors, reference_model, write_tensors
from qwlab.lab.tiny.gptq_writer import unstack_experts
from qwlab.loader import reader
from qwlab.loader.metadata import read_metadata
from qwlab.ops.weights import named_tensors
from tests.loader.test_weights import assert_same, reassemble

from .test_quantize import load

DOWN = "model.layers.0.mlp.down_proj.weight"


def whole(folder, ranks):
    return reassemble(read_metadata(folder).spec, [load(folder, None, rank=rank, ranks=ranks) for rank in range(ranks)])


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def make_pair(root, family, block, stacked=False, **fields):
    """An FP8 checkpoint, and a plain one of the weights that it stands for."""
    folders = [make_tiny(root / name, family, **fields) for name in ("fp8", "plain")]
    settings = FineGrainedFP8Config(weight_block_size=block)
    quantizer = SimpleNamespace(quantization_config=settings)
    plain = dict(reference_model(folders[0]).state_dict())
    plain = plain if stacked else unstack_experts(plain)
    stored = dict(plain)
    for name, tensor in plain.items():
        if name.removesuffix(".weight").endswith(("_proj", "_qkv", "_z")):
            stored |= Fp8Quantize(quantizer).convert({name: [tensor]})
            plain[name] = Fp8Dequantize(quantizer)._dequantize_one(
                stored[name], stored[f"{name}_scale_inv"], torch.float32
            )
    for folder, tensors in zip(folders, (stored, plain), strict=True):
        write_tensors(folder, tensors, shards=2)
    configure(folders[0], settings.to_dict())
    return folders


@pytest.mark.parametrize(("family", "stacked"), [("qwen3_5_moe", False), ("qwen3_5_moe", True), ("glm4", False)])
def test_weights_are_their_codes_times_their_scales(tmp_path, monkeypatch, family, stacked):
    fp8, plain = make_pair(tmp_path, family, (64, 32), stacked)
    monkeypatch.setattr(reader, "PIECE_BYTES", 2**19 + 2**15)
    for ranks in (1, 2):
        torch.testing.assert_close(whole(fp8, ranks), whole(plain, ranks), rtol=0, atol=0)
    ours, theirs = (load(folder, "int4", rank=1, ranks=2).blocks[3].mixer.out for folder in (fp8, plain))
    assert_same(ours, theirs)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_weights(tmp_path):
    fp8, _ = make_pair(tmp_path, "qwen3_moe", (32, 32))
    assert_same(load(fp8, None, torch.bfloat16, "cuda"), load(fp8, None, torch.bfloat16))


def test_the_last_blocks_may_be_short(tmp_path):
    tensors = read_tensors(make_tiny(tmp_path, "qwen3", hidden_size=160, intermediate_size=192))
    scales = torch.tensor([[1, 2], [4, 8]], dtype=torch.bfloat16)
    write_tensors(tmp_path, tensors | {DOWN: torch.ones(160, 192).to(torch.float8_e4m3fn), f"{DOWN}_scale_inv": scales})
    configure(tmp_path, {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]})
    (down,) = load(tmp_path, None).blocks[0].ffn.down.parts
    assert down.dequantize()[[0, 127, 128, 159]][:, [127, 128]].tolist() == [[1, 2], [1, 2], [4, 8], [4, 8]]


@pytest.mark.parametrize(("block", "quantize"), [(64, None), (64, "int8"), (64, "int4"), (8, None)])
def test_the_plan_counts_the_bytes_held_and_only_tiny_blocks_are_expanded(tmp_path, caplog, block, quantize):
    fp8, _ = make_pair(tmp_path, "qwen2", (64, block))
    held = sum(tensor.nbytes for _, tensor in named_tensors(load(fp8, quantize, torch.bfloat16)))
    assert ("F8_E4M3 are expanded to bfloat16: 590kB in the file take 1.18MB" in caplog.text) == (block == 8)
    assert qwlab.plan(qwlab.Config(model_path=str(fp8), quantize=quantize or "none")).parts["weights"] == held


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "stored as F8_E4M3, but with this config.json"),
        ({"quant_method": "fp8"}, "weight_scale_inv has shape"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64], "fmt": "e5m2"}, "'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale_inv has shape"),
        ({"quant_method": "fbgemm_fp8"}, "'fbgemm_fp8', but qwlab takes only"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, f"lacks the tensor {DOWN}_scale_inv"),
    ],
)
def test_scales_are_never_guessed(tmp_path, settings, message):
    fp8, _ = make_pair(tmp_path, "qwen2", (64, 64), num_hidden_layers=1)
    write_tensors(fp8, {name: tensor for name, tensor in read_tensors(fp8).items() if name != f"{DOWN}_scale_inv"})
    configure(fp8, settings)
    with pytest.raises(CheckpointError, match=message):
        load(fp8, None)
