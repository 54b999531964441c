"""Running llama.cpp's programs, and writing GGUF files with the gguf package."""

import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.support.paths import ROOT

gguf = pytest.importorskip("gguf")

FIXTURES = ROOT / "tests" / "fixtures" / "llama_cpp"
EXACT = ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
installed = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's programs are not on the PATH")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def quantize(source, target, kind, *options):
    run("llama-quantize", "--allow-requantize", *options, source, target, kind, 1)
    return target


def token_ids(model, text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        return json.loads(run("llama-tokenize", "-m", model, "-f", file.name, "--ids", "--no-escape").stdout)


def logits(model, text):
    """Ids and logits, in fp32 throughout. On quantised weights llama.cpp would round the activations to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        plain = quantize(model, f"{folder}/plain.gguf", "F32")
        run("llama-results", "-m", plain, "-p", text, "-o", f"{folder}/out.gguf", "-c", 512, *EXACT)
        ids, values = (np.array(tensor.data) for tensor in gguf.GGUFReader(f"{folder}/out.gguf").tensors)
    return ids, values.reshape(len(ids), -1)


def perplexity(model, text_file, window):
    output = run("llama-perplexity", "-m", model, "-f", text_file, "-c", window, "-b", window, *EXACT)
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)[1])


def our_perplexity(engine, text_file, window):
    """As llama-perplexity defines it: over the second half of each whole window."""
    ids = engine.tokenizer.encode(Path(text_file).read_bytes().decode().removesuffix("\n"))
    windows = [ids[start : start + window] for start in range(0, len(ids) - window + 1, window)]
    return float(np.exp(-np.mean([engine.score(part)[window // 2 :] for part in windows])))


def read(path):
    """A file's settings, and its tensors as (data, type)."""
    reader = gguf.GGUFReader(path)
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return values, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def write(path, values, tensors, **options):
    writer = gguf.GGUFWriter(path, values["general.architecture"], **options)
    for key, value in values.items():
        if key != "general.architecture":
            unsigned = type(value) is int
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_smollm2(folder, path):
    """What llama.cpp's convert_hf_to_gguf.py writes for this one model. Packages of llama.cpp leave that script out."""
    config, tokenizer, settings = (
        json.loads((folder / f"{name}.json").read_bytes()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    values = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in range(len(vocabulary))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": settings["chat_template"],
    }
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        kind = gguf.GGMLQuantizationType["BF16" if tensor.ndim == 2 else "F32"]
        tensors[names.get_name(name, [".weight"])] = gguf.quantize(tensor.float().numpy(), kind), kind
    return write(path, values, tensors)
