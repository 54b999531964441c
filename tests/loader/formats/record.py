"""Write tests/fixtures/llama_cpp again, with llama.cpp's programs on the PATH and sentencepiece installed.

python -m tests.loader.formats.record LLAMA_CPP_SOURCE_FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from qwlab.lab.tiny import make_tiny, read_tensors, write_tensors

from . import llama_cpp
from .llama_cpp import FIXTURES

PROMPT = "The 2024 café isn't open, so we walk on."
TEXTS = [
    PROMPT,
    " leading space,  two spaces\tand\n\n\r\nlines  ",
    "I'LL pay 1234567.89 or 2024 for it",
    "cafe\u0301 cafe\u0301s, नमस्ते दुनिया, 社 🦙",
    "<|im_start|>user\n<think>so</think><|im_end|> we <|im_",
]
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "head_dim": 32, "num_attention_heads": 4, "intermediate_size": 64}
_HYBRID = {"full_attention_interval": 2, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE = {"rope_theta": 1e7, "rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
_EVERY_TYPE = {
    "attn_qkv": "q5_K",
    "attn_gate": "q3_K",
    "ssm_out": "q6_K",
    "attn_q": "q2_K",
    "attn_k": "iq4_xs",
    "attn_v": "q8_0",
    "ffn_gate_exps": "q4_K",
    "ffn_up_exps": "q6_K",
    "ffn_down_exps": "q5_1",
    "ffn_gate_shexp": "q4_0",
    "ffn_up_shexp": "q4_1",
    "ffn_down_shexp": "q5_0",
}
_UNQUANTISED = _HYBRID | {"hidden_size": 32, "intermediate_size": 32, "tie_word_embeddings": True}
_UNQUANTISED |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "rope_parameters": _ROPE}
_MIXED = _HYBRID | {"hidden_size": 256, "num_experts": 4, "moe_intermediate_size": 32, "rope_parameters": _ROPE}
_MIXED |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "shared_expert_intermediate_size": 32}
_NEXT = _UNQUANTISED | {
    "head_dim": 32,
    "num_experts": 4,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
_NEXT |= {"rope_parameters": {"rope_theta": 1e7, "rope_type": "default", "partial_rotary_factor": 0.25}}
# By file: the family, the split rule, the type, and the fields of config.json.
MODELS = {
    "qwen35moe": ("qwen3_5_moe", "qwen35", "Q4_K_M", _MIXED),
    "qwen35": ("qwen3_5", "qwen35", "F32", _UNQUANTISED),
    "qwen35-draft": ("qwen3_5", "qwen35", "F32", _UNQUANTISED | {"mtp_num_hidden_layers": 1}),
    "qwen3next": ("qwen3_next", "qwen2", "Q8_0", _NEXT),
    "qwen3": ("qwen3", "qwen2", "Q8_0", _SMALL | {"tie_word_embeddings": True}),
    "qwen3moe": ("qwen3_moe", "qwen2", "Q4_0", _SMALL | {"num_experts": 4, "moe_intermediate_size": 32}),
    "qwen2": ("qwen2", "qwen2", "Q4_0", _SMALL | {"head_dim": 16, "rope_parameters": _YARN}),
    "glm4": ("glm4", "glm4", "Q4_0", _SMALL | {"head_dim": 16}),
    "llama": ("llama", "llama-bpe", "Q4_0", _SMALL | {"rope_parameters": _LLAMA3, "attention_bias": True}),
    "llama-sentencepiece": ("llama", None, "Q4_0", _SMALL | {"head_dim": 16}),
}
JOINED = ("qwen35", "llama")  # stored with projections joined, which the llama.cpp that gave the logits predates
VOCABULARY = 384
# The converter knows split rules by a hash of a published vocabulary's output, so for ours it has to be told.
_CONVERT = """
import runpy, sys
source, rule = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda self, tokenizer: rule
if "--fuse-qkv" not in sys.argv:
    from conversion.qwen import Qwen3_5TextModel
    Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def make_source(folder, name):
    family, _, _, config = MODELS[name]
    make_tiny(folder, family, vocab_size=VOCABULARY, eos_token_id=2, **config)
    if config.get("mtp_num_hidden_layers"):  # transformers has no such head
        tensors, generator, hidden = read_tensors(folder), torch.Generator().manual_seed(1), config["hidden_size"]
        last = {name.partition("layers.1.")[2]: t.shape for name, t in tensors.items() if "layers.1." in name}
        shapes = {f"layers.0.{name}": shape for name, shape in last.items()} | {"fc.weight": (hidden, 2 * hidden)}
        shapes |= {f"{norm}.weight": (hidden,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        head = {f"mtp.{name}": 0.2 * torch.randn(shape, generator=generator) for name, shape in sorted(shapes.items())}
        write_tensors(folder, tensors | head)
    return folder


def train_tokenizer(folder, rule):
    """Merges are learnt across word boundaries, so that a wrong split rule gives other ids."""
    marks, texts = ["<|im_start|>", "<|im_end|>"], TEXTS[:4] * 3 + [PROMPT] * 3
    if rule is None:
        import sentencepiece

        (folder / "tokenizer.json").unlink()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_prefix=folder / "tokenizer", vocab_size=VOCABULARY, model_type="bpe",
            byte_fallback=True, control_symbols=marks, normalization_rule_name="identity", minloglevel=2,
        )  # fmt: skip
        return
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special, alphabet = ["<|endoftext|>", *marks, "<|user|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 8, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def record(source, name, folder):
    _, rule, kind, fields = MODELS[name]
    train_tokenizer(make_source(folder, name), rule)
    config = json.loads((folder / "config.json").read_bytes()) | fields  # transformers drops the attention interval
    (folder / "config.json").write_text(json.dumps(config | ({"bos_token_id": 0} if rule == "llama-bpe" else {})))
    options = ["--outtype", "f32", "--outfile", folder / "plain.gguf", "--model-name", name]
    options += ["--no-mtp"] if name in ("qwen35", "qwen35moe", "qwen3next") else []
    convert = [sys.executable, "-c", _CONVERT, source, rule, folder, *options]
    llama_cpp.run(*convert)
    types = [f"{tensor}.weight={kind}" for tensor, kind in _EVERY_TYPE.items()] if name == "qwen35moe" else []
    options = [word for override in types for word in ("--tensor-type", override)]
    model = llama_cpp.quantize(folder / "plain.gguf", FIXTURES / f"{name}.gguf", kind, *options)
    if name == "qwen2":
        llama_cpp.run("llama-gguf-split", "--split-max-tensors", 16, model, FIXTURES / "split")
    ids, logits = llama_cpp.logits(model, PROMPT + TEXTS[2])
    texts = {f"text{index}": llama_cpp.token_ids(model, text) for index, text in enumerate(TEXTS)}
    np.savez(FIXTURES / f"{name}.npz", ids=ids, logits=logits, **texts)
    if name in JOINED:
        llama_cpp.run(*convert, "--fuse-qkv")
        llama_cpp.quantize(folder / "plain.gguf", model, kind)


def make_seeing_source(folder):
    make_tiny(folder, "qwen3_5", images=True, **_UNQUANTISED)
    config = json.loads((folder / "config.json").read_bytes())
    config["text_config"]["full_attention_interval"] = 2
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def record_seeing(source, folder):
    """These need only the converter."""
    (FIXTURES / "images").mkdir(exist_ok=True)
    convert = [sys.executable, "-c", _CONVERT, source, "qwen35", make_seeing_source(folder), "--model-name", "seeing"]
    llama_cpp.run(*convert, "--outtype", "f32", "--no-mtp", "--outfile", FIXTURES / "images" / "qwen35.gguf")
    for kind in ("f32", "q8_0"):
        llama_cpp.run(*convert, "--mmproj", "--outtype", kind, "--outfile", FIXTURES / "images" / f"mmproj-{kind}.gguf")


if __name__ == "__main__":
    for name in sys.argv[2:] or [*MODELS, "images"]:
        with tempfile.TemporaryDirectory() as folder:
            if name == "images":
                record_seeing(sys.argv[1], Path(folder) / name)
            else:
                record(sys.argv[1], name, Path(folder) / name)
