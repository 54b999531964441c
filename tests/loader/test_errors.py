"""A damaged folder is refused by name, before any weight is read."""

import json
import shutil

import pytest
import torch

from qwlab.errors import CheckpointError
from qwlab.lab.tiny import Gptq, make_tiny, read_tensors, write_tensors
from qwlab.loader.metadata import read_metadata
from qwlab.loader.reader import Reader
from qwlab.loader.weights import load_weights

SHARD = "model-00002-of-00002.safetensors"
EXPERT = "model.layers.3.mlp.experts.5.down_proj"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("sound"), "qwen3_moe", gptq=Gptq(), attention_bias=True)
    write_tensors(folder, read_tensors(folder), shards=2)
    return folder


@pytest.fixture
def folder(sound, tmp_path, monkeypatch):
    monkeypatch.setattr(Reader, "stacks", lambda *_: pytest.fail("weights were read before the fault was found"))
    return shutil.copytree(sound, tmp_path / "model")


def assert_refused(folder, *named):
    with pytest.raises(CheckpointError) as raised:
        load_weights(folder, read_metadata(folder), device=torch.device("cpu"), dtype=torch.float32, progress=False)
    assert all(words in str(raised.value) for words in named), raised.value


def test_a_missing_shard(folder):
    (folder / SHARD).unlink()
    assert_refused(folder, SHARD)
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "lacks the tensor")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:100], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda data: b"<!doctype html><title>Sign in</title>", "damaged"),
        (lambda data: data[:8] + b"?" + data[9:], "damaged"),
        (lambda data: data.replace(b'"shape":[128]', b'"shape":[127]', 1), "damaged"),
        (lambda data: data.replace(b'"dtype"', b'"dtypo"', 1), "damaged"),
    ],
)
def test_a_damaged_shard(folder, damage, named):
    (folder / SHARD).write_bytes(damage((folder / SHARD).read_bytes()))
    assert_refused(folder, SHARD, named)


def test_a_tensor_in_two_shards(folder):
    shutil.copy(folder / SHARD, folder / "model-00001-of-00002.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    assert_refused(folder, "is in both")


@pytest.mark.parametrize(
    "name",
    [f"{EXPERT}.scales", f"{EXPERT}.qweight", "lm_head.weight", "model.layers.2.self_attn.k_proj.bias"],
)
def test_a_missing_tensor(folder, name):
    tensors = read_tensors(folder)
    del tensors[name]
    write_tensors(folder, tensors)
    assert_refused(folder, "lacks", name)


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("model.layers.0.self_attn.sinks", torch.ones(4), "does not use"),
        ("model.layers.4.input_layernorm.weight", torch.ones(128), "does not use"),
        (f"{EXPERT}.weight", torch.ones(128, 64), "does not use"),
        ("model.norm.weight", torch.ones(64), "shape [64]"),
        ("model.norm.weight", torch.ones(128, dtype=torch.int8), "I8"),
        (f"{EXPERT}.qweight", torch.ones(6, 128, dtype=torch.int32), "shape [6, 128]"),
    ],
)
def test_a_wrong_tensor(folder, name, tensor, named):
    write_tensors(folder, read_tensors(folder) | {name: tensor})
    assert_refused(folder, name, named)


def test_a_plain_expert_among_quantised_ones(folder):
    tensors = {name: tensor for name, tensor in read_tensors(folder).items() if not name.startswith(EXPERT)}
    write_tensors(folder, tensors | {f"{EXPERT}.weight": torch.ones(128, 64)})
    assert_refused(folder, EXPERT, "stored alike")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"bits": 3}, "bits"),
        ({"group_size": 16}, "multiple of 32"),
        ({"checkpoint_format": "marlin"}, "marlin"),
        ({"sym": "yes"}, "sym"),
        ({"dynamic": {"-:(": {}}}, "regular expression"),
        (None, "quantization_config"),
    ],
)
def test_quantisation_settings_that_cannot_be_honoured(folder, change, named):
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = change and config["quantization_config"] | change
    (folder / "config.json").write_text(json.dumps(config))
    assert_refused(folder, named)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("text", ['{"cut', "[]"])
def test_broken_json(folder, name, text):
    (folder / name).write_text(text)
    assert_refused(folder, name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_is_not_broken(folder, encoding):
    expected = read_metadata(folder)
    for path in folder.glob("*config.json"):
        path.write_text(path.read_text(), encoding)
    assert read_metadata(folder) == expected


def test_stop_ids_come_from_both_configs(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9], "top_k": 20}')
    assert (read_metadata(folder).stop_ids, read_metadata(folder).generation["top_k"]) == ((7, 9, 258), 20)
    (folder / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    assert_refused(folder, "eos_token_id")
    (folder / "generation_config.json").unlink()
    assert (read_metadata(folder).stop_ids, read_metadata(folder).generation) == ((258,), {})
