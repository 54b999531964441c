"""GGUF files that llama.cpp wrote, against the ids and logits that llama.cpp gave for them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import qwlab
from qwlab import Config, InferenceEngine
from qwlab.loader import reader
from qwlab.loader.checkpoint import TensorInfo
from qwlab.loader.formats.gguf.blocks import BLOCK_TYPES, Blocks
from qwlab.loader.metadata import read_metadata
from qwlab.ops.quant import QuantWeight
from qwlab.ops.weights import named_tensors
from tests.loader.test_weights import assert_same, reassemble

from . import llama_cpp
from .llama_cpp import FIXTURES, gguf
from .record import MODELS, PROMPT, TEXTS, make_source
from .test_quantize import load

MIXED = FIXTURES / "qwen35moe.gguf"
TYPES = gguf.GGMLQuantizationType


def engine_for(path, **settings):
    return InferenceEngine(Config(model_path=str(path), **{"device": "cpu"} | settings))


def logprobs(engine, ids):
    """The whole distribution after each of `ids`."""
    seen = []
    with engine.eager(), engine.model.blocks[-1].register_forward_hook(lambda module, args, h: seen.append(h.clone())):
        engine.complete(ids, max_new_tokens=1)
    return engine.model.logits(torch.cat(seen)[: len(ids)], qwlab.ops.TORCH).log_softmax(-1)


def whole(path, **options):
    ranks = options.pop("ranks", 1)
    slices = [load(path, None, rank=rank, ranks=ranks, **options) for rank in range(ranks)]
    return reassemble(read_metadata(path).spec, slices)


@pytest.mark.parametrize("name", MODELS)
def test_ids_and_probabilities_are_llama_cpps(name):
    recorded = np.load(FIXTURES / f"{name}.npz")
    with engine_for(FIXTURES / f"{name}.gguf") as engine:
        for index, text in enumerate(TEXTS):
            assert engine.tokenizer.encode(text) == recorded[f"text{index}"].tolist(), text
        assert all(engine.tokenizer.decode(engine.tokenizer.encode(text), True) == text for text in TEXTS[:4])
        ours = logprobs(engine, recorded["ids"].tolist())
    torch.testing.assert_close(ours, torch.tensor(recorded["logits"]).log_softmax(-1), rtol=0, atol=1e-4)


def test_a_loaded_tokenizer_needs_no_file(tmp_path):
    copy = Path(shutil.copy(MIXED, tmp_path))
    ours, original = (read_metadata(path).tokenizer(path) for path in (copy, MIXED))
    ours.load()
    copy.unlink()
    assert ours.encode(TEXTS[0]) == np.load(MIXED.with_suffix(".npz"))["text0"].tolist()
    assert ours.chat_templates == original.chat_templates != {}
    assert ours.eos_ids == original.eos_ids != ()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen35moe", "qwen3", "qwen3moe", "llama"])
def test_the_kernels_run_these_files(name):
    recorded = np.load(FIXTURES / f"{name}.npz")
    ids, wanted = recorded["ids"].tolist(), torch.tensor(recorded["logits"]).log_softmax(-1)
    with engine_for(FIXTURES / f"{name}.gguf", device="cuda", kernels="triton", max_num_seqs=2) as engine:
        errors = np.abs(engine.score(ids) - wanted[range(len(ids) - 1), ids[1:]].numpy())
    assert np.median(errors) < 0.03  # bf16 may flip a pick of an expert, which moves single tokens further


@llama_cpp.installed
@pytest.mark.parametrize("name", ["qwen35moe", "glm4"])
def test_the_installed_llama_cpp_agrees_with_the_record(name):
    ids, logits = llama_cpp.logits(FIXTURES / f"{name}.gguf", PROMPT + TEXTS[2])
    recorded = np.load(FIXTURES / f"{name}.npz")
    assert ids.tolist() == recorded["ids"].tolist() and np.abs(logits - recorded["logits"]).max() < 1e-4


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_unquantised_file_holds_the_checkpoint_that_it_was_made_from(tmp_path, ranks):
    """With two key and four value heads, so the converter has moved heads as well as changed norms and decay."""
    for rank in range(ranks):
        paths = FIXTURES / "qwen35.gguf", make_source(tmp_path, "qwen35")
        ours, source = (dict(named_tensors(load(path, None, rank=rank, ranks=ranks))) for path in paths)
        torch.testing.assert_close(ours, source, rtol=1e-5, atol=1e-6)


def test_llamas_rows_return_to_the_checkpoints_order(tmp_path):
    ours, source = whole(FIXTURES / "llama.gguf"), whole(make_source(tmp_path, "llama"))
    for name in (f"model.layers.1.self_attn.{kind}_proj.{part}" for kind in "qk" for part in ("weight", "bias")):
        assert (ours[name] - source[name]).norm() < 0.1 * source[name].norm()


@pytest.mark.parametrize("name", ["qwen35moe", "glm4", "llama"])
def test_two_ranks_and_small_pieces_change_nothing(monkeypatch, name):
    expected = whole(FIXTURES / f"{name}.gguf")
    monkeypatch.setattr(reader, "PIECE_BYTES", 2**19)
    if name == "qwen35moe":  # its experts are one group wide, so only its mixers can be split
        torch.testing.assert_close(whole(MIXED), expected, rtol=0, atol=0)
    else:
        torch.testing.assert_close(whole(FIXTURES / f"{name}.gguf", ranks=2), expected, rtol=0, atol=0)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_random_blocks_decode_as_the_gguf_package_decodes_them(name, exact):
    kind, (weights, size) = BLOCK_TYPES[name], gguf.GGML_QUANT_SIZES[TYPES[name]]
    random = np.random.default_rng(0)
    data = random.integers(256, size=(64, 512 // weights, size), dtype=np.uint8)
    factors = {"Q2_K": slice(-4, None), "Q3_K": slice(-2, None), "Q6_K": slice(-2, None)}
    factors = factors.get(name, slice(0, 4 if kind.form.zeros else 2))
    halves = random.normal(0, 1e-3, (*data.shape[:2], 1 + kind.form.zeros)).astype(np.float16)
    halves[0], halves[1, :, 0], halves[2, :, 0], halves[2, :, 1:] = 0, 0, 2**-24, 1
    data[..., factors] = halves.view(np.uint8)
    wanted = torch.tensor(gguf.dequantize(data.reshape(64, -1), TYPES[name]))

    entry, stored = TensorInfo(0, 0, data.size, name, (64, 512)), {"weight": torch.tensor(data).view(1, 64, -1)}
    assert torch.equal(Blocks(entry, None).decode(stored, range(64), range(512))[0], wanted)
    form = kind.form if exact else kind.form._replace(scale_dtype=torch.float16)
    for columns in (range(512), range(96, 416)):
        got = Blocks(entry, form).decode(stored, range(64), columns).dequantize()[0]
        errors = (got - wanted[:, columns.start : columns.stop]).abs().amax(1) / wanted.abs().amax(1).clamp(min=1e-30)
        # fp16 rounds a scale and a zero by 2^-11 each. In row 2 the scale is lost beside the offset.
        assert errors[2] < 1e-3 and errors[[0, 1, *range(3, 64)]].max() < (3e-7 if exact else 2e-3)


def test_the_usual_types_stay_quantised_and_another_is_expanded_at_a_stated_cost(caplog):
    assert {kind.name for _, kind in llama_cpp.read(MIXED)[1].values()} == {*BLOCK_TYPES, "IQ4_XS", "F32"}
    weights = load(MIXED, None, torch.bfloat16)
    first, second = weights.blocks
    q, k, v = second.mixer.qkv.parts
    kept = (
        q,
        v,
        *first.mixer.inputs.parts,
        *first.mixer.out.parts,
        first.ffn.gate,
        first.ffn.down,
        *weights.head.parts,
    )
    assert all(isinstance(matrix, QuantWeight) for matrix in kept) and k.dtype == torch.bfloat16
    assert (first.ffn.gate.bits, first.ffn.gate.group) == (first.ffn.up.bits, first.ffn.up.group)
    (line,) = caplog.messages
    assert "IQ4_XS are expanded to bfloat16: 8.70kB in the file take 32.8kB in memory" in line


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen35moe", "qwen35", "qwen2"])
def test_the_plan_counts_the_bytes_held(name, dtype, quantize):
    path = FIXTURES / f"{name}.gguf"
    held = {
        tensor.data_ptr(): tensor.nbytes for _, tensor in named_tensors(load(path, quantize, getattr(torch, dtype)))
    }
    plan = qwlab.plan(Config(model_path=str(path), dtype=dtype, quantize=quantize or "none"))
    assert plan.parts["weights"] == sum(held.values())


@pytest.mark.parametrize("part", [1, 2])
def test_a_split_file_loads_by_any_of_its_parts(part):
    parts = sorted(FIXTURES.glob("split-*.gguf"))
    assert_same(load(parts[part - 1], None), load(FIXTURES / "qwen2.gguf", None))


def test_joined_experts_a_draft_block_and_a_quantised_embedding_and_head(tmp_path):
    values, tensors = llama_cpp.read(MIXED)
    for name in ("token_embd.weight", "output.weight", *(f"blk.{block}.ffn_up_exps.weight" for block in (0, 1))):
        kind = TYPES.Q4_0 if "exps" in name else TYPES.Q8_0
        tensors[name] = gguf.quantize(gguf.dequantize(*tensors[name]), kind), kind
        tensors[name.replace("_up_", "_gate_")] = tensors[name][0][::-1].copy(), kind
    expected = load(llama_cpp.write(tmp_path / "apart.gguf", values, tensors), None)
    assert np.array_equal(expected.embedding, gguf.dequantize(*tensors["token_embd.weight"]))
    assert np.array_equal(expected.head.parts[0].dequantize(), gguf.dequantize(*tensors["output.weight"]))

    for block in (0, 1):
        halves = [tensors.pop(f"blk.{block}.ffn_{kind}_exps.weight")[0] for kind in ("gate", "up")]
        tensors[f"blk.{block}.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1), TYPES.Q4_0
    tensors["blk.2.nextn.enorm.weight"] = tensors["blk.2.attn_norm.weight"] = tensors["output_norm.weight"]
    values |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    assert_same(load(llama_cpp.write(tmp_path / "joined.gguf", values, tensors), None), expected)


def test_chat_uses_the_files_template_stop_ids_and_sampling(tmp_path):
    values, tensors = llama_cpp.read(FIXTURES / "glm4.gguf")
    values |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 1}
    path = llama_cpp.write(tmp_path / "sha256-without-a-suffix", values, tensors)
    metadata, tokens = read_metadata(path), values["tokenizer.ggml.tokens"]
    assert {tokens[token] for token in metadata.stop_ids} == {"<|endoftext|>", "<|im_end|>", "<|user|>"}
    assert metadata.generation == {"temperature": 0.6, "top_k": 1}
    with engine_for(path) as engine:
        path.unlink()  # all that is needed has been read
        reply = engine.chat([{"role": "user", "content": "we walk"}], max_new_tokens=6)
        prompt = "<|im_start|>user\nwe walk<|im_end|>\n<|im_start|>assistant\n"
        assert reply.tokens == engine.complete(prompt, max_new_tokens=6, temperature=0).tokens
        assert engine.tokenizer.decode([len(tokens) - 1]) == ""  # padding that the converter added


def test_a_file_without_a_vocabulary_runs_on_ids(tmp_path):
    values, tensors = llama_cpp.read(FIXTURES / "qwen3.gguf")
    values = {key: value for key, value in values.items() if not key.startswith("tokenizer.")}
    with engine_for(llama_cpp.write(tmp_path / "bare.gguf", values, tensors)) as engine:
        assert len(engine.complete([1, 2], max_new_tokens=3).tokens) == 3
        with pytest.raises(qwlab.QwlabError, match="Pass token ids"):
            engine.complete("text")
