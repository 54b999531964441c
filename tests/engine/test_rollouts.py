"""What a training loop asks of the engine: many samples of a prompt, adapters from memory, and set replies."""

import pickle

import peft
import pytest

from qwlab import CheckpointError, EngineError, RequestError, Steer
from tests.engine.test_adapters import run_as, train
from tests.support.engines import MINIATURE, ids, user

SAMPLED = {"max_new_tokens": 6, "temperature": 1.5, "ignore_eos": True}


def test_samples_read_the_prompt_once_differ_and_repeat(start, family, overlap):
    engine, prompt = start(family, max_num_seqs=4), ids(300)
    first = engine.sample(prompt, 6, seed=1, **SAMPLED)
    assert [reply.cached_tokens for reply in first] == [0] + [288] * 5
    assert all(reply.prompt_ids == prompt for reply in first)
    again, other, unseeded = (engine.sample(prompt, 6, seed=seed, **SAMPLED) for seed in (1, 2, None))
    assert [reply.tokens for reply in again] == [reply.tokens for reply in first]
    assert len({tuple(reply.tokens) for reply in first + other + unseeded}) == 18
    assert first[0].tokens == engine.complete(prompt, seed=1, **SAMPLED).tokens


def test_samples_that_cannot_be_drawn_raise(start):
    engine = start(dtype="float16")
    with pytest.raises(RequestError, match="n must be a whole number"):
        engine.sample("Hi", 0)
    with pytest.raises(EngineError, match="not finite"):
        engine.sample("Hi", 3, steer=Steer(0, [1] * 128, 1e9))


def test_the_template_gives_the_ids_that_chat_runs(start):
    engine, chat = start(MINIATURE), [user("Why?")]
    tokenizer = pickle.loads(pickle.dumps(engine.tokenizer))
    seen = []
    for options in ({}, {"thinking": True}):
        seen.append(engine.sample(chat, 2, max_new_tokens=1, **options)[1].prompt_ids)
        assert tokenizer.apply_chat_template(chat, **options) == seen[-1]
    assert seen[0] != seen[1]
    with pytest.raises(RequestError, match="tokenize does not shape the prompt"):
        tokenizer.apply_chat_template(chat, tokenize=False)


def test_an_adapter_is_copied_from_a_peft_model_and_replaced_as_it_trains(start, tmp_path):
    engine = start()
    model = train(tmp_path, engine.folder, target_modules=["q_proj", "down_proj"], use_rslora=True).model
    engine.add_adapter("policy", model)
    before = run_as(model, engine, "policy")
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data *= -3
    assert engine.complete(ids(21), adapter="policy", max_new_tokens=3, temperature=0).tokens == before.tokens
    assert (
        next(iter(engine.runtime.adapters.find("policy").pairs.values())).a.abs().max() < 0.1
    )  # not peft's own tensor
    engine.add_adapter("policy", model)
    after = run_as(model, engine, "policy")
    assert after.cached_tokens == 0 and after.logprobs != before.logprobs
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], use_dora=True))
    model.set_adapter("other")
    with pytest.raises(CheckpointError, match="PeftModel's config.*DoRA"):
        engine.add_adapter("policy", model)
    with pytest.raises(RequestError, match="a hub id or a PeftModel"):
        engine.add_adapter("policy", model.get_base_model())
