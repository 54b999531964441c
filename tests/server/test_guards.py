"""Who may ask, how much, and what a bad request is told."""

import gzip
import json
import threading
from contextlib import suppress

import openai
import pytest

from qwlab import ConfigError
from qwlab.errors import QwlabError
from qwlab.server.apis.completions import ChatCompletionBody, TextCompletionBody
from qwlab.server.apis.messages import MessagesBody
from qwlab.server.apis.responses import ResponsesBody
from qwlab.server.choices import read_choices
from qwlab.server.protocol import MAX_BODY_BYTES, MAX_DEPTH, SAME_NAME
from tests.server.helpers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    TEXT,
    VOCAB,
    ask,
    client_of,
    metric,
    read,
    refusal,
    send,
    until,
)
from tests.support.engines import open_engine, user
from tests.support.fake import IdleWorker

GOOD = {"prompt": "Hi", "max_tokens": 2}
HELLO = {"messages": [user("Hi")], "max_tokens": 2}
PICTURE = [{"type": "image_url", "image_url": {"url": "picture.png"}}]
BAD = [
    (TEXT, b"", "not valid JSON"),
    (TEXT, b'{"prompt": "Hi"', "not valid JSON"),
    (TEXT, b'{"prompt": "\xff"}', "not valid JSON"),
    (TEXT, b'{"prompt": "Hi", "temperature": NaN}', "NaN"),
    (TEXT, b'{"prompt": "Hi", "temperature": 1e999}', "temperature"),
    (TEXT, b'{"prompt": "Hi", "seed": %s}' % (b"9" * 5000), "digits"),
    (TEXT, b"[1]", "JSON object"),
    (TEXT, b'{"prompt": %s%s}' % (b"[" * MAX_DEPTH, b"]" * MAX_DEPTH), "nested"),
    (TEXT, b"[" * 100_000, "nested"),
    (TEXT, {}, "prompt"),
    (TEXT, {"prompt": ""}, "empty"),
    (TEXT, {"prompt": [[1], []]}, "empty"),
    (TEXT, {"prompt": [1, "a"]}, "prompt"),
    (TEXT, {"prompt": [VOCAB]}, "vocabulary"),
    (TEXT, {"prompt": "\ud83e"}, "surrogate"),
    (TEXT, {"prompt": "x" * 5000}, "longest sequence"),
    (TEXT, {"prompt": "x" * 200_000}, "longest sequence"),
    (TEXT, GOOD | {"n": 0}, "n must"),
    (TEXT, GOOD | {"max_tokens": -1}, "max_tokens"),
    (TEXT, GOOD | {"top_p": 2}, "top_p"),
    (TEXT, GOOD | {"logprobs": 1000}, "logprobs"),
    (TEXT, GOOD | {"logit_bias": {"a": 1}}, "logit_bias"),
    (TEXT, GOOD | {"stop": ["a"] * 100}, "stop"),
    (TEXT, GOOD | {"best_of": 2}, "best_of"),
    (TEXT, HELLO, "/v1/chat/completions"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "king", "content": "Hi"}]}, "role"),
    (CHAT, {"messages": [user(PICTURE)]}, "text only"),
    (CHAT, HELLO | {"top_logprobs": 2}, "logprobs"),
    (CHAT, HELLO | {"tools": [{"type": "mcp", "server_label": "mine"}]}, "only 'function'"),
    (CHAT, HELLO | {"guided_json": {"type": "object"}}, "Use response_format"),
    (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    (CHAT, HELLO | {"response_format": {"type": "yaml"}}, "response_format"),
]


def test_a_bad_request_is_told_what_is_wrong_and_runs_nothing(served):
    for path, body, cause in BAD:
        for sent in [body, body | {"stream": True}] if isinstance(body, dict) else [body]:
            status, message = refusal(ask(served.port, path, sent))
            assert status == 400 and cause in message, (cause, message)
    assert refusal(ask(served.port, TEXT, GOOD | {"model": "other"}))[0] == 404
    assert refusal(ask(served.port, TEXT))[0] == 405
    assert "ends in /v1" in refusal(ask(served.port, "/chat/completions", HELLO))[1]
    assert served.worker.prompts == []


def test_no_value_of_any_field_fails_the_server(served):
    values = [True, -1, 1.5, 10**30, "", "\ud800", [], [None], [[]], [{}], {}, {"type": []}, {"function": 1}]
    values += [{"type": "function", "function": {"name": []}}, {"type": "json_schema", "json_schema": {"schema": 1}}]
    for path, good, body in [
        (TEXT, GOOD | {"logprobs": 1}, TextCompletionBody),
        (CHAT, HELLO, ChatCompletionBody),
        (MESSAGES, HELLO, MessagesBody),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 2}, ResponsesBody),
    ]:
        for name in [*body.model_fields, *(SAME_NAME if path == TEXT else ["temperature", "metadata"])]:
            for value in values:
                served.worker.replies.clear()
                served.worker.say("ok")
                response = ask(served.port, path, good | {name: value})
                assert response.status in (200, 400, 404), (name, value, response.text)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8000"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "GPU1.example:80"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "localhost.site.example"}, 403),
        ({"Host": "127.0.0.1.site.example:8000"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "http://localhost:3001"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "text/plain; application/json"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Content-Type": None}, 415),
    ],
)
def test_a_web_page_cannot_drive_the_server(serve, headers, status):
    served = serve(allow_hosts=["gpu1.example"], allow_origins=["http://localhost:3000"])
    assert ask(served.port, TEXT, GOOD, headers).status == status
    assert len(served.worker.prompts) == (status == 200)


def test_only_a_listed_origin_passes_the_preflight(serve):
    served = serve(api_key="key", allow_origins=["http://localhost:3000"])
    for origin, status, allowed in ("http://localhost:3000", 204, True), ("https://site.example", 403, False):
        response = ask(served.port, CHAT, headers={"Origin": origin}, method="OPTIONS")
        assert response.status == status
        assert response.headers["Access-Control-Allow-Origin"] == (origin if allowed else None)


def test_the_key_guards_everything_but_health(serve):
    served = serve(api_key="secret")
    assert served.client.chat.completions.create(model="", **HELLO).choices
    with client_of(served.server.base_url, "secre") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.chat.completions.create(model="", **HELLO)
    assert [ask(served.port, path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]


@pytest.mark.parametrize(("host", "key", "warned"), [("0.0.0.0", None, 1), ("0.0.0.0", "k", 0), ("localhost", None, 0)])
def test_listening_beyond_loopback_without_a_key_gives_a_warning(served, caplog, tmp_path, host, key, warned):
    with pytest.raises(ConfigError, match="absent.json"):  # which ends the start before anything listens
        served.engine.serve(host, 0, api_key=key, mcp_config=tmp_path / "absent.json")
    assert caplog.text.count("Set an API key") == warned


def test_bad_settings_are_refused(served):
    for settings, cause in [
        ({"port": served.port}, "Close the server that has it"),
        ({"port": 70_000}, "port"),
        ({"api_key": ""}, "API key"),
        ({"allow_origins": ["*"]}, "not an origin"),
        ({"allow_hosts": ["*"]}, "not a host"),
        ({"max_queue": 0}, "queue"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            served.engine.serve(**{"port": 0} | settings)


def test_a_body_over_the_limit_is_refused_however_it_comes(served):
    announced = ask(served.port, TEXT, b"", {"Content-Length": str(MAX_BODY_BYTES + 1)})
    large = json.dumps(GOOD).encode().ljust(MAX_BODY_BYTES + 1)
    chunked = ask(served.port, TEXT, iter([large]))
    packed = ask(served.port, TEXT, gzip.compress(large, 1), {"Content-Encoding": "gzip"})
    assert [refusal(response)[0] for response in (announced, chunked, packed)] == [413] * 3
    assert ask(served.port, TEXT, large[:-1]).status == 200


def test_a_request_of_250_000_tokens_is_inside_the_limits(folder):
    settings = {"max_sequence_length": 251_000, "max_num_seqs": 1}
    with open_engine(folder, worker=IdleWorker, **settings) as engine, engine.serve(port=0) as server:
        for prompt in [VOCAB - 1] * 250_000, "é" * 125_000:
            reply = json.loads(ask(server.port, TEXT, GOOD | {"prompt": prompt}).text)
            assert reply["usage"]["prompt_tokens"] == 250_000


def test_a_full_queue_answers_at_once_and_recovers(serve):
    served, go = serve(max_queue=3), threading.Event()
    served.worker.before_step = lambda step: go.wait(60)
    first = send(served.port, TEXT, GOOD | {"n": 3})
    until(lambda: metric(served.port, "running_sequences"))
    response = ask(served.port, TEXT, GOOD)
    assert (refusal(response)[0], response.headers["Retry-After"]) == (429, "1")
    assert ask(served.port, "/health").status == 200
    go.set()
    assert [read(first).status, ask(served.port, TEXT, GOOD).status] == [200, 200]
    assert refusal(ask(served.port, TEXT, GOOD | {"n": 4}))[0] == 400


def with_one_value_changed(node, value):
    yield value
    if isinstance(node, dict):
        for key, item in node.items():
            yield from (node | {key: changed} for changed in with_one_value_changed(item, value))
    elif isinstance(node, list):
        for at, item in enumerate(node):
            yield from ([*node[:at], changed, *node[at + 1 :]] for changed in with_one_value_changed(item, value))


def test_no_value_deep_in_a_conversation_fails_the_server(served):
    text, schema = [{"type": "text", "text": "a"}], {"properties": {"k": {"type": "string", "enum": ["a"]}}}
    schema |= {"required": ["k"], "oneOf": [{"$ref": "#/properties"}]}
    made = {"name": "f", "arguments": "{}"}
    chat = {
        "messages": [
            {"role": "assistant", "reasoning": "a", "tool_calls": [{"id": "1", "function": made}]},
            user(text),
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}],
        "tool_choice": {"function": {"name": "f"}},
    }
    items = [{"type": "reasoning", "summary": text}, {"role": "assistant", "content": text}]
    items += [{"type": "function_call", **made}, {"type": "function_call_output", "output": text}]
    custom = {"type": "custom", "name": "f", "format": {"definition": "a"}}
    responses = {"input": items, "tools": [{"type": "namespace", "name": "n", "tools": [custom]}]}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "f", "input": {"k": 1}}]
    result = [{"type": "tool_result", "content": text}, {"type": "document", "source": {"type": "text", "data": "a"}}]
    messages = {"system": text, "messages": [{"role": "assistant", "content": blocks}, user(result)]}
    messages |= {"tools": [{"name": "f"}], "tool_choice": {"type": "tool", "name": "f"}}
    for kind, body in (ChatCompletionBody, chat), (ResponsesBody, responses), (MessagesBody, messages):
        assert read_choices(served.engine.runtime, kind.parse(json.dumps(body).encode()))
        for value in None, True, 7, "\ud800", [[]], [{}], {"type": []}:
            for changed in with_one_value_changed(body, value):
                with suppress(QwlabError):
                    read_choices(served.engine.runtime, kind.parse(json.dumps(changed).encode()))
