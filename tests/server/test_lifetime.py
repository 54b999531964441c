"""Clients that leave, crowds, failing steps, and the server's own end."""

import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import threading
import time

import aiohttp
import pytest

from qwlab import cli
from qwlab.engine.drafts import Drafter
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.server.server import Server
from tests.server.helpers import CHAT, TEXT, VOCAB, ask, events, metric, read, refusal, send, until
from tests.server.test_guards import BAD
from tests.support.engines import GREEDY, assert_idle, ids, user
from tests.support.fake import expected

IDS = GREEDY | {"return_token_ids": True}


def right(prompt, count):
    return expected(prompt, count, hybrid=True, vocab_size=VOCAB)


def tokens_of(text):
    chunks = events(text) if text.startswith("data:") else [json.loads(text)]
    return [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]


def pause_at(worker, wanted):
    """Holds the first step that is `wanted` until `go` is set. `later` gets the steps after it."""
    reached, go, later = threading.Event(), threading.Event(), []

    def before_step(step):
        if reached.is_set():
            later.append(step)
        elif wanted(step):
            reached.set()
            go.wait(60)

    worker.before_step = before_step
    return reached, go, later


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("phase", ["prefill", "decode", "verify"])
def test_a_client_that_leaves_stops_its_work(serve, monkeypatch, phase, stream):
    monkeypatch.setattr(Drafter, "propose", lambda *_: [1, 2, 3])
    settings = {"max_num_batched_tokens": 64, "speculation": "ngram" if phase == "verify" else "off"}
    served, prompt = serve(settings=settings), ids(600)
    served.engine.runtime.drafting = "always"
    position = 128 if phase == "prefill" else 610
    reached, go, later = pause_at(served.worker, lambda step: step.rows[0].start >= position)
    connection = send(served.port, TEXT, IDS | {"prompt": prompt, "max_tokens": 1000, "n": 2, "stream": stream})
    assert reached.wait(60)
    connection.close()
    until(lambda: metric(served.port, "requests_total", status="499"))
    go.set()
    until(lambda: metric(served.port, "sequences_total", reason="abort") == 2)
    assert len(later) <= 2 and bool(served.engine.trace.steps[-1].drafts) == (phase == "verify")
    assert_idle(served.engine)
    assert tokens_of(ask(served.port, TEXT, IDS | {"prompt": prompt}).text) == right(prompt, 16)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_the_queue_is_never_run(serve, stream):
    served, step_on = serve(settings={"max_num_seqs": 1}), threading.Semaphore(0)
    served.worker.before_step = lambda step: step_on.acquire(timeout=60)
    first = send(served.port, TEXT, IDS | {"prompt": ids(20), "max_tokens": 2000})
    until(lambda: metric(served.port, "running_sequences"))
    second = send(served.port, TEXT, IDS | {"prompt": ids(20, 1), "stream": stream})
    until(lambda: metric(served.port, "waiting_sequences") or step_on.release())
    second.close()
    until(lambda: metric(served.port, "requests_total", status="499"))
    step_on.release(2000)
    assert tokens_of(read(first).text) == right(ids(20), 2000)
    assert len(served.worker.prompts) == 1


def test_200_clients_of_whom_some_leave_and_some_send_nonsense(serve):
    served, draw = serve(settings={"max_num_seqs": 16, "num_gpu_blocks": 300}), random.Random(0)
    served.worker.before_step = lambda step: time.sleep(0.002)  # like a device, it lets go of the GIL

    async def client(session, number):
        prompt = ids(draw.randrange(1, 400), number % 7)
        body = IDS | {"prompt": prompt, "max_tokens": draw.randrange(1, 40), "stream": draw.random() < 0.5}
        if number % 5 == 0:
            path, bad, cause = BAD[number // 5 % len(BAD)]
            async with session.post(path, data=json.dumps(bad) if isinstance(bad, dict) else bad) as response:
                assert response.status == 400 and cause in (await response.json())["error"]["message"]
        elif number % 5 == 1:
            reader, writer = await asyncio.open_connection("127.0.0.1", served.port)
            data = json.dumps(body | {"max_tokens": 3000, "stream": number % 4 > 1})
            head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n{data if number % 4 else data[:10]}".encode())
            await (reader.readuntil(b"data: ") if number % 4 == 3 else asyncio.sleep(draw.random() / 10))
            writer.transport.abort()
        else:
            async with session.post(TEXT, json=body) as response:
                assert tokens_of(await response.text()) == right(prompt, body["max_tokens"])

    async def crowd():
        connector, headers = aiohttp.TCPConnector(limit=0), {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(served.server.url, connector=connector, headers=headers) as session:
            await asyncio.gather(*(client(session, number) for number in range(200)))

    asyncio.run(crowd())
    until(lambda: not metric(served.port, "running_sequences") + metric(served.port, "waiting_sequences"))
    assert [metric(served.port, "requests_total", status=status) for status in ("400", "500")] == [40, 0]
    assert metric(served.port, "sequences_total", reason="length") == 120
    assert metric(served.port, "sequences_total", reason="abort") >= 10
    assert metric(served.port, "cached_tokens_total") > 0


def test_a_step_that_fails_is_reported_and_the_server_goes_on(served, caplog):
    def fail(step):
        raise RuntimeError("out of luck")

    served.worker.before_step, body = fail, IDS | {"prompt": ids(20)}
    assert refusal(ask(served.port, TEXT, body)) == (500, "A step failed with RuntimeError: out of luck")
    assert "out of luck" in events(ask(served.port, TEXT, body | {"stream": True}).text)[-1]["error"]["message"]
    assert ask(served.port, "/health").status == 503
    served.worker.before_step = lambda step: None
    assert tokens_of(ask(served.port, TEXT, body).text) == right(ids(20), 16)
    assert ask(served.port, "/health").status == 200
    assert "Traceback" in caplog.text
    caplog.clear()


def test_a_notebook_uses_the_engine_while_it_serves(served):
    connection = send(served.port, TEXT, IDS | {"prompt": ids(20), "max_tokens": 300, "stream": True})
    until(lambda: served.worker.prompts)
    assert served.engine.complete(ids(30, 1), max_new_tokens=400, **GREEDY).tokens == right(ids(30, 1), 400)
    assert tokens_of(read(connection).text) == right(ids(20), 300)


def test_closing_the_engine_closes_its_server_and_frees_the_port(serve):
    threads = set(threading.enumerate())
    served = serve()
    assert ask(served.port, CHAT, {"messages": [user("Hi")], "max_tokens": 2}).status == 200
    served.engine.close()
    assert served.server.closed
    assert [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("qwlab")] == []
    with serve().engine.serve(port=served.port) as again:
        assert ask(again.port, "/health").status == 200


def test_requests_that_outlast_the_drain_are_told_so(served):
    reached, go, _ = pause_at(served.worker, lambda step: len(step.rows) == 2)
    body = IDS | {"prompt": ids(20), "max_tokens": 4000}
    whole, streamed = send(served.port, TEXT, body), send(served.port, TEXT, body | {"stream": True})
    assert reached.wait(60)
    served.server.close(0, wait=False)
    assert refusal(read(whole)) == (503, "The server is shutting down.")
    assert events(read(streamed).text)[-1]["error"]["code"] == "shutting_down"
    go.set()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_sigterm_lets_open_requests_finish(folder):
    command = [sys.executable, "-m", "qwlab", "serve", "--model", folder, "--port", "0", "--device", "cpu"]
    command += ["--no-env-file", "--max-sequence-length", "512", "--api-key", "key"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r":(\d+)/v1", next(line for line in process.stderr if "Serving" in line))[1])
            body, key = json.dumps(IDS | {"prompt": "Hi", "stream": True}).encode(), {"Authorization": "Bearer key"}
            # Its body is held back, so the request is surely open when the signal comes.
            connection = send(port, TEXT, body[:5], key | {"Content-Length": str(len(body))})
            before = tokens_of(ask(port, TEXT, body, key).text)
            process.send_signal(signal.SIGTERM)
            until(lambda: ask(port, "/health").status == 503)
            assert refusal(ask(port, TEXT, body, key))[0] == 503
            connection.send(body[5:])
            assert tokens_of(read(connection).text) == before and len(before) == 16
            assert process.wait(60) == 0
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()


def test_the_command_serves_adapters(folder, tmp_path, monkeypatch, capsys):
    adapter, replies, wait = write_random_adapter(tmp_path / "my=poet", folder, rank=2), {}, Server.wait

    def visit_and_stop(server, *timeout):
        if not replies:
            for name in "", "poet":
                body = GREEDY | {"model": name, "prompt": ids(9), "max_tokens": 1, "logprobs": 0}
                replies[name] = json.loads(ask(server.port, TEXT, body).text)
            signal.raise_signal(signal.SIGTERM)
        wait(server, *timeout)

    monkeypatch.setattr(Server, "wait", visit_and_stop)
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["serve", "--model", str(folder), "--port", "0", "--device", "cpu", "--no-env-file"]
    command += ["--max-sequence-length", "64", "--served-model-name", "base"]
    assert cli.main([*command, "--adapter", "poet=~/my=poet"]) == 0
    assert replies["poet"]["model"] == "poet" and replies["poet"]["choices"] != replies[""]["choices"]
    for given, cause in [
        (["runs/poet"], "NAME=PATH"),
        (["a=x", "a=y"], "twice"),
        ([f"{name}=x" for name in "abcde"], "MAX_ADAPTERS is 4"),
        ([f"base={adapter}"], "own name"),
        ([f"a={tmp_path / 'absent'}"], "absent"),
    ]:
        assert cli.main([*command, *(f"--adapter={each}" for each in given)]) != 0
        assert cause in capsys.readouterr().err
