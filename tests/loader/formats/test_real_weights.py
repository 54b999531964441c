"""SmolLM2's trained weights: what QUANTIZE loses, and files from llama.cpp's quantiser against llama.cpp itself."""

from importlib.resources import files

import numpy as np
import pytest
import torch

from qwlab.lab.tiny import reference_model
from qwlab.text.tokenizer import Tokenizer

from . import llama_cpp
from .llama_cpp import gguf
from .record import TEXTS
from .test_gguf import engine_for, logprobs

TEXT = files("qwlab.lab") / "check_text.txt"


def test_int8_loses_under_one_percent_and_int4_less_than_q4_0(smollm2):
    ids, model = torch.tensor(Tokenizer(smollm2).encode(TEXT.read_text("utf-8"))[:384]), reference_model(smollm2)
    loss = {"bf16": model(ids[None], labels=ids[None], use_cache=False).loss.item()}
    kind = gguf.GGMLQuantizationType.Q4_0  # the package rounds as llama.cpp does; the embedding is even left exact
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    loss["Q4_0"] = model(ids[None], labels=ids[None], use_cache=False).loss.item()
    for quantize in ("int8", "int4"):
        with engine_for(smollm2, quantize=quantize) as engine:
            loss[quantize] = -engine.score(ids.tolist()).mean()
    assert 0 < abs(loss["int8"] - loss["bf16"]) < np.log(1.01)
    assert loss["bf16"] < loss["int4"] < loss["Q4_0"]


@pytest.fixture(scope="module")
def unquantised(smollm2, tmp_path_factory):
    return llama_cpp.convert_smollm2(smollm2, tmp_path_factory.mktemp("gguf") / "plain.gguf")


@llama_cpp.installed
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "Q4_0", "Q2_K"])
def test_the_usual_mixes_give_llama_cpps_probabilities(unquantised, tmp_path, caplog, kind):
    path = llama_cpp.quantize(unquantised, tmp_path / "model.gguf", kind)
    ids, logits = llama_cpp.logits(path, TEXT.read_text("utf-8")[:300])
    with engine_for(path) as engine:
        ours = logprobs(engine, ids.tolist())
    torch.testing.assert_close(ours, torch.tensor(logits).log_softmax(-1), rtol=0, atol=1e-3)
    assert "expanded" not in caplog.text
    path.unlink()


@llama_cpp.installed
def test_ids_and_perplexity_are_llama_cpps_and_chat_works(unquantised, smollm2, tmp_path):
    path = llama_cpp.quantize(unquantised, tmp_path / "model.gguf", "Q4_K_M")
    plain = llama_cpp.quantize(path, tmp_path / "plain.gguf", "F32")
    with engine_for(path) as engine:
        for text in (*TEXTS, TEXT.read_text("utf-8")):
            assert engine.tokenizer.encode(text) == llama_cpp.token_ids(path, text) == Tokenizer(smollm2).encode(text)
        ours = llama_cpp.our_perplexity(engine, TEXT, 256)
        reply = engine.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert ours == pytest.approx(llama_cpp.perplexity(plain, TEXT, 256), rel=1e-4)
    assert ours == pytest.approx(llama_cpp.perplexity(path, TEXT, 256), rel=0.02)  # it rounds activations to 8 bits
    assert "Paris" in reply.text and reply.finish_reason == "stop"
