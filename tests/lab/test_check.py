"""`qwlab check` passes what is sound, and names what was broken on purpose."""

import json
import shutil
from dataclasses import replace
from importlib.resources import files

import pytest
import torch

from qwlab import Config, InferenceEngine
from qwlab.lab import check
from qwlab.lab.check import run_check
from qwlab.lab.stored import MARKER
from qwlab.lab.tiny import make_tiny, read_tensors, reference_model, write_tensors
from qwlab.lab.tiny.gptq_writer import Gptq, quantize_checkpoint
from qwlab.ops import TORCH

ASYMMETRIC = Gptq(sym=False, targets="all")


def load(folder, **settings):
    return InferenceEngine(Config(env_file=False, model_path=folder, **{"device": "cpu"} | settings))


def figure(result, name):
    return next(each for each in result.figures if each.name == name)


def checked(folder, tokens=None, **settings):
    with load(folder, **settings) as engine:
        return run_check(engine, tokens=tokens)


def break_op(engine, monkeypatch, name, spoil):
    """Give the fast path an op that calls `spoil(result, *args)` after the right one."""

    def broken(*args, **kwargs):
        result = getattr(TORCH, name)(*args, **kwargs)
        spoil(result, *args)
        return result

    monkeypatch.setattr(engine.runtime.worker, "ops", replace(TORCH, name="broken", **{name: broken}))


@pytest.fixture
def brief(monkeypatch):
    """Fewer decoding steps, which are slow for real weights on a CPU."""
    monkeypatch.setattr(check, "REPLY_TOKENS", 2)
    for name in ("DECODE_STEPS", "BATCH_STEPS", "BATCH_ROWS"):
        monkeypatch.setattr(f"qwlab.lab.check.layers.{name}", 2 if name == "BATCH_ROWS" else 1)


@pytest.fixture
def short_text(brief, monkeypatch):
    """Sense is judged only on the whole of the bundled text, and its start is enough to tell nonsense by."""
    start = " ".join(check.bundled_text().split(" ")[:50])
    monkeypatch.setattr(check, "bundled_text", lambda: start)


@pytest.fixture
def rewritten(smollm2, tmp_path):
    def rewrite(tensors, gptq=None):
        folder = shutil.copytree(smollm2, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
        write_tensors(folder, tensors)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(config | ({"quantization_config": gptq.config()} if gptq else {}))
        )
        return folder

    yield rewrite
    shutil.rmtree(tmp_path / "model")


@pytest.fixture(scope="module")
def quantised(smollm2):
    return quantize_checkpoint(read_tensors(smollm2), ASYMMETRIC)


def test_real_weights_in_four_bits_pass_with_the_perplexity_of_transformers(brief, rewritten, quantised):
    from transformers import AutoTokenizer

    result = checked(folder := rewritten(quantised, ASYMMETRIC))
    assert result.passed and all(each.limit is not None for each in result.figures)
    text = files("qwlab.lab").joinpath("check_text.txt").read_text("utf-8").strip()
    ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = reference_model(folder)(ids, labels=ids).loss.exp().item()
    assert figure(result, "perplexity, fast path").value == pytest.approx(expected, rel=1e-3)


def test_a_wrong_zero_point_is_caught(short_text, rewritten, quantised):
    result = checked(rewritten(quantised, replace(ASYMMETRIC, v2=True)))
    assert "60 of 60 layers are off centre" in result.problems[0] and "nonsense" in result.problems[1]


def test_a_wrong_zero_point_in_one_layer_is_named(brief, rewritten, quantised):
    name = "model.layers.15.mlp.down_proj.qzeros"
    result = checked(rewritten(quantised | {name: quantised[name] - 0x11111111}, ASYMMETRIC), tokens=16)
    assert "1 of 60 layers are off centre, first in blocks.15.ffn" in result.problems[0]


def test_a_wrong_norm_offset_is_caught(short_text, rewritten, smollm2):
    tensors = {name: tensor - 1 if "norm" in name else tensor for name, tensor in read_tensors(smollm2).items()}
    assert "nonsense" in checked(rewritten(tensors)).problems[0]


def test_a_faulty_layer_of_real_weights_is_named(short_text, smollm2, monkeypatch):
    with load(smollm2) as engine:
        faulty = engine.model.blocks[17].mixer.weights
        break_op(engine, monkeypatch, "rotate_and_store", lambda q, _, weights, *__: weights is faulty and q.mul_(1.1))
        result = run_check(engine)
    sense = figure(result, "perplexity, plain torch")
    assert sense.value < sense.limit  # so the short text is no nonsense to sound weights
    assert "is blocks.17.mixer (attention), in prefill and decode and batch" in result.problems[0]
    assert [layer.name for layer in result.layers.layers if max(layer.errors.values()) > 1e-4] == ["blocks.17.mixer"]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("hybrid"), gptq=Gptq(), head_dim=32)
    (folder / MARKER).write_text("{}")
    return folder


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "spoil", "verdict"),
    [
        ("delta_step", lambda _, *args: args[5][: args[4].decodes].mul_(0.8), "blocks.0.mixer (delta), in decode and"),
        ("delta_step", lambda _, *args: args[5][1 : args[4].decodes].zero_(), "blocks.0.mixer (delta), in batch."),
        ("delta_scan", lambda _, *args: args[3].states.zero_(), "blocks.0.mixer (delta), in decode and"),
        ("attend", lambda out, *_: len(out) == 1 and out.fill_(torch.nan), "blocks.3.mixer (attention), in decode."),
        ("moe", lambda out, h, *_: len(out) > 20 and out.lerp_(h, 0.5), "blocks.0.ffn (experts), in prefill."),
        ("linear", lambda out, *_: out.shape[1] == 320 and out.mul_(0.7), "Suspect the head"),
    ],
)
def test_a_broken_op_is_traced_to_its_layer_and_phase(hybrid, monkeypatch, dtype, op, spoil, verdict):
    with load(hybrid, dtype=dtype) as engine:
        break_op(engine, monkeypatch, op, spoil)
        (problem,) = run_check(engine, tokens=64).problems
    assert verdict in problem


def test_routing_that_flips_for_a_few_tokens_is_not_blamed_on_the_layer(hybrid, monkeypatch):
    with load(hybrid, dtype="bfloat16") as engine:
        break_op(engine, monkeypatch, "moe", lambda out, h, *_: out[3::4].lerp_(h[3::4], 0.5))
        result = run_check(engine, tokens=64)
    assert figure(result, "KL from plain torch, prefill").value > 1e-4  # or nothing was changed
    assert all(each.passed for each in result.figures if "layer error" in each.name)


@pytest.mark.parametrize("family", ["qwen3_5", "glm4"])
@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 19}, {"max_num_seqs": 1, "max_sequence_length": 32}])
def test_a_sound_model_passes_under_tight_settings_and_is_left_as_it_was(tmp_path, family, settings):
    with load(make_tiny(tmp_path, family, tokenizer=False), **settings) as engine:
        before = engine.complete([1, 2, 3], temperature=0, max_new_tokens=8).tokens
        result = run_check(engine, tokens=100)
        assert engine.complete([1, 2, 3], temperature=0, max_new_tokens=8).tokens == before
    assert result.passed and "there is no tokenizer" in repr(result)
    assert list(result.layers.to_frame().columns) == ["layer", "kind", "prefill", "decode", "batch"]


def test_weights_that_are_not_finite_are_named(tmp_path):
    tensors = read_tensors(make_tiny(tmp_path, "llama"))
    tensors["model.layers.2.mlp.up_proj.weight"][0, 0] = torch.nan
    write_tensors(tmp_path, tensors)
    assert "first in blocks.2.ffn (dense)" in checked(tmp_path, tokens=32).problems[0]


@pytest.mark.kernels
def test_the_triton_kernels_pass(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr(check, "REPLY_TOKENS", 2)
        monkeypatch.setattr("qwlab.lab.check.layers.BATCH_STEPS", 1)
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    (make_tiny(tmp_path, gptq=Gptq(), head_dim=32, **layers) / MARKER).write_text("{}")
    tokens = 256 if torch.cuda.is_available() else 16
    result = checked(tmp_path, tokens, device="auto", kernels="triton", max_num_seqs=2, max_num_batched_tokens=256)
    assert result.passed, result
    assert "triton ops" in repr(result) and "the weights are random" in repr(result)
    assert all(figure(result, f"worst layer error, {phase}").value > 0 for phase in ("prefill", "decode", "batch"))
