"""Arguments as a notebook has them at hand."""

import os

import numpy as np
import pandas as pd
import pytest

from qwlab import RequestError
from tests.support.agents import make_agentic
from tests.support.engines import GREEDY, assert_greedy, ids, run_exact, user

SHORT = {"max_new_tokens": 3, **GREEDY}


def test_a_table_is_refused_and_its_column_or_records_run(start):
    engine, frame = start(), pd.DataFrame({"prompt": ["a", "bb", "ccc"]})
    with pytest.raises(RequestError, match="Pass a column"):
        engine.batch(frame, **SHORT)
    for prompts in (frame.prompt, frame.to_dict("records"), frame.prompt.to_numpy(), iter(frame.prompt)):
        assert [reply.prompt_tokens for reply in engine.batch(prompts, progress=False, **SHORT)] == [1, 2, 3]


def test_on_completion_hears_of_each_item_as_it_ends(start):
    engine, heard = start(), []
    items = [{"prompt": "a", "max_new_tokens": 9}, {"prompt": "b", "max_new_tokens": 1}, {"prompt": []}]
    replies = engine.batch(
        items, progress=False, on_completion=lambda *news: heard.append((*news, engine.status().running)), **GREEDY
    )
    assert heard == [(2, replies[2], 0), (1, replies[1], 1), (0, replies[0], 0)]


def test_a_prompt_with_no_new_tokens_is_read_and_cached(start, family, overlap):
    engine = start(family)
    reply = engine.complete(ids(200), max_new_tokens=0)
    assert (reply.tokens, reply.finish_reason) == ([], "length")
    assert run_exact(engine, ids(230)).cached_tokens == 192


def test_one_sequences_iterator_extends_another(start, overlap):
    engine = start()
    a, b = engine.create_sequence(ids(9)), engine.create_sequence(ids(9, 1))
    engine.extend(a, engine.generate(b, 3, **GREEDY))
    both = ids(9) + engine.complete(ids(9, 1), **SHORT).tokens
    assert_greedy(engine, both, list(engine.generate(a, 3, **GREEDY)))


def test_numpy_switches_and_iterators_of_messages(start):
    engine, messages = start(), [user("hello")]
    wanted = engine.chat(messages, thinking=True, prompt_logprobs=True, **SHORT)
    options = SHORT | {"ignore_eos": np.True_, "thinking": np.True_, "prompt_logprobs": np.True_}
    streamed = engine.stream(iter(messages), **options)
    list(streamed)
    batched = engine.batch([iter(messages)], progress=np.False_, **options)[0]
    for reply in (engine.chat(iter(messages), **options), streamed.completion, batched):
        assert (reply.tokens, len(reply.prompt_logprobs)) == (wanted.tokens, wanted.prompt_tokens - 1)
    with engine.eager(kernels=np.False_):
        assert engine.chat(messages, thinking=True, **SHORT).tokens == wanted.tokens


def test_an_iterator_among_the_options_serves_every_item(start, copy_of):
    engine, chats = start(make_agentic(copy_of())), [[user("a")], [user("b")]]
    tools = [{"type": "function", "function": {"name": "look"}}]
    stops = engine.batch(chats, logit_bias={7: 50}, stop_token_ids=iter([7]), progress=False, **SHORT)
    assert [reply.tokens for reply in stops] == [[7], [7]]
    prompts = [engine.tokenizer.apply_chat_template(chat, tools=tools) for chat in chats]
    assert [reply.prompt_ids for reply in engine.batch(chats, tools=iter(tools), progress=False, **SHORT)] == prompts
    got = engine.loglikelihood([(chat, [5]) for chat in chats], tools=iter(tools), progress=False)
    wanted = engine.loglikelihood([(prompt, [5]) for prompt in prompts], progress=False)
    assert [each.logprob for each in got] == pytest.approx([each.logprob for each in wanted], abs=1e-4)


def test_a_loaded_engine_needs_neither_its_folder_nor_the_working_directory(start, copy_of, tmp_path, monkeypatch):
    folder = copy_of()
    wanted = start(folder).chat([user("hello")], json_schema={"type": "boolean"}, temperature=0).tokens
    monkeypatch.chdir(folder.parent)
    engine = start(folder.relative_to(folder.parent))
    os.chdir("/")
    folder.rename(tmp_path / "moved")
    assert engine.chat([user("hello")], json_schema={"type": "boolean"}, temperature=0).tokens == wanted


def test_a_batch_too_large_for_the_seats_starts_its_longest_replies_first(start):
    engine, lengths = start(max_num_seqs=2), [2, 2, 2, 2, 8]
    items = [{"prompt": ids(3, seed), "max_new_tokens": new} for seed, new in enumerate(lengths)]
    assert [len(reply.tokens) for reply in engine.batch(items, progress=False, **GREEDY)] == lengths
    assert [step.rows for step in engine.trace.steps] == [2] * 8


@pytest.mark.parametrize("meant", ["thinking", "tools", "session_id", "reasoning_effort", "temperature"])
def test_a_slip_in_an_option_of_a_chat_is_told_what_was_meant(start, meant):
    engine, slip = start(), {meant[:-2] + meant[-1]: 1}
    for call in (engine.chat, engine.stream, lambda messages, **options: engine.batch([messages], **options)):
        with pytest.raises(RequestError, match=rf"did you mean {meant}\?"):
            call([user("hello")], **slip)


def test_generate_says_that_an_option_of_a_chat_needs_messages(start):
    engine = start()
    with pytest.raises(RequestError, match="thinking needs a list of messages"):
        engine.generate(engine.create_sequence(ids(9)), 1, thinking=True)
