"""OpenAI's and Anthropic's own clients, and pydantic-ai, through the three chat APIs. Replies are mostly scripted."""

import asyncio
import json
import threading

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from qwlab.server import app, choices
from tests.server.helpers import (
    MESSAGES,
    RESPONSES,
    anthropic_of,
    ask,
    call,
    client_of,
    named_events,
    send,
    tool,
    until,
)
from tests.support.engines import open_engine, user

WEATHER = tool("weather", city="string", days="integer")["function"]
FOR_CHAT = [{"type": "function", "function": WEATHER}]
FOR_RESPONSES = [{"type": "function", **WEATHER, "strict": False}]
FOR_MESSAGES = [{"name": "weather", "input_schema": WEATHER["parameters"]}]
ARGUMENTS = {"city": "007", "days": 2}
CALLS = f"Look it up.\n</think>\n\nOne moment.\n\n{call('weather', **ARGUMENTS)}\n{call('weather', city='é', days=1)}"
ANSWER = "Clear.\n</think>\n\nIt is dry."


def chat_turn(served, history, stream):
    """One turn of a tool loop: (reasoning, text, arguments, tokens in, tokens out). The history gets the results."""
    asked = {"model": "", "messages": [{"role": "system", "content": "Be brief."}, *history], "tools": FOR_CHAT}
    if stream:
        with served.client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = served.client.chat.completions.create(**asked)
    said, usage = reply.choices[0].message, reply.usage
    history += [said, *({"role": "tool", "tool_call_id": each.id, "content": "dry"} for each in said.tool_calls or ())]
    arguments = [json.loads(each.function.arguments) for each in said.tool_calls or ()]
    return said.reasoning_content, said.content, arguments, usage.prompt_tokens, usage.completion_tokens


def responses_turn(served, history, stream):
    asked = {"model": "", "instructions": "Be brief.", "input": history, "tools": FOR_RESPONSES, "store": False}
    if stream:
        with served.client.responses.stream(**asked) as events:
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            reply = events.get_final_response()
        assert "".join(deltas) == reply.output_text
    else:
        reply = served.client.responses.create(**asked)
    made, thought = [item for item in reply.output if item.type == "function_call"], reply.output[0].content[0].text
    history += [*reply.output, *({"type": "function_call_output", "call_id": c.call_id, "output": "dry"} for c in made)]
    assert reply.status == "completed" and reply.usage.output_tokens_details.reasoning_tokens == len(thought) + 2
    arguments = [json.loads(each.arguments) for each in made]
    return thought, reply.output_text, arguments, reply.usage.input_tokens, reply.usage.output_tokens


def messages_turn(served, history, stream):
    asked = {"model": "", "system": "Be brief.", "messages": history, "tools": FOR_MESSAGES}
    counted = served.claude.messages.count_tokens(**asked).input_tokens
    if stream:
        with served.claude.messages.stream(**asked, max_tokens=999) as events:
            reply = events.get_final_message()
    else:
        reply = served.claude.messages.create(**asked, max_tokens=999)
    thought, text, *made = reply.content
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "dry"} for each in made]
    history += [{"role": "assistant", "content": reply.content}, user(results)]
    assert reply.stop_reason == ("tool_use" if made else "end_turn")
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    return thought.thinking, text.text, [each.input for each in made], counted, reply.usage.output_tokens


def test_a_tool_loop_is_the_same_through_every_api_whole_and_streamed(agentic):
    outcomes = []
    for turn in chat_turn, responses_turn, messages_turn:
        for stream in False, True:
            agentic.worker.say(CALLS, ANSWER)
            history = [user("Is it raining?")]
            outcomes.append([turn(agentic, history, stream) for _ in range(2)])
    first, second = outcomes[0]
    assert first[:3] == ("Look it up.", "One moment.", [ARGUMENTS, {"city": "é", "days": 1}])
    assert second[:3] == ("Clear.", "It is dry.", []) and outcomes == outcomes[:1] * 6
    prompts = agentic.worker.prompt_ids
    assert prompts == prompts[:2] * 6 and agentic.worker.prompts[1].startswith(agentic.worker.prompts[0] + CALLS)


def test_a_real_model_gives_the_same_tokens_through_every_api(smollm2):
    system, question = "Answer in one sentence.", [user("What is the capital of France?")]
    chat = [{"role": "system", "content": system}, *question]
    with open_engine(smollm2, max_num_seqs=2, max_sequence_length=256) as engine, engine.serve(port=0) as server:
        right, greedy = engine.chat(chat, temperature=0), {"model": "", "extra_body": {"temperature": 0}}
        with client_of(server.base_url) as client, anthropic_of(server.url) as claude:
            one = client.chat.completions.create(messages=chat, **greedy)
            two = client.responses.create(instructions=system, input=question[0]["content"], **greedy)
            three = claude.messages.create(system=system, messages=question, max_tokens=99, **greedy)
    assert "Paris" in right.text == one.choices[0].message.content == two.output_text == three.content[0].text
    assert len(right.tokens) == one.usage.completion_tokens == two.usage.output_tokens == three.usage.output_tokens
    assert (
        right.prompt_tokens == two.usage.input_tokens == three.usage.input_tokens + three.usage.cache_read_input_tokens
    )


@pytest.mark.parametrize("limit", [3, 999])
def test_every_event_has_the_shape_that_the_clients_declare(agentic, limit):
    """The clients themselves do not validate what they get."""
    for path, body, whole, event in [
        (RESPONSES, {"input": "Hi", "tools": FOR_RESPONSES, "max_output_tokens": limit}, Response, ResponseStreamEvent),
        (
            MESSAGES,
            {"messages": [user("Hi")], "tools": FOR_MESSAGES, "max_tokens": limit},
            Message,
            RawMessageStreamEvent,
        ),
    ]:
        agentic.worker.say(CALLS, CALLS)
        whole.model_validate_json(ask(agentic.port, path, body).text)
        events = named_events(ask(agentic.port, path, body | {"stream": True}).text)
        pydantic.TypeAdapter(list[event]).validate_python(events)
        if path == RESPONSES:
            assert [each["sequence_number"] for each in events] == list(range(len(events)))
            assert events[-1]["type"] == ("response.incomplete" if limit == 3 else "response.completed")
        else:
            assert events[-2]["delta"]["stop_reason"] == ("max_tokens" if limit == 3 else "tool_use")


def test_anthropics_options_mean_what_they_say(agentic):
    def reply(said, **options):
        agentic.worker.say(said)
        asked = {"model": "", "max_tokens": 999, "messages": [user("Hi")], "thinking": {"type": "disabled"}}
        return agentic.claude.messages.create(**asked | options)

    stopped = reply("one END two", stop_sequences=["FIN", "END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("one ", "stop_sequence", "END")
    assert reply("abcdefgh", thinking={"type": "enabled", "budget_tokens": 3}).content[0].thinking == "abc"
    schema = {"type": "json_schema", "schema": {"const": 7}}
    assert reply("no", output_config={"format": schema}).content[0].text == "7"
    twice = f"{call('weather', **ARGUMENTS)}\n" * 2
    for choice in {"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}:
        assert [block.input for block in reply(twice, tools=FOR_MESSAGES, tool_choice=choice).content] == [ARGUMENTS]
    assert reply(twice, tools=FOR_MESSAGES, tool_choice={"type": "none"}).content[0].type == "text"
    assert reply("ue.", messages=[user("Hi"), {"role": "assistant", "content": "It is bl"}]).content[0].text == "ue."
    assert agentic.worker.prompts[-1].endswith("It is bl")
    assert reply("a" * 200, messages=[user("x" * 3950)]).stop_reason == "model_context_window_exceeded"
    assert [model.max_input_tokens for model in agentic.claude.models.list()] == [4096]


TEXT_BLOCK = {"type": "text", "text": "No such city."}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Dry."}}


@pytest.mark.parametrize(
    ("result", "read"),
    [
        ({"is_error": True, "content": "No such city."}, "Error: No such city."),
        ({"is_error": True, "content": [TEXT_BLOCK]}, "Error: No such city."),
        ({"is_error": True, "content": [{"type": "text", "text": "KeyError"}]}, "KeyError"),
        ({"content": [DOCUMENT, TEXT_BLOCK]}, "Dry.\n\nNo such city."),
        ({"content": [DOCUMENT | {"title": "Oslo"}, TEXT_BLOCK]}, "Oslo\n\nDry.\n\nNo such city."),
    ],
)
def test_anthropics_results_reach_the_model_with_their_errors_and_documents(served, result, read):
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]}
    messages = [user("Hi"), called, user([{"type": "tool_result", "tool_use_id": "1", **result}])]
    served.claude.messages.create(model="", max_tokens=1, messages=messages)
    assert f"tool\n{read}<|im_end|>" in served.worker.prompts[-1]


def test_a_block_of_anthropics_own_tools_leaves_the_text_of_its_turn_as_it_was(served):
    searched = {"role": "assistant", "content": [TEXT_BLOCK, {"type": "server_tool_use", "name": "web_search"}]}
    served.claude.messages.create(model="", max_tokens=1, messages=[user("Hi"), searched, user("Why?")])
    assert "assistant\nNo such city.[server_tool_use: left out, not text]<|im_end|>" in served.worker.prompts[-1]


def test_the_options_of_responses_mean_what_they_say(agentic):
    class Number(pydantic.BaseModel):
        n: int

    asked = {"model": "", "input": "Hi", "reasoning": {"effort": "none"}}
    agentic.worker.say('{"n": 7} and more', f"{call('weather', **ARGUMENTS)}\n" * 2)
    assert agentic.client.responses.parse(**asked, text_format=Number).output_parsed == Number(n=7)
    forced = {"tools": FOR_RESPONSES, "tool_choice": {"type": "function", "name": "weather"}}
    assert [item.type for item in agentic.client.responses.create(**asked, **forced).output] == ["function_call"]


def test_each_client_gets_its_own_errors_and_sends_its_own_key(serve):
    served = serve(api_key="secret")
    hello = {"model": "", "max_tokens": 2, "messages": [user("Hi")]}
    assert served.claude.messages.create(**hello).usage.output_tokens == 2
    with anthropic_of(served.server.url, "wrong") as stranger, pytest.raises(anthropic.AuthenticationError) as refused:
        stranger.messages.count_tokens(model="", messages=[user("Hi")])
    assert refused.value.body["error"]["type"] == "authentication_error"
    picture = [user([{"type": "image", "source": {}}])]
    for options, error, kind, cause in [
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error", "not loaded"),
        ({"messages": [user("x" * 5000)]}, anthropic.BadRequestError, "invalid_request_error", "prompt is too long"),
        ({"messages": [{"role": "king"}]}, anthropic.BadRequestError, "invalid_request_error", "messages.0.role"),
        ({"messages": picture}, anthropic.BadRequestError, "invalid_request_error", "text only"),
        ({"extra_headers": {"Origin": "null"}}, anthropic.PermissionDeniedError, "permission_error", "allow-origin"),
    ]:
        for stream in False, True:
            with pytest.raises(error, match=cause) as refused:
                served.claude.messages.create(**hello | options, stream=stream)
            assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", kind)
    assert served.claude.messages.count_tokens(model="", messages=[user("x" * 5000)]).input_tokens > 5000

    with client_of(served.server.base_url, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.responses.create(model="", input="Hi")
    for options, error, param in [
        ({"model": "other"}, openai.NotFoundError, "model"),
        ({"previous_response_id": "resp_1"}, openai.BadRequestError, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "rs_1"}]}, openai.BadRequestError, "input"),
        ({"input": [{"type": "function_call", "name": 1}]}, openai.BadRequestError, "input.0.name"),
        ({"tools": [{"type": "mcp", "server_label": "mine"}]}, openai.BadRequestError, "tools"),
        ({"input": "x" * 5000}, openai.BadRequestError, None),
    ]:
        with pytest.raises(error) as refused:
            served.client.responses.create(**{"model": "", "input": "Hi"} | options)
        assert refused.value.param == param
    assert refused.value.code == "context_length_exceeded" and len(served.worker.prompts) == 1


def test_a_failure_in_mid_stream_raises_in_each_client(served, caplog):
    def fail(step):
        raise RuntimeError("out of luck")

    served.worker.before_step = fail
    with pytest.raises(anthropic.APIStatusError, match="out of luck"):
        list(served.claude.messages.create(model="", max_tokens=9, messages=[user("Hi")], stream=True))
    with pytest.raises(openai.APIError, match="out of luck"):
        list(served.client.responses.create(model="", input="Hi", stream=True))
    last = named_events(ask(served.port, RESPONSES, {"input": "Hi", "stream": True}).text)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
    caplog.clear()


def test_the_apis_share_one_queue(serve):
    served, go = serve(max_queue=1), threading.Event()
    served.worker.before_step = lambda step: go.wait(60)
    first = send(served.port, RESPONSES, {"input": "Hi", "max_output_tokens": 2})
    until(lambda: served.engine.runtime.loop.scheduler.running)
    with pytest.raises(anthropic.RateLimitError):
        served.claude.messages.create(model="", max_tokens=2, messages=[user("Hi")])
    go.set()
    assert first.getresponse().status == 200
    first.close()


def test_a_stream_shows_life_while_a_long_prompt_is_read(serve, monkeypatch):
    monkeypatch.setattr(app, "PING_S", 0)
    monkeypatch.setattr(choices, "BEAT_S", 0)
    served = serve(settings={"max_num_batched_tokens": 16})
    body = {"messages": [user("x" * 2000)], "max_tokens": 1, "stream": True}
    assert named_events(ask(served.port, MESSAGES, body).text)[1] == {"type": "ping"}


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_pydantic_ai_finishes_a_tool_loop(agentic, api):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    class Forecast(pydantic.BaseModel):
        dry: bool

    server, asked = agentic.server, []

    def weather(city: str, days: int) -> str:
        """The forecast for a city."""
        asked.append((city, days))
        return f"dry in {city}"

    async def run():
        if api == "messages":
            client = anthropic.AsyncAnthropic(base_url=server.url, api_key="none", max_retries=0)
            model = AnthropicModel(server.model, provider=AnthropicProvider(anthropic_client=client))
        else:
            client = openai.AsyncOpenAI(base_url=server.base_url, api_key="none", max_retries=0)
            kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
            model = kind(server.model, provider=OpenAIProvider(openai_client=client))
        agent = Agent(model, instructions="Be brief.", tools=[weather])
        async with client:
            whole = await agent.run("Is it raining?")
            pieces = []

            async def watch(_, events):
                pieces.extend([event async for event in events])

            history = whole.all_messages()
            streamed = await agent.run(
                "Sure?", message_history=history, output_type=Forecast, event_stream_handler=watch
            )
        return whole.output, streamed.output, bool(pieces)

    again = f"Again.\n</think>\n\n{call('weather', **ARGUMENTS)}"
    agentic.worker.say(CALLS, ANSWER, again, f"Yes.\n</think>\n\n{call('final_result', dry='true')}")
    assert asyncio.run(run()) == ("It is dry.", Forecast(dry=True), True)
    assert sorted(asked) == [("007", 2), ("007", 2), ("é", 1)]
    assert "dry in é" in agentic.worker.prompts[1] and "<think>\nLook it up.\n</think>" in agentic.worker.prompts[1]
