"""What a training loop asks of the engine: many samples of a prompt, adapters from memory, and set replies."""

import pickle
import re
import shutil

import peft
import pytest
import torch
from transformers import AutoTokenizer

from qwlab import CheckpointError, EngineError, RequestError, Steer
from qwlab.engine.drafts import Drafter
from qwlab.lab.tiny import TURN_END
from tests.engine.test_adapters import run_as, train
from tests.server.helpers import anthropic_of, client_of
from tests.support.engines import MINIATURE, ids, reference, user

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
    with pytest.raises(RequestError, match="folder, hub id or PeftModel"):
        engine.add_adapter("policy", model.get_base_model())


@pytest.mark.parametrize("least", [0, 1, 2, 5])
def test_min_new_tokens_holds_off_stop_ids_as_in_transformers(start, overlap, least):
    engine, prompt = start(), ids(9)
    reply = engine.complete(prompt, temperature=0, min_new_tokens=least, logit_bias={TURN_END: 50})
    options = {"min_new_tokens": least, "max_new_tokens": 9, "sequence_bias": {(TURN_END,): 50.0}, "do_sample": False}
    theirs = reference(engine.folder).generate(torch.tensor([prompt]), **options)[0, 9:].tolist()
    assert reply.tokens == theirs and (len(theirs), reply.finish_reason) == (least + 1, "stop")


@pytest.mark.parametrize("least", [3, 4, 12])
def test_drafts_do_not_carry_a_reply_past_min_new_tokens(start, overlap, least, monkeypatch):
    monkeypatch.setattr(Drafter, "propose", lambda *_: [7, 7, 7])
    engine = start(speculation="ngram")
    engine.runtime.drafting = "always"
    reply = engine.complete(ids(9), temperature=0, min_new_tokens=least, logit_bias={TURN_END: 90, 7: 50})
    assert reply.tokens == [7] * least + [TURN_END]
    assert least < 12 or any(step.new_tokens == 4 for step in engine.trace.steps)


def test_replies_keep_to_choices_or_a_regex(start, overlap):
    engine, choices = start(), ["yes", "yes, but", 'say "社"\n', "a/b\\"]
    assert {reply.text for reply in engine.sample("Well?", 40, choices=choices, temperature=50, seed=0)} == set(choices)
    for regex in (r"\d{2,4}/(ab|é)\n?", "^[A-D]$", r"(?i)x\.[a-c]", re.compile("a b")):
        for reply in engine.sample([user("Go")], 5, regex=regex, temperature=2, seed=0):
            assert re.fullmatch(regex, reply.text) and reply.finish_reason == "stop"
    eager = {"logit_bias": {TURN_END: 50}, "min_new_tokens": 4}
    assert [len(engine.complete("a", regex=regex, **eager).text) for regex in ("a+", "a{1,2}")] == [4, 2]


def test_a_choice_comes_after_the_thinking(start):
    reply = start(MINIATURE).chat([user("Why?")], thinking=True, thinking_budget=5, choices=["A", "B"], temperature=0)
    assert reply.reasoning and reply.text in ("A", "B")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"choices": "AB"}, "choices must be a list of strings"),
        ({"choices": []}, "choices must be a list of strings"),
        ({"choices": ["A", 1]}, "choices must be a list of strings"),
        ({"choices": ["A"], "regex": "A"}, "Give choices or regex, not both"),
        ({"choices": ["A"], "ignore_eos": True}, "no ignore_eos"),
        ({"regex": "(a"}, "regex.* cannot be enforced"),
        ({"regex": r"(a)\1"}, "regex.* cannot be enforced"),
        ({"regex": re.compile("a", re.I)}, "any flags inside it"),
        ({"regex": "a" * 2**18}, "up to 131,072 characters"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "more than max_new_tokens"),
        ({"continue_final_message": True}, "needs a list of messages"),
    ],
)
def test_a_form_that_cannot_be_kept_is_refused(start, options, message):
    with pytest.raises(RequestError, match=message):
        start().complete("Hi", **options)


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def test_a_final_message_is_continued_as_transformers_renders_it(start):
    engine, chat = start(MINIATURE), [user("What does it do?"), assistant("Return the")]
    reply = engine.chat(chat, continue_final_message=True, max_new_tokens=6, temperature=0)
    theirs = AutoTokenizer.from_pretrained(MINIATURE).apply_chat_template(chat, continue_final_message=True)
    assert reply.prompt_ids == theirs["input_ids"] and chat[1] == assistant("Return the")
    assert reply.text == engine.complete(reply.prompt_ids, max_new_tokens=6, temperature=0).text
    assert reply.text.startswith(" ")
    for begun in (assistant("<think>\nLet me"), assistant("", reasoning_content="Let me")):
        reply = engine.chat([chat[0], begun], continue_final_message=True, max_new_tokens=3, temperature=0)
        assert engine.tokenizer.decode(reply.prompt_ids).endswith("assistant\n<think>\nLet me")
        assert reply.reasoning and not reply.text


def test_qwens_template_continues_an_answer_or_a_thought(start, real_configs, tmp_path):
    folder = shutil.copytree(MINIATURE, tmp_path / "model")
    shutil.copy(real_configs / "Qwen3.5-35B-A3B" / "chat_template.jinja", folder)
    ours, chat = start(folder).tokenizer, [user("Why?"), assistant("Because", reasoning_content="Hm.")]
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, continue_final_message=True, tokenize=False
    )
    assert ours.apply_chat_template(chat, continue_final_message=True) == ours.encode(theirs)
    thought = ours.apply_chat_template([chat[0], chat[1] | {"content": ""}], continue_final_message=True)
    assert ours.decode(thought) == theirs.partition("\n</think>")[0]


def test_the_server_takes_the_options(start):
    engine, chat = start(MINIATURE), [user("What does it do?"), assistant("Return the")]
    wanted = engine.chat(chat, continue_final_message=True, max_new_tokens=6, temperature=0).text
    with engine.serve(port=0) as server, client_of(server.base_url) as client, anthropic_of(server.url) as claude:

        def ask(messages=chat[:1], **fields):
            options = {"model": "", "max_tokens": 6, "temperature": 0, "extra_body": fields}
            return client.chat.completions.create(messages=messages, **options).choices[0].message.content

        assert ask(chat, continue_final_message=True, add_generation_prompt=False) == wanted
        reply = claude.messages.create(model="", messages=chat, max_tokens=6, extra_body={"temperature": 0})
        assert reply.content[0].text == wanted
        assert ask(choices=["xx"]) == ask(guided_choice=["xx"]) == ask(regex="x{2}") == ask(guided_regex="x{2}") == "xx"
        eager = {"logit_bias": dict.fromkeys(map(str, engine.runtime.defaults.stop_ids), 100)}
        assert not ask(**eager) and ask(min_new_tokens=3, **eager) == ask(min_tokens=3, **eager) != ""
