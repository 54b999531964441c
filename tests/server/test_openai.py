"""OpenAI's own client against real models. The engine's Python API and transformers say what is right."""

import json

import numpy as np
import openai
import pydantic
import pytest

from qwlab.lab.bench import parse_case
from qwlab.lab.serving_bench import time_serving
from tests.server.helpers import client_of, metric, tool
from tests.support.engines import assert_idle, ids, open_engine, true_logprobs, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
QUESTION = [user("What is the capital of France?")]


def serving(folder, **settings):
    with open_engine(folder, overlap=True, max_num_seqs=4, max_sequence_length=1024, **settings) as engine:
        with engine.serve(port=0, model_name="org/small") as server, client_of(server.base_url) as client:
            yield engine, client
        assert_idle(engine)


@pytest.fixture(scope="module")
def small(smollm2):
    yield from serving(smollm2)


@pytest.fixture(scope="module")
def tiny(folder):
    yield from serving(folder, max_num_batched_tokens=128)


def test_a_chat_whole_and_streamed(small):
    engine, client = small
    asked = {"model": "org/small", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(messages=QUESTION, max_tokens=20, **asked)
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")
    right = engine.chat(QUESTION, temperature=0, logprobs=2)
    np.testing.assert_allclose([each.logprob for each in choice.logprobs.content], right.logprobs, atol=1e-4)
    assert bytes(byte for each in choice.logprobs.content[:-1] for byte in each.bytes).decode() == right.text
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * len(right.tokens)

    parts = [user([{"type": "text", "text": "What is the capital"}, {"type": "text", "text": " of France?"}])]
    asked |= {"max_completion_tokens": 20, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(messages=parts, **asked) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == right.text
    assert [each.token for each in streamed.choices[0].logprobs.content] == [e.token for e in choice.logprobs.content]
    assert (streamed.usage.prompt_tokens, streamed.usage.completion_tokens) == (right.prompt_tokens, len(right.tokens))
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    assert streamed.usage.prompt_tokens_details.cached_tokens == (right.prompt_tokens - 1) // 16 * 16


def test_a_completion_with_echo_and_a_stop(small):
    asked = {"model": "", "prompt": "Café: 1, 2, 3,", "temperature": 0, "stop": " 5", "echo": True, "logprobs": 1}
    (choice,) = small[1].completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == ("Café: 1, 2, 3, 4,", "stop")
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert f"{choice.text} 5".startswith(token, offset)


def test_the_client_parses_a_structured_reply(small):
    class Capital(pydantic.BaseModel):
        city: str
        coastal: bool

    chats = small[1].chat.completions
    reply = chats.parse(model="", messages=QUESTION, response_format=Capital, temperature=0, max_tokens=30)
    assert reply.choices[0].message.parsed.city == "Paris"


def test_models_are_listed_and_others_refused(tiny):
    _, client = tiny
    assert [model.id for model in client.models.list()] == ["org/small"]
    assert client.models.retrieve("org/small").max_model_len == 1024
    assert client.completions.create(model="small", prompt="Hi", max_tokens=1).model == "org/small"
    with pytest.raises(openai.NotFoundError, match="Ask for 'org/small'"):
        client.completions.create(model="large", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="longest sequence") as refused:
        client.completions.create(model="", prompt=[1] * 1024)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize("new", [0, 2])
def test_echoed_logprobs_are_those_of_transformers(tiny, folder, new):
    prompts = [ids(300), ids(17, 1), ids(1, 2)]
    asked = {"echo": True, "logprobs": 3, "max_tokens": new, "extra_body": {"return_token_ids": True}}
    choices = tiny[1].completions.create(model="", prompt=prompts, temperature=0, **asked).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens, table = prompt + choice.token_ids, choice.logprobs
        assert len(table.tokens) == len(prompt) + new and table.token_logprobs[0] is table.top_logprobs[0] is None
        rows = true_logprobs(folder, tokens), tokens[1:], table.token_logprobs[1:], table.top_logprobs[1:]
        for truth, token, value, top in zip(*rows, strict=False):
            assert value == pytest.approx(truth[token], abs=1e-4)
            assert sorted(top.values())[-3:] == pytest.approx(np.sort(truth)[-3:], abs=1e-4)


@pytest.mark.parametrize(
    "option",
    [
        {"seed": 2},
        {"temperature": 0.3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.5},
        {"presence_penalty": -20},
        {"frequency_penalty": -20},
        {"repetition_penalty": 0.05},
        {"logit_bias": {"65": 100}},
    ],
    ids=lambda option: min(option),
)
def test_an_option_means_what_it_does_in_python(tiny, option):
    engine, client = tiny
    base = {"temperature": 1, "seed": 1}
    body = base | option | {"return_token_ids": True}
    (choice,) = client.completions.create(model="", prompt=ids(30), max_tokens=8, extra_body=body).choices
    assert choice.token_ids == engine.complete(ids(30), max_new_tokens=8, **base | option).tokens
    assert choice.token_ids != engine.complete(ids(30), max_new_tokens=8, **base).tokens


def test_n_choices_differ_repeat_with_a_seed_and_count_their_prompt_once(tiny):
    asked = {"model": "", "prompt": [ids(20), ids(30, 1)], "n": 3, "seed": 5, "temperature": 1, "max_tokens": 4}
    first, again = (tiny[1].completions.create(**asked, extra_body={"return_token_ids": True}) for _ in range(2))
    assert [choice.index for choice in first.choices] == list(range(6))
    assert len({tuple(choice.token_ids) for choice in first.choices}) == 6 and first.choices == again.choices
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (50, 24)


def test_a_session_keeps_its_last_turn(serve):
    served = serve()
    served.worker.say("Hello.", "Bye.")
    chats, session = served.client.chat.completions, {"model": "", "extra_body": {"session_id": "a"}}
    first = chats.create(messages=QUESTION, **session)
    second = chats.create(messages=[*QUESTION, first.choices[0].message, user("More")], **session)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert metric(served.port, "generated_tokens_total") == 12
    assert metric(served.port, "first_token_seconds_count") == 2


def test_a_schema_holds_after_thinking_whatever_the_model_would_say(served):
    schema = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
    asked = {"model": "", "messages": QUESTION, "n": 2, "extra_body": {"enable_thinking": True, "thinking_budget": 4}}
    asked["response_format"] = {"type": "json_schema", "json_schema": {"name": "number", "schema": schema}}
    served.worker.say(*["plan and plan and never stop"] * 2)
    choices = served.client.chat.completions.create(**asked).choices
    assert [(each.message.reasoning_content, each.finish_reason) for each in choices] == [("plan", "stop")] * 2
    assert all(json.loads(each.message.content) in ({"n": 1}, {"n": 2}) for each in choices)

    served.worker.say('{"a": 1} and more')
    reply = served.client.chat.completions.create(model="", messages=QUESTION, response_format={"type": "json_object"})
    assert reply.choices[0].message.content == '{"a": 1}'

    schema["properties"] = {"n": {"type": "numeral"}}
    with pytest.raises(openai.BadRequestError, match="numeral"):
        served.client.chat.completions.create(**asked, stream=True)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "light"}}])
def test_tool_choice_forces_a_call(served, choice):
    served.worker.say("I would rather not.")
    tools = [tool("light", on="boolean"), *[tool("other")] * (choice != "required")]
    reply = served.client.chat.completions.create(model="", messages=QUESTION, tools=tools, tool_choice=choice)
    assert reply.choices[0].finish_reason == "tool_calls"
    for call in reply.choices[0].message.tool_calls:
        assert call.function.name == "light" and json.loads(call.function.arguments) in ({"on": True}, {"on": False})


def test_the_serving_benchmark_gives_both_sides_the_same_prompts(served):
    (row,) = time_serving(served.engine, [parse_case("3x40+20")], 1)
    alone, through_the_server = served.worker.prompts[6:9], served.worker.prompts[9:]
    assert sorted(alone) == sorted(through_the_server) and len(served.engine.tokenizer.encode(alone[0])) == 40
    assert row["share"] == pytest.approx(row["served_tokens_per_s"] / row["engine_tokens_per_s"], abs=1e-3)
