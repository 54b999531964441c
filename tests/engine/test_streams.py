"""Iterators: their text, and being interleaved, abandoned, interrupted and shared among threads and tasks."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from qwlab import EngineError
from qwlab.engine.drafts import Drafter
from qwlab.lab.tiny import CHAT_TEMPLATE, TURN_END
from qwlab.text.chat import render_chat
from tests.support.engines import GREEDY, VOCAB, assert_greedy, assert_idle, ids, loop_of, run_exact, script, user
from tests.support.fake import FakeWorker, expected

pytestmark = pytest.mark.usefixtures("overlap")


def truth(prompt, count):
    return expected(prompt, count, hybrid=True, vocab_size=VOCAB)


def on_submit(engine, number, action):
    """Act once, in the middle of that step from now."""
    worker = loop_of(engine).worker
    submit, left = worker.submit, iter(range(number - 1, -(10**6), -1))

    def acting(*arguments):
        pending = submit(*arguments)
        if next(left) == 0:
            action()
        return pending

    worker.submit = acting


@pytest.mark.parametrize(
    ("said", "options", "reasoning", "text", "reason"),
    [
        ("é社🦙", {}, "", "é社🦙", "stop"),
        ("é社🦙", {"max_new_tokens": 7}, "", "é社\ufffd", "length"),
        ("one END two", {"stop": "END"}, "", "one ", "stop"),
        ("one END two", {"stop": "END", "max_new_tokens": 6}, "", "one EN", "length"),
        ("plan</think>ok", {"thinking": True}, "plan", "ok", "stop"),
        ("plan</think>ok", {"thinking": True, "max_new_tokens": 4}, "plan", "", "length"),
    ],
)
def test_the_pieces_join_to_the_whole_reply(start, copy_of, said, options, reasoning, text, reason):
    folder, chat, options = copy_of(), [user("Go")], {"thinking": False} | options
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n"))
    engine = start(folder, worker=FakeWorker)
    prompt = render_chat(engine.tokenizer, chat, thinking=options["thinking"]).tokens
    script(engine, len(prompt), [*engine.tokenizer.encode(said), TURN_END])
    whole, pieces = engine.chat(chat, **options), list(engine.stream(chat, **options))
    assert (whole.reasoning, whole.text, whole.finish_reason) == (reasoning, text, reason)
    assert ("".join(p.reasoning for p in pieces), "".join(p.text for p in pieces)) == (reasoning, text)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(whole.tokens) - 1) + [reason]


@pytest.mark.parametrize(("phase", "steps"), [("waiting", 2), ("prefill", 2), ("decode", 5), ("verify", 6)])
@pytest.mark.parametrize("call", ["generate", "stream", "complete", "batch", "beam_search"])
def test_ctrl_c_stops_the_work_and_the_next_call_is_right(start, monkeypatch, phase, steps, call):
    monkeypatch.setattr(Drafter, "propose", lambda *_: [1, 2, 3])
    speculation = "ngram" if phase == "verify" else "off"
    engine, prompt = start(max_num_seqs=1, max_num_batched_tokens=24, speculation=speculation), ids(50)
    other = engine.stream(ids(9, 1), max_new_tokens=5 * (phase == "waiting"), **GREEDY)
    on_submit(engine, steps, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:  # kept, as a notebook keeps it, so no iterator is collected
        match call:
            case "generate":
                list(engine.generate(engine.create_sequence(prompt), 50, **GREEDY))
            case "stream":
                list(engine.stream(prompt, **GREEDY))
            case "complete":
                engine.complete(prompt, **GREEDY)
            case "batch":
                engine.batch([prompt, prompt], **GREEDY)
            case "beam_search":
                engine.beam_search(prompt)
    status = engine.status()
    assert engine.trace.count("step") <= steps and (status.running, status.waiting) == (phase == "waiting", 0)
    assert bool(engine.trace.steps[-1].drafts) == (phase == "verify" and call != "beam_search")  # beams never draft
    assert sum(len(piece.tokens) for piece in other) == 5 * (phase == "waiting")
    assert_idle(engine)
    run_exact(engine, prompt, 2)
    del caught


def test_an_interrupted_batch_hands_over_what_it_has(start):
    engine = start(worker=FakeWorker, max_num_seqs=1)
    on_submit(engine, 8, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as caught:
        engine.batch([ids(9, n) for n in range(3)], max_new_tokens=5, **GREEDY)
    done, begun, unbegun = caught.value.completions
    assert (done.tokens, begun.finish_reason, unbegun.tokens) == (truth(ids(9), 5), "abort", [])


@pytest.mark.parametrize(("seats", "steps", "read"), [(1, 3, 0), (2, 3, 1), (2, 12, 70)])
@pytest.mark.parametrize("how", ["close", "drop"])
def test_an_abandoned_stream_stops_while_waiting_reading_or_decoding(start, seats, steps, read, how):
    engine = start(max_num_seqs=seats, max_num_batched_tokens=16)
    other = engine.generate(engine.create_sequence(ids(9, 1)), 14, **GREEDY)
    stream = engine.stream(ids(70), **GREEDY)
    tokens = [next(other) for _ in range(steps)]
    assert read <= sum(step.prompt_tokens for step in engine.trace.steps) - 9 <= 70 * read
    if how == "close":
        stream.close()
    else:
        del stream
    assert (engine.status().running, engine.status().waiting) == (1, 0)
    assert_greedy(engine, ids(9, 1), tokens + list(other))
    run_exact(engine, ids(70))


def test_a_step_that_raises_loses_no_other_sequence(start):
    engine = start(max_num_batched_tokens=16)
    other = engine.generate(engine.create_sequence(ids(20, 1)), 12, **GREEDY)
    first = next(other)
    on_submit(engine, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.complete(ids(70))
    assert engine.trace.count("error") == 1
    assert_greedy(engine, ids(20, 1), [first, *other])
    run_exact(engine, ids(70))


def test_a_call_from_inside_a_step_is_refused_rather_than_stuck(start):
    engine = start(worker=FakeWorker)
    on_submit(engine, 1, lambda: engine.complete([1]))
    with pytest.raises(EngineError, match="inside its own step"):
        engine.complete([2])


def test_threads_share_steps(start):
    engine = start(worker=FakeWorker, num_gpu_blocks=24)
    streams = [engine.generate(engine.create_sequence(ids(20, n)), 60, **GREEDY) for n in range(4)]
    with ThreadPoolExecutor(8) as pool:
        pulled = pool.map(list, streams, timeout=60)
        whole = pool.map(
            lambda n: engine.complete(ids(20, n), max_new_tokens=60, **GREEDY).tokens, range(4), timeout=60
        )
        assert [*pulled, *whole] == [truth(ids(20, n), 60) for n in range(4)] * 2
    assert max(step.rows for step in engine.trace.steps) >= 4


def test_tasks_share_steps_and_a_cancelled_one_stops(start):
    engine = start(worker=FakeWorker)

    async def read(stream):
        return [token async for piece in stream for token in piece.tokens]

    async def main():
        streams = [engine.stream(ids(9, n), max_new_tokens=30, **GREEDY) for n in range(3)]
        doomed = asyncio.create_task(read(endless := engine.stream(ids(9), **GREEDY)))
        await asyncio.sleep(0)
        doomed.cancel()
        assert await asyncio.gather(*map(read, streams)) == [truth(ids(9, n), 30) for n in range(3)]
        with engine.runtime.guard.hold():  # an event loop does not wait for the step in progress
            assert endless._run.finish_reason == "abort"

    asyncio.run(asyncio.wait_for(main(), 60))
    assert max(step.rows for step in engine.trace.steps) >= 3


def test_a_slow_prompt_shows_its_progress(start, monkeypatch, capsys):
    monkeypatch.setattr("qwlab.engine.reply.streams.PATIENCE_S", 0)
    start(worker=FakeWorker, max_num_batched_tokens=16).complete(ids(70), max_new_tokens=1)
    shown = capsys.readouterr()
    assert "Reading the prompt" in shown.err and shown.out == ""
