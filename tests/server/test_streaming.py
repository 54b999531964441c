"""However the text falls into tokens, the streamed reply is the whole one, and both are right."""

import json

import pytest
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.server.helpers import CHAT, TEXT, ask, call, events, tool
from tests.support.engines import user

TOOLS = {"tools": [tool("put", code="string", count="integer", text="string"), tool("now")]}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
PUT = call("put", code="007", count=7, text="  x\n")
TYPED = ("put", {"code": "007", "count": 7, "text": "  x\n"})
IN_JSON = json.dumps({"name": TYPED[0], "arguments": TYPED[1]})

# What the model says, the request, and then (content, reasoning, calls, reason). "length" cuts it before its stop id.
CASES = {
    "characters": ("é社🦙", {}, ("é社🦙", "", [], "stop")),
    "half a character": ("é社🦙".encode()[:-1], {}, ("é社\ufffd", "", [], "length")),
    "line breaks": ("a\n\ndata: [DONE]\n\n\u2028b", {}, ("a\n\ndata: [DONE]\n\n\u2028b", "", [], "stop")),
    "stop": ("one END two", {"stop": "END"}, ("one ", "", [], "stop")),
    "nearly a stop": ("one EN", {"stop": ["END"]}, ("one EN", "", [], "stop")),
    "thinking": ("plan</think>ok", THINKING, ("ok", "plan", [], "stop")),
    "cut thinking": ("plan", THINKING, ("", "plan", [], "length")),
    "own thinking": ("<think>\nplan\n</think>\n\nok", {}, ("ok", "plan", [], "stop")),
    "no thinking": ("ok", {"chat_template_kwargs": {"enable_thinking": False}}, ("ok", "", [], "stop")),
    "two calls": (f"So.\n{PUT}\n{call('now')}", TOOLS, ("So.", "", [TYPED, ("now", {})], "tool_calls")),
    "json call": (f"<tool_call>\n{IN_JSON}\n</tool_call>", TOOLS, ("", "", [TYPED], "tool_calls")),
    "glm call": (f"put\n{json.dumps(TYPED[1])}", TOOLS, ("", "", [TYPED], "tool_calls")),
    "llama call": (IN_JSON.replace("arguments", "parameters"), TOOLS, ("", "", [TYPED], "tool_calls")),
    "cut call": (PUT[:50], TOOLS, (PUT[:50], "", [], "length")),
    "cut second call": (call("now") + PUT[:20], TOOLS, (PUT[:20], "", [("now", {})], "length")),
}


def splits(folder, data):
    """`data` byte by byte, and as two tokens cut at every place. They are added to the folder's vocabulary."""
    tokenizer, spelling = json.loads((folder / "tokenizer.json").read_bytes()), bytes_to_unicode()
    words = tokenizer["model"]["vocab"]
    # Without tokens of their own, the tags count however they are spelt.
    tokenizer["added_tokens"] = [added for added in tokenizer["added_tokens"] if added["special"]]
    words |= {added["content"]: added["id"] for added in tokenizer["added_tokens"]}
    found = [list(data)]
    for cut in range(len(data)):
        halves = ("".join(map(spelling.get, half)) for half in (data[:cut], data[cut:]) if half)
        found.append([words.setdefault(half, len(words)) for half in halves])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return found


def outcome(messages, reasons):
    content, reasoning = ("".join(each.get(part) or "" for each in messages) for part in ("content", "reasoning"))
    functions = [call["function"] for each in messages for call in each.get("tool_calls", ())]
    assert not any(reasons[:-1])
    return content, reasoning, [(each["name"], json.loads(each["arguments"])) for each in functions], reasons[-1]


@pytest.mark.parametrize("case", CASES)
def test_a_chat_is_the_same_streamed_and_whole_at_every_split(serve, own_folder, case):
    said, options, right = CASES[case]
    ways = splits(own_folder, said.encode() if isinstance(said, str) else said)
    served = serve(own_folder)
    for tokens in ways:
        served.worker.say(tokens, tokens)
        body = {"messages": [user("Hi")], "max_tokens": len(tokens) + (right[-1] != "length"), **options}
        whole = json.loads(ask(served.port, CHAT, body).text)
        assert outcome([whole["choices"][0]["message"]], [whole["choices"][0]["finish_reason"]]) == right
        streamed = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(ask(served.port, CHAT, body | streamed).text)
        choices = [chunk["choices"][0] for chunk in chunks]
        assert outcome([each["delta"] for each in choices], [each["finish_reason"] for each in choices]) == right
        assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


@pytest.mark.parametrize("case", ["characters", "half a character", "stop", "nearly a stop"])
def test_a_completion_is_the_same_streamed_and_whole_at_every_split(serve, own_folder, case):
    said, options, (text, _, _, reason) = CASES[case]
    ways = splits(own_folder, said.encode() if isinstance(said, str) else said)
    served = serve(own_folder)
    for tokens in ways:
        served.worker.say(tokens, tokens)
        body = {"prompt": "Hi", "max_tokens": len(tokens) + (reason != "length"), "logprobs": 0, **options}
        (whole,) = json.loads(ask(served.port, TEXT, body).text)["choices"]
        parts = [chunk["choices"][0] for chunk in events(ask(served.port, TEXT, body | {"stream": True}).text)]
        assert whole["text"] == "".join(part["text"] for part in parts) == text
        assert whole["finish_reason"] == parts[-1]["finish_reason"] == reason
        for name, column in whole["logprobs"].items():
            assert column == [item for part in parts for item in part["logprobs"][name]]


def test_openais_client_assembles_parallel_calls_and_can_send_them_back(served):
    served.worker.say(f"plan</think>{PUT}\n{call('now')}", "Done.", f"{call('now')}\n{PUT}")
    chats = served.client.chat.completions
    with chats.stream(model="", messages=[user("Hi")], **TOOLS, extra_body=THINKING) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert [(each.function.name, json.loads(each.function.arguments)) for each in calls] == [TYPED, ("now", {})]
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "plan")
    assert calls[0].id != calls[1].id

    results = [{"role": "tool", "tool_call_id": each.id, "content": f"result {n}"} for n, each in enumerate(calls)]
    reply = chats.create(model="", messages=[user("Hi"), choice.message, *results], **TOOLS)
    assert reply.choices[0].message.content == "Done."
    assert '"code": "007"' in served.worker.prompts[1] and "tool\nresult 1" in served.worker.prompts[1]

    single = chats.create(model="", messages=[user("Hi")], parallel_tool_calls=False, **TOOLS).choices[0].message
    assert ([each.function.name for each in single.tool_calls], single.content) == (["now"], None)
