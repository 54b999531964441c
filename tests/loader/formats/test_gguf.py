"""GGUF files that llama.cpp wrote, against the ids and logits that llama.cpp gave for them."""

import shutil
from dataclasses import replace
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
from qwlab.loader.weights import load_weights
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


def test_yarn_is_refused_for_a_file_with_llama_3s_scaling():
    with pytest.raises(qwlab.ConfigError, match="already stretched"):
        qwlab.plan(Config(model_path=str(FIXTURES / "llama.gguf"), device="cpu", yarn_factor=2))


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
    for columns in (range(512), range(64, 448) if name == "Q2_K" else range(96, 416)):
        got = Blocks(entry, form).decode(stored, range(64), columns).dequantize()[0]
        errors = (got - wanted[:, columns.start : columns.stop]).abs().amax(1) / wanted.abs().amax(1).clamp(min=1e-30)
        # fp16 rounds a scale and a zero by 2^-11 each. In row 2 the scale is lost beside the offset.
        assert errors[2] < 1e-3 and errors[[0, 1, *range(3, 64)]].max() < (3e-7 if exact else 2e-3)


def test_the_usual_types_stay_quantised_and_another_is_expanded_at_a_stated_cost(tmp_path, caplog):
    values, tensors = llama_cpp.read(MIXED)
    assert {kind.name for _, kind in tensors.values()} == {*BLOCK_TYPES, "F32"} - {"IQ4_NL"}
    first, second = load(MIXED, None, torch.bfloat16).blocks
    kept = (*second.mixer.qkv.parts, *first.mixer.inputs.parts, *first.mixer.out.parts, first.ffn.gate, first.ffn.down)
    assert all(isinstance(matrix, QuantWeight) for matrix in kept) and not caplog.messages
    assert (first.ffn.gate.bits, first.ffn.gate.group) == (first.ffn.up.bits, first.ffn.up.group)

    tensors["blk.1.attn_k.weight"] = (
        gguf.quantize(gguf.dequantize(*tensors["blk.1.attn_k.weight"]), TYPES.TQ2_0),
        TYPES.TQ2_0,
    )
    _, k, _ = (
        load(llama_cpp.write(tmp_path / "a.gguf", values, tensors), None, torch.bfloat16).blocks[1].mixer.qkv.parts
    )
    (line,) = caplog.messages
    assert k.dtype == torch.bfloat16 and "TQ2_0 are expanded to bfloat16: 4.22kB in the file take 32.8kB" in line


@pytest.mark.parametrize(("name", "bits"), [("Q4_K", 5), ("Q2_K", 4), ("Q3_K", 5), ("IQ4_NL", 4.5), ("IQ4_XS", 4.5)])
def test_the_small_types_take_no_more_memory_than_q4_k(name, bits):
    held = BLOCK_TYPES[name].form._replace(scale_dtype=torch.float16).allocate((16, 256), torch.device("cpu"))
    assert sum(tensor.nbytes for _, tensor in named_tensors(held)) * 8 == bits * 16 * 256


@pytest.mark.parametrize("kinds", [("iq4_xs", "q4_K"), ("q2_K", "q3_K"), ("iq4_xs", "iq4_xs")])
def test_gate_and_up_of_different_types_keep_their_values(tmp_path, kinds):
    """Rows of other tensors of those types stand in for the experts'."""
    values, tensors = llama_cpp.read(MIXED)
    donors = {
        "iq4_xs": "blk.1.attn_k",
        "q2_K": "blk.1.attn_q",
        "q3_K": "blk.0.attn_gate",
        "q4_K": "blk.0.ffn_gate_exps",
    }
    for matrix, kind in zip(("gate", "up"), kinds, strict=True):
        data, stored = tensors[f"{donors[kind]}.weight"]
        tensors[f"blk.1.ffn_{matrix}_exps.weight"] = np.resize(data, (4, 32, data.shape[-1])), stored
    ffn = load(llama_cpp.write(tmp_path / "a.gguf", values, tensors), None).blocks[1].ffn
    assert (ffn.gate.bits, ffn.gate.group, ffn.gate.coding) == (ffn.up.bits, ffn.up.group, ffn.up.coding)
    for matrix, ours in (("gate", ffn.gate), ("up", ffn.up)):
        wanted = torch.tensor(gguf.dequantize(*tensors[f"blk.1.ffn_{matrix}_exps.weight"]))
        torch.testing.assert_close(ours.dequantize(), wanted, rtol=0, atol=1e-6)


def test_the_mtp_head_is_the_checkpoints_and_drafts(tmp_path):
    paths, heads = (FIXTURES / "qwen35-draft.gguf", make_source(tmp_path, "qwen35-draft")), []
    for path in paths:
        metadata = read_metadata(path)
        metadata = replace(metadata, spec=replace(metadata.spec, draft_vocab_size=384))
        weights = load_weights(path, metadata, device=torch.device("cpu"), dtype=torch.float32, progress=False)
        heads.append(dict(named_tensors(weights.draft)))
    assert len(heads[0]) > 10
    torch.testing.assert_close(*heads, rtol=1e-5, atol=1e-6)
    replies = []
    for speculation in ("off", "mtp"):
        with engine_for(paths[0], speculation=speculation) as engine:
            replies.append(engine.complete(PROMPT, max_new_tokens=12, temperature=0, ignore_eos=True).tokens)
    assert replies[0] == replies[1] and any(step.drafts for step in engine.trace.steps)


def test_a_file_as_ollama_has_it_gives_what_llama_cpps_form_gives(tmp_path):
    values, tensors = llama_cpp.read(MIXED)
    values = {key: value for key, value in values.items() if not key.endswith(("recurrent_layers", "_interval"))}
    values |= {"qwen35moe.attention.head_count_kv": [0, 1], "qwen35moe.rope.dimension_sections": [3, 3, 2]}
    values |= {"qwen35moe.ssm.v_head_reordered": True, "tokenizer.ggml.eos_token_ids": [2, 77]}
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    for name in ("v.blk.0.attn_q.weight", "v.blk.0.attn_q.bias", "mtp.fc.weight", "mtp.layers.0.attn_q.weight"):
        tensors[name] = tensors["output_norm.weight"]
    path, recorded = llama_cpp.write(tmp_path / "sha256-0", values, tensors), np.load(MIXED.with_suffix(".npz"))
    with engine_for(path) as engine:
        ours = logprobs(engine, recorded["ids"].tolist())
    torch.testing.assert_close(ours, torch.tensor(recorded["logits"]).log_softmax(-1), rtol=0, atol=1e-4)
    assert 77 in read_metadata(path).stop_ids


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
