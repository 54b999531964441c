"""No client, however large or slow its request, stalls the others. Work is counted, and the time limits are loose."""

import json
import socket
import threading
import time
import tracemalloc

import jsonschema
import pytest

from qwlab.server import shares
from qwlab.text import masks
from tests.server.helpers import CHAT, MESSAGES, RESPONSES, TEXT, ask, metric, read, refusal, send, until
from tests.support.agents import make_agentic
from tests.support.engines import user
from tests.support.fake import IdleWorker

SMALL = {"messages": [user("Hi")], "max_tokens": 1}
WORDS, BLANKS = "word and " * 450_000, "a" + " " * 4_000_000 + "b"


def oversized():
    yield CHAT, {"messages": [user("Hi"), {"role": "assistant", "content": WORDS}, user("So?")]}
    yield CHAT, SMALL | {"tools": [{"name": "f", "description": WORDS}]}
    yield CHAT, {"messages": [user("Hi"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": WORDS}]}]}
    yield CHAT, {"messages": [user(BLANKS)]}
    yield CHAT, {"messages": [user(BLANKS[:2_000_000] + "b")]}
    yield CHAT, {"messages": [user(WORDS[:3_000_000])]}
    yield CHAT, {"messages": [user("")] * 100_000}
    yield CHAT, {"messages": [user("")] * 20_000}
    yield CHAT, {"messages": [user([""] * 1_000_000)]}
    yield CHAT, SMALL | {"metadata": [[]] * 1_000_000}
    yield TEXT, {"prompt": BLANKS}
    yield RESPONSES, {"input": "Hi", "instructions": WORDS}
    yield RESPONSES, {"input": [user("")] * 20_000}
    yield MESSAGES, {"messages": [user("")] * 20_000}
    yield f"{MESSAGES}/count_tokens", {"messages": [user(WORDS)]}


def test_an_oversized_prompt_is_refused_before_much_of_it_is_tokenised(serve, own_folder, monkeypatch):
    served = serve(make_agentic(own_folder), settings={"max_sequence_length": 2**18, "max_num_seqs": 1})
    tokenizer, lengths = served.engine.tokenizer, []
    encoding = tokenizer.encoding
    monkeypatch.setattr(
        tokenizer, "encoding", lambda text, *a, **k: lengths.append(len(text)) or encoding(text, *a, **k)
    )
    for path, body in oversized():
        data, lengths[:] = json.dumps(body).encode(), []
        tracemalloc.start()
        try:
            connection = send(served.port, path, data)
            assert ask(served.port, "/health").status == ask(served.port, CHAT, SMALL).status == 200
            assert read(connection).status == 400
            assert tracemalloc.get_traced_memory()[1] < 200 * 2**20
        finally:
            tracemalloc.stop()
        assert sum(lengths) < 1.5 * 2**18


def test_other_threads_run_while_a_long_text_is_tokenised(served):
    ticks, thread = 0, threading.Thread(target=served.engine.tokenizer.encoding, args=[WORDS[:500_000]])
    thread.start()
    while thread.is_alive():
        ticks += 1
        time.sleep(0.001)
    assert ticks > 10


def stall(served):
    """A stream of 64 choices, which its client never reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(("127.0.0.1", served.port))
    body = json.dumps({"prompt": "Hi", "n": 64, "max_tokens": 2000, "ignore_eos": True, "stream": True, "logprobs": 0})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())
    until(lambda: metric(served.port, "running_sequences"))
    return client


@pytest.mark.parametrize("limit", ["STALLED_S", "STALLED_WHEN_FULL_S"])
def test_a_client_that_stops_reading_loses_its_places(serve, monkeypatch, limit):
    monkeypatch.setattr(shares, "STALLED_WHEN_FULL_S", 1e9)
    monkeypatch.setattr(shares, limit, 0.2)
    served = serve(max_queue=64, settings={"max_num_seqs": 64, "max_sequence_length": 2048, "worker": IdleWorker})
    with stall(served):
        until(lambda: time.sleep(0.05) or ask(served.port, CHAT, SMALL).status == 200)
        until(lambda: metric(served.port, "requests_total", status="499") == 1)
    until(lambda: not metric(served.port, "running_sequences"))


def test_bodies_that_never_arrive_do_not_fill_the_queue(serve, monkeypatch):
    monkeypatch.setattr(shares, "STALLED_WHEN_FULL_S", 1e9)
    served = serve(max_queue=2)
    silent = [send(served.port, CHAT, b"{", {"Content-Length": "99"}) for _ in range(2)]
    until(lambda: ask(served.port, CHAT, SMALL).status == 429)
    monkeypatch.setattr(shares, "STALLED_WHEN_FULL_S", 0.2)
    until(lambda: ask(served.port, CHAT, SMALL).status == 200)
    for connection in silent:
        connection.close()


def optional(count, name="p"):
    properties = {f"{name}{n}": {"type": "null"} for n in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def held_to(schema):
    return SMALL | {"max_tokens": 99, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def test_small_requests_do_not_wait_behind_compiles_whose_clients_have_left(served, monkeypatch):
    go, begun, compile_ = threading.Event(), [], masks.Vocabulary._compile

    def slowly(vocabulary, grammar):
        if len(grammar) > 10_000:
            begun.append(grammar)
            assert go.wait(60)
        return compile_(vocabulary, grammar)

    monkeypatch.setattr(masks.Vocabulary, "_compile", slowly)
    left = [send(served.port, CHAT, held_to(optional(900, name))) for name in "abcdef"]
    until(lambda: len(begun) == 4)
    for connection in left:
        connection.close()
    until(lambda: metric(served.port, "requests_total", status="499") == 6)
    served.worker.say("a", "7", "b")
    large = SMALL | {"metadata": {"padding": "x" * 30_000}}
    assert [ask(served.port, CHAT, body).status for body in (SMALL, held_to({"const": 7}), large)] == [200] * 3
    go.set()
    served.server.close()
    assert len(begun) == 4


def test_a_schema_of_many_optional_properties_is_served_or_refused_at_the_start(served):
    said = '{"p1": null, "p300": null, "p599": null}'
    for count in 600, 1000:
        served.worker.say(said)
        (choice,) = json.loads(ask(served.port, CHAT, held_to(optional(count))).text)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (said, "stop")
        jsonschema.validate(json.loads(said), optional(count))
    status, message = refusal(ask(served.port, CHAT, held_to(optional(1001)) | {"stream": True}))
    assert status == 400 and "1,000 optional properties" in message and len(served.worker.prompts) == 2
