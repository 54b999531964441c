"""Adapter folders as people have them: each gives the right weights, or a message that names the cause."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from qwlab.errors import CheckpointError, DownloadError
from qwlab.lab.tiny import make_tiny
from qwlab.loader.fields import Fields
from qwlab.loader.formats import peft as reading
from qwlab.loader.lora import CONFIG, WEIGHTS, identity, read_adapter
from qwlab.loader.metadata import read_metadata
from tests.engine.test_adapters import train

LAYER = "base_model.model.model.layers.3"
QUERY = f"{LAYER}.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return train(tmp_path_factory.mktemp("saved"), base).path


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "my adapter")


@pytest.fixture
def read(base):
    return lambda path, dtype="float32": read_adapter(path, read_metadata(base).spec, dtype)


def configure(folder, **settings):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_bytes()) | settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "`use_dora`.*DoRA"),
        ({"modules_to_save": ["lm_head"]}, "`modules_to_save`"),
        ({"bias": "all"}, "`bias`"),
        ({"lora_bias": True}, "`lora_bias`"),
        ({"init_lora_weights": "pissa"}, "`init_lora_weights`.*base weights"),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices`"),
        ({"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]}, "`target_parameters`.*routed experts"),
        ({"target_modules": ["q_proj", "lm_head"]}, "does not adapt lm_head"),
        ({"target_modules": ["embed_tokens"]}, "does not adapt embeddings"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::peft.utils.PeftWarning")
def test_what_peft_can_do_and_we_cannot_is_refused_by_name(base, read, tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        read(train(tmp_path, base, **settings).path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "`peft_type`"),
        ({"peft_type": None}, "lacks `peft_type`"),
        ({"task_type": "SEQ_CLS"}, "`task_type`"),
        ({"layer_replication": [[0, 2]]}, "`layer_replication`"),
        ({"alora_invocation_tokens": [5]}, "`alora_invocation_tokens`"),
        ({"use_what_comes_next": True}, "`use_what_comes_next`"),
        ({"next_config": {"a": 1}}, "`next_config`"),
        ({"r": 8}, "a rank of 8"),
        ({"r": "4"}, "`r` should be of type int"),
        ({"lora_alpha": float("nan")}, "`lora_alpha`"),
        ({"use_rslora": "false"}, "`use_rslora`"),
        ({"rank_pattern": {"q_proj": 0}}, "must be positive"),
        ({"alpha_pattern": {"(": 2}}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"target_modules": 3}, "`target_modules`"),
    ],
)
def test_settings_that_cannot_be_honoured(folder, read, settings, message):
    configure(folder, **settings)
    with pytest.raises(CheckpointError, match=message):
        read(folder)


def test_a_trainers_notes_are_passed_over(folder, read):
    clean = identity(read(folder))
    configure(folder, unsloth_fixed=True, unsloth_version="2026.9", training_notes={"epochs": 3})
    assert identity(read(folder)) == clean


def test_no_setting_of_peft_passes_for_a_note():
    from peft import LoraConfig

    for name in LoraConfig.__dataclass_fields__.keys() - reading._HONOURED - reading._WITHOUT_EFFECT:
        with pytest.raises(CheckpointError, match=name):
            reading.refuse_settings(Fields({"peft_type": "LORA", name: "on"}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{LAYER}.mlp.experts.0.up_proj.lora_A.weight", torch.ones(4, 128), "routed experts"),
        (f"{LAYER}.mlp.gate.lora_A.weight", torch.ones(4, 128), "the router"),
        (f"{QUERY}.lora_B.bias", torch.ones(512), "biases"),
        (f"{QUERY}.lora_magnitude_vector", torch.ones(512), "lora_magnitude_vector, which matches nothing"),
        (f"{LAYER}.self_attn.qkv_proj.lora_A.weight", torch.ones(4, 128), "qkv_proj.* matches nothing"),
        ("base_model.model.mtp.layers.3.self_attn.q_proj.lora_A.weight", torch.ones(4, 128), "matches nothing"),
        (f"{QUERY}.lora_A.weight", None, "lacks the tensor .*q_proj.lora_A"),
        (f"{QUERY}.lora_A.weight", torch.ones(4, 128, dtype=torch.int32), "stored as torch.int32"),
        (f"{QUERY}.lora_A.weight", torch.full((4, 128), torch.nan), "q_proj are not finite"),
        (f"{QUERY}.lora_B.weight", torch.full((512, 4), 4e4), "q_proj are not finite in float16"),
    ],
)
def test_tensors_that_cannot_be_honoured(folder, read, key, value, message):
    tensors = load_file(folder / WEIGHTS) | {key: value}
    save_file({key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        read(folder, "float16")


@pytest.mark.parametrize("other", [{"hidden_size": 64}, {"num_hidden_layers": 3}, {"num_hidden_layers": 5}])
def test_an_adapter_for_another_model(read, tmp_path, other):
    with pytest.raises(CheckpointError, match="another model"):
        read(train(tmp_path / "a", make_tiny(tmp_path / "other", **other)).path)


def test_damaged_foreign_and_missing_files(folder, read, base):
    def refused(path, message):
        with pytest.raises(CheckpointError, match=message):
            read(path)

    data = (folder / WEIGHTS).read_bytes()
    for contents, message in (
        (data[:-1], "cut off"),
        (b"", "cut off"),
        (data + b"more", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"<html>Not found</html>", "damaged"),
        (b"\2\0\0\0\0\0\0\0{}", "no LoRA weights"),
    ):
        (folder / WEIGHTS).write_bytes(contents)
        refused(folder, message)
    refused(folder / WEIGHTS, "Name the folder")
    (folder / WEIGHTS).unlink()
    refused(folder, f"has no {WEIGHTS}")
    torch.save({}, folder / "adapter_model.bin")
    refused(folder, "pickled")
    refused(folder / "adapter_model.bin", "pickled")
    refused(base, f"has no {CONFIG}")
    refused(folder / "absent", "There is no folder")
    refused("", "There is no folder")


def test_the_identity_follows_what_is_computed(folder, saved, read):
    configure(folder, lora_dropout=0.5, not_invented_yet=False)
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding="utf-16")
    assert identity(read(folder, "bfloat16")) == identity(read(saved, "bfloat16"))
    configure(folder, lora_alpha=9)
    assert identity(read(folder)) != identity(read(saved))


def test_a_hub_id(saved, read, monkeypatch, tmp_path):
    names, asked = [CONFIG, WEIGHTS, "optimizer.pt"], []

    def model_info(self, repository, revision, timeout):
        if not names:
            raise OSError("no route")
        return SimpleNamespace(sha="0" * 40, siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download(repository, revision, allow_patterns):
        asked.extend(allow_patterns)
        return str(saved)

    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr("qwlab.loader.hub.snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert identity(read("owner/adapter")) == identity(read(saved))
    names[1] = "adapter_model.bin"
    with pytest.raises(CheckpointError, match="pickled"):
        read("owner/adapter")
    assert asked == [CONFIG, WEIGHTS]
    names.clear()
    with pytest.raises(DownloadError, match="no route"):
        read("owner/adapter")
    cache, commit = tmp_path / "models--owner--adapter", "1" * 40
    shutil.copytree(saved, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    assert identity(read("owner/adapter")) == identity(read(saved))
