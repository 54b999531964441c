"""GGUF files that are cut off, damaged, foreign or beyond qwlab, and pickles, each get a message."""

import pickle
import shutil

import numpy as np
import pytest

from qwlab import Config, InferenceEngine
from qwlab.errors import CheckpointError
from qwlab.loader.metadata import read_metadata

from . import llama_cpp
from .llama_cpp import FIXTURES, gguf

SOUND = FIXTURES / "qwen2.gguf"
TYPES = gguf.GGMLQuantizationType


def refused(path, message):
    with pytest.raises(CheckpointError, match=message):
        InferenceEngine(Config(model_path=str(path), device="cpu")).initialize()


@pytest.mark.parametrize("length", [0, 3, 4, 20, 100, 3000, 9000, 12_000, 50_000, -1])
def test_a_cut_off_file(tmp_path, length):
    (tmp_path / "cut.gguf").write_bytes(SOUND.read_bytes()[:length])
    refused(tmp_path / "cut.gguf", r"cut\.gguf .* is cut off")


def test_a_damaged_header_is_refused_or_harmless(tmp_path):
    data, path, refusals = SOUND.read_bytes(), tmp_path / "damaged.gguf", 0
    random, header_bytes = np.random.default_rng(0), gguf.GGUFReader(SOUND).data_offset
    for at in [*random.integers(1200, size=100), *random.integers(header_bytes, size=100)]:
        path.write_bytes(data[:at] + random.bytes(1) + data[at + 1 :])
        try:
            metadata = read_metadata(path)
            metadata.tokenizer(path).load()
        except CheckpointError:
            refusals += 1
    assert refusals > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!doctype html><title>Sign in</title>", "not a GGUF file: it starts with b'<!doctyp'"),
        (b"tjgg\x03\0\0\0" * 8, "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"GGUF\x09\0\0\0" + bytes(16), "version 9"),
    ],
)
def test_a_foreign_file(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    refused(tmp_path / "model.gguf", message)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.pt", "model.pkl", "model.gguf", "model.safetensors"])
def test_a_pickle_is_never_opened(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    messages = {"model.gguf": "not a GGUF file", "model.safetensors": "is a file. Name the folder"}
    refused(tmp_path / name, messages.get(name, "pickled weights, which can run code"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "clip"}, "`general.architecture` is 'clip', but qwlab runs qwen35moe"),
        ({"general.type": "adapter"}, "'adapter', but qwlab needs a whole model"),
        ({"prism.hadamard.version": 1}, "rotated before quantising"),
        ({"qwen2.embedding_length": None}, "lacks `embedding_length`"),
        ({"qwen2.attention.head_count": [4, 4]}, "`attention.head_count` should be of type int"),
        ({"qwen2.attention.head_count_kv": 3}, "changed.gguf: .* must divide the 4 query heads"),
        ({"qwen2.attention.key_length": 2**31}, "no head has that size"),
        ({"qwen2.expert_count": 8}, "`expert_count` is 8"),
        ({"qwen2.rope.scaling.type": "linear"}, "'linear', but qwlab takes only"),
        ({"qwen2.rope.scaling.attn_factor": 1.5}, "attn_factor` is 1.5"),
        ({"qwen2.feed_forward_length": 96}, r"blk.0.ffn_gate.weight has shape \[64, 64\], but .* \[96, 64\]"),
        ({"qwen2.block_count": 1}, "holds blk.1.attn_k.bias, .* does not use"),
        ({"blk.1.ffn_down.weight": None}, "lacks the tensor blk.1.ffn_down.weight"),
        ({"blk.1.attn_q.bias": None}, "lacks the tensor blk.1.attn_q.bias"),
        ({"blk.0.attn_v.weight": (np.zeros((32, 64), np.int8), TYPES.I8)}, "attn_v.weight is stored as I8"),
        ({"tokenizer.ggml.pre": "falcon"}, "`pre` is 'falcon'"),
        ({"tokenizer.ggml.model": "bert"}, "`model` is 'bert'"),
        ({"tokenizer.ggml.merges": ["no such"]}, "tokenizer in .* is damaged"),
    ],
)
def test_what_would_run_wrongly_is_named(tmp_path, changes, message):
    values, tensors = llama_cpp.read(SOUND)
    for key, value in changes.items():
        table = tensors if key.startswith("blk.") else values
        table.pop(key) if value is None else table.update({key: value})
    refused(llama_cpp.write(tmp_path / "changed.gguf", values, tensors), message)


def test_a_big_endian_file(tmp_path):
    values, _ = llama_cpp.read(SOUND)
    refused(llama_cpp.write(tmp_path / "big.gguf", values, {}, endianess=gguf.GGUFEndian.BIG), "big-endian")


def test_a_split_file_with_a_part_missing_or_renamed(tmp_path):
    first, second = sorted(FIXTURES.glob("split-*.gguf"))
    refused(shutil.copy(first, tmp_path), f"lacks {second.name}")
    refused(shutil.copy(first, tmp_path / "renamed.gguf"), "part 1 of 2, but its name does not")


def test_a_folder_of_files_asks_for_one(tmp_path):
    for path in (SOUND, *FIXTURES.glob("split-*.gguf")):
        shutil.copy(path, tmp_path)
    refused(tmp_path, r"Name one, as in .*/qwen2.gguf: qwen2.gguf, split-00001-of-00002.gguf\.$")
