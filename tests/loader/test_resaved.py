"""Checkpoints as fine-tuning, merging and converting tools save them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from qwlab.errors import CheckpointError
from qwlab.lab.tiny import make_tiny, read_tensors, write_tensors
from qwlab.loader.files import INDEX
from qwlab.loader.metadata import read_metadata
from tests.loader.test_weights import assert_same, load
from tests.support.engines import MINIATURE, ids, open_engine

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def tied(tmp_path):
    return make_tiny(tmp_path, "qwen3", tie_word_embeddings=True, num_hidden_layers=1)


@pytest.mark.parametrize("change", ["every row", "the last row", "only the head is stored"])
def test_a_stored_head_beside_a_tie_gives_what_transformers_gives(tied, change):
    tensors, tokens = read_tensors(tied), [*ids(20), 319]
    tensors["lm_head.weight"] = head = tensors[EMBEDDING].clone()
    if change == "only the head is stored":
        del tensors[EMBEDDING]
    else:
        head[0 if change == "every row" else -1 :] *= -2
    write_tensors(tied, tensors)
    with torch.no_grad():
        wanted = AutoModelForCausalLM.from_pretrained(tied)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    with open_engine(tied) as engine:
        np.testing.assert_allclose(engine.score(tokens), wanted[range(20), tokens[1:]], rtol=0, atol=1e-4)
    assert read_metadata(tied).spec.tied_head == (change == "only the head is stored")


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("_orig_mod.model.", "_orig_mod.lm_head."),
        ("base_model.model.model.", "base_model.model.lm_head."),
        ("language_model.model.", "language_model.lm_head."),
        ("model.language_model.language_model.language_model.", "lm_head."),
        ("", "lm_head."),
    ],
)
def test_names_may_start_with_whatever_wrapped_the_model(tmp_path, model, head):
    expected = load(make_tiny(tmp_path, "qwen3", num_hidden_layers=1))
    renamed = {n.replace("model.", model).replace("lm_head.", head): t for n, t in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, renamed | {"v_head.summary.weight": torch.ones(1, 128)})
    assert_same(load(tmp_path), expected)


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("q_proj.weight", "q_proj.base_layer.weight", "q_proj.base_layer.weight"),
        ("model.", "transformer/", "transformer/"),
    ],
)
def test_names_that_do_not_match_are_shown(tied, old, new, found):
    write_tensors(tied, {name.replace(old, new).replace("/embed_", "/"): t for name, t in read_tensors(tied).items()})
    with pytest.raises(CheckpointError, match=f"lacks the tensor .* It has .*{found}"):
        load(tied)


def test_a_model_that_was_converted_for_mlx_is_refused(tied):
    save_file(read_tensors(tied), tied / "model.safetensors", {"format": "mlx"})
    with pytest.raises(CheckpointError, match="MLX"):
        load(tied)


def test_the_index_decides_between_files_and_a_stale_one_gives_way(tied):
    expected, tensors = load(tied), read_tensors(tied)
    write_tensors(tied, tensors, shards=2)
    stale = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    save_file(stale, tied / "model.safetensors")
    assert_same(load(tied), expected)

    index = json.loads((tied / INDEX).read_bytes())
    index["weight_map"] = dict.fromkeys(tensors, "model.safetensors") | {EMBEDDING: "extra.safetensors"}
    (tied / INDEX).write_text(json.dumps(index))
    save_file({EMBEDDING: tensors[EMBEDDING]}, tied / "extra.safetensors")
    save_file(tensors | {EMBEDDING: stale[EMBEDDING]}, tied / "model.safetensors")
    assert_same(load(tied), expected)

    (tied / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "gone.safetensors")}))
    save_file(tensors, tied / "model.safetensors")
    assert_same(load(tied), expected)


@pytest.mark.parametrize("indexed", [True, False])
def test_the_mtp_head_may_have_a_file_of_its_own(tmp_path, indexed):
    folder = shutil.copytree(MINIATURE, tmp_path / "model", ignore=shutil.ignore_patterns("model.safetensors*"))
    tensors = read_tensors(MINIATURE)
    homes = {name: "mtp.safetensors" if name.startswith("mtp.") else "model.safetensors" for name in tensors}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    if indexed:
        (folder / INDEX).write_text(json.dumps({"weight_map": homes}))
    with open_engine(folder, speculation="mtp") as engine:
        engine.complete("def __init__", max_new_tokens=4, temperature=0)
        assert any(step.drafts for step in engine.trace.steps)
