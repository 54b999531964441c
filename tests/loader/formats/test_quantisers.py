"""Files that the real quantisers wrote, against those libraries' own dequantised weights and transformers on them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import qwlab
from qwlab.errors import CheckpointError
from qwlab.lab.tiny import read_tensors, write_tensors
from qwlab.lab.tiny.gptq_writer import unstack_experts
from qwlab.loader import reader
from qwlab.loader.metadata import read_metadata
from qwlab.loader.reader import Reader
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import named_tensors
from tests.loader.test_weights import assert_same, load, reassemble
from tests.support.engines import open_engine

from .record_quantisers import CASES, FOLDER, TOKENS, probe

DOWN = "model.layers.0.mlp.down_proj"


def wanted_scores(name):
    return load_file(FOLDER / f"{name}.safetensors")["logprobs"][range(len(TOKENS) - 1), TOKENS[1:]].numpy()


def changed(name, tmp_path, change):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_bytes())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_weights_are_the_librarys(name, ranks, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_BYTES", 2**26 if ranks == 1 else 64 * 64 * 12)  # pieces of 12 rows
    slices = [load(FOLDER / name, rank=rank, ranks=ranks) for rank in range(ranks)]
    assert isinstance(slices[0].blocks[0].mixer.out.parts[0], QuantWeight)
    ours = unstack_experts(reassemble(read_metadata(FOLDER / name).spec, slices))
    theirs = load_file(FOLDER / f"{name}.safetensors")
    assert theirs.pop("logprobs") is not None and len(theirs) >= 7
    for module, product in theirs.items():
        weight = ours[f"{module}.weight"]
        # Integers and FP8 are exact. NVFP4 has two factors, which the libraries apply in different orders.
        tolerance = 5e-7 if "nvfp4" in name or "modelopt" in name else 1e-12
        torch.testing.assert_close(weight.double() @ probe(weight.shape[1]), product, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, 1) for name in CASES] + [(name, 2) for name in ("auto_round", "awq", "compressed_int4", "modelopt_mixed")],
)
def test_the_log_probabilities_are_transformers(name, ranks):
    with open_engine(FOLDER / name, tensor_parallel_size=ranks) as engine:
        np.testing.assert_allclose(engine.score(TOKENS), wanted_scores(name), rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["auto_round", "awq", "compressed_fp8", "compressed_nvfp4", "modelopt_mixed"])
def test_a_gpu_loads_the_same_weights_and_its_kernels_run_them(name):
    assert_same(load(FOLDER / name, device="cuda"), load(FOLDER / name))
    with open_engine(FOLDER / name, device="cuda", dtype="bfloat16", kernels="triton", max_num_seqs=2) as engine:
        assert np.median(np.abs(engine.score(TOKENS) - wanted_scores(name))) < 0.03


@pytest.mark.parametrize("name", CASES)
def test_the_plan_is_exact_from_the_headers_and_close_from_the_config_alone(name):
    held = sum(tensor.nbytes for _, tensor in named_tensors(load(FOLDER / name, torch.bfloat16)))
    assert qwlab.plan(qwlab.Config(model_path=FOLDER / name, dtype="bfloat16")).parts["weights"] == held
    assert replace(read_metadata(FOLDER / name), forms={}).weight_bytes(2) == pytest.approx(held, rel=0.01)
    # The zero rows that pad a router to 16 outputs show only in a model as small as these.
    padding = 2 * 12 * 64 * 2 if read_metadata(FOLDER / name).spec.experts else 0
    assert held - padding < 1.1 * sum(tensor.nbytes for tensor in read_tensors(FOLDER / name).values())


def test_model_optimizers_settings_may_lie_only_beside_the_config(tmp_path):
    folder = changed("modelopt_mixed", tmp_path, dict.clear)
    assert_same(load(folder), load(FOLDER / "modelopt_mixed"))


def test_compressed_tensors_may_reorder_the_inputs(tmp_path):
    """Older releases of llm-compressor wrote `weight_g_idx`, which means what GPTQ's does."""
    folder = changed("compressed_int4_gptq", tmp_path, lambda settings: None)
    tensors, before = read_tensors(folder), load(folder).blocks[0].ffn.down.parts[0].dequantize()
    groups, scales = torch.arange(128, dtype=torch.int32) % 4, tensors[f"{DOWN}.weight_scale"].float()
    write_tensors(folder, tensors | {f"{DOWN}.weight_g_idx": groups})
    wanted = before / scales.repeat_interleave(32, 1) * scales[:, groups]
    assert torch.equal(load(folder).blocks[0].ffn.down.parts[0].dequantize(), wanted)


def weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def top(**changes):
    return lambda settings: settings.update(changes)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("auto_round", top(bits=2), "`bits` is 2"),
        ("auto_round", top(extra_config={"q_proj": {"bits": 3}}), "`bits` is 3"),
        ("auto_round", top(data_type="mx_fp"), "mx_fp"),
        ("auto_round", top(packing_format="auto_round:mlx"), "mlx"),
        ("auto_round", top(rotation_config={"block_size": 32}), "rotation_config"),
        ("awq", top(version="gemv"), "gemv"),
        ("awq", top(bits=8), "4-bit AWQ"),
        ("awq", top(quant_method="bitsandbytes"), "bitsandbytes"),
        ("awq", top(quant_method=None), "quant_method"),
        ("compressed_int4", weights(num_bits=3), "`num_bits` is 3"),
        ("compressed_int4", weights(strategy="tensor"), "'tensor'"),
        ("compressed_int4", top(format="marlin-24"), "marlin-24"),
        ("compressed_int4", top(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        ("compressed_int4", top(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
        ("compressed_nvfp4", weights(group_size=32), "only NVFP4"),
        ("modelopt_nvfp4", top(quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        ("modelopt_mixed", top(quantized_layers={"lm_head": {"quant_algo": "MXFP4"}}), "MXFP4"),
    ],
)
def test_anything_else_is_refused_by_name_before_a_weight_is_read(tmp_path, monkeypatch, name, change, named):
    monkeypatch.setattr(Reader, "stacks", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(CheckpointError, match=named):
        qwlab.plan(qwlab.Config(model_path=changed(name, tmp_path, change)))


def test_a_scale_on_the_inputs_is_refused_and_one_for_the_kv_cache_is_not(tmp_path):
    folder = changed("modelopt_nvfp4", tmp_path, lambda settings: None)
    tensors = read_tensors(folder) | {"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}
    write_tensors(folder, tensors)
    assert_same(load(folder), load(FOLDER / "modelopt_nvfp4"))
    write_tensors(folder, tensors | {f"{DOWN}.pre_quant_scale": torch.ones(128)})
    with pytest.raises(CheckpointError, match="pre_quant_scale"):
        read_metadata(folder)
