"""The widgets' side in the kernel, with no browser."""

import gc
import json
import math
import random
import weakref

import pytest

from qwlab import Config, EngineError, Piece, RequestError, plan
from qwlab.lab.watermarks import crowd
from qwlab.text.parse import ReplyParser
from qwlab.text.stream import TextStream
from tests.lab.conftest import HOSTILE, HOSTILE_ID

SAMPLED = {"temperature": 1.0, "seed": 3, "max_new_tokens": 40, "ignore_eos": True}


def after_steps(engine, monkeypatch, steps, action):
    add = engine.trace.add

    def counted(record):
        add(record)
        if engine.trace.count("step") == steps:
            action()

    monkeypatch.setattr(engine.trace, "add", counted)


def test_a_chat_gives_the_engines_own_answers_and_remembers_them(widgets, engine):
    chat = widgets.Chat(engine, "Be brief.", **SAMPLED)
    chat.ask("One?").wait().ask("Two?").wait()
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant", "user", "assistant"]
    expected = engine.chat(chat.messages[:4], **SAMPLED)
    assert chat.replies[1].tokens == expected.tokens and chat.replies[1].cached_tokens > 0
    assert "".join(span.text for span in chat.turns[1]["spans"]) == expected.text
    chat.clear()
    assert (chat.messages, chat.turns) == ([{"role": "system", "content": "Be brief."}], [])


def test_a_tokens_colour_and_alternatives_are_the_models(widgets, engine):
    options = SAMPLED | {"logprobs": 3, "logit_bias": dict.fromkeys(range(97, 123), 30)}
    chat = widgets.Chat(engine, **options).ask("Hi").wait()
    expected = engine.chat(chat.messages[:1], **options)
    spans = chat.turns[0]["spans"]
    assert [span.probability for span in spans] == pytest.approx([*map(math.exp, expected.logprobs)], abs=1e-4)
    assert [text for text, _ in spans[5].likeliest] == [*map(engine.tokenizer.decode, expected.top_logprobs[5])]


def test_spans_follow_their_tokens_however_the_reply_is_cut(widgets, engine):
    from qwlab.lab.widgets.spans import Spans

    tokens = engine.tokenizer.encode("<think>\nthink\n\n龘\n</think>\n\nthen <")
    for seed in range(20):
        draw, spans, cutter, done = random.Random(seed), [], Spans(engine.tokenizer), 0
        text, parser = TextStream(engine.tokenizer), ReplyParser(thinking_open=False)
        while done < len(tokens):
            places = range(done, done := min(done + draw.randint(1, 4), len(tokens)))
            new = [tokens[place] for place in places]
            reasoning, content = parser.push(text.extend(new))
            spans += cutter.add(Piece(content, reasoning, new, None, [-0.01 * p for p in places], [{}] * len(new)))
        letters = [(span.text, span.thinking, round(-100 * math.log(span.probability))) for span in spans]
        assert "".join(letter for letter, thinking, _ in letters if thinking) == "think\n\n龘"
        assert letters[0] == ("t", True, 2) and letters[7] == ("龘", True, 9 + 10 + 11)
        assert letters[8:10] == [("t", False, 16), ("h", False, 17)]


def test_stop_works_in_the_middle_of_a_prompt(widgets, engine, monkeypatch):
    chat = widgets.Chat(engine)
    after_steps(engine, monkeypatch, 2, chat.stop)
    (reply,) = chat.ask("a" * 900).wait().replies
    assert (reply.finish_reason, reply.tokens, engine.trace.count("step")) == ("abort", [], 2)


def test_a_real_kernel_hears_stop_during_a_reply_and_keeps_it_out_of_other_cells(widgets, tiny, tmp_path):
    kernel, client = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=str(tmp_path))

    def run(code):
        """All that the cell shows."""
        messages = []
        assert client.execute_interactive(code, output_hook=messages.append, timeout=120)["content"]["status"] == "ok"
        shown = [each["content"] for each in messages if each["msg_type"] in ("stream", "display_data")]
        return "".join(content.get("text") or str(content["data"]) for content in shown)

    try:
        run(f"""import time
from qwlab import Config, InferenceEngine
from qwlab.lab import widgets
engine = InferenceEngine(Config(env_file=False, model_path={str(tiny)!r}, device="cpu")).initialize()
chat = widgets.Chat(engine, max_new_tokens=10_000, logit_bias={{{HOSTILE_ID}: 100}})""")
        comm_id = run("print(end=chat.model_id)")

        def click(**content):
            message = {"comm_id": comm_id, "data": {"method": "custom", "content": content}}
            client.shell_channel.send(client.session.msg("comm_msg", message))

        click(type="ask", question="Hi")
        busy = "while engine.trace.count('step') < 5: time.sleep(0.01)\nprint(end=str(engine.status().running))"
        assert run(busy) == "1"
        click(type="stop")
        steps = int(run("print(engine.trace.count('step'))"))
        reason, last = run("print(chat.wait().replies[0].finish_reason, engine.trace.count('step'))").split()
        assert reason == "abort" and int(last) <= steps + 2
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_the_token_that_a_stop_overtakes_is_shown_too(widgets, engine, monkeypatch):
    chat = widgets.Chat(engine, logit_bias={HOSTILE_ID: 100})
    after_steps(engine, monkeypatch, 3, chat.stop)
    (turn,) = chat.ask("Hi").wait().turns
    assert [(span.text, len(span.likeliest)) for span in turn["spans"]] == [(HOSTILE, 5)] * 3


def test_a_mistake_shows_in_the_chat_and_costs_it_nothing(widgets, engine):
    with pytest.raises(RequestError, match="did you mean temperature"):
        widgets.Chat(engine, temprature=1)
    chat = widgets.Chat(engine, max_new_tokens=2)
    for question, cause in (("a" * 5000, "do not fit"), ("\ud83d", "surrogate")):
        (turn,) = chat.ask(question).wait().turns
        assert turn["failed"] and cause in turn["status"] and not chat.messages
        json.dumps(turn, ensure_ascii=False).encode()
    (turn,) = chat.ask("Hi").wait().turns
    assert not turn["failed"] and len(chat.messages) == 2
    engine.close()
    assert "is closed" in chat.ask("Hi").wait().turns[-1]["status"]
    engine.initialize()
    chat.close()
    with pytest.raises(EngineError, match="Make a new one"):
        chat.ask("Hi")


def test_a_reply_is_sent_once_in_few_messages(widgets, engine, monkeypatch):
    monkeypatch.setattr("qwlab.lab.widgets.chat.FRAME_S", 0.02)
    chat, sent = widgets.Chat(engine, logit_bias={HOSTILE_ID: 100}, max_new_tokens=60), []
    chat.observe(lambda change: sent.append(change.new), "news")
    chat.ask("Hi").wait()
    spans = [span for news in sent for span in news["spans"]]
    assert spans and spans == chat.turns[0]["spans"][: len(spans)]
    text, page = chat._static()
    assert HOSTILE in text and "<script" not in page and "&lt;b&gt;bold" in page


def test_the_memory_view_shows_what_the_trace_holds(widgets, engine):
    view = widgets.MemoryView(engine)
    engine.batch(crowd(engine, seed=0), progress=False)
    with engine.stream([1] * 40, max_new_tokens=9, ignore_eos=True) as stream:
        next(stream)
        view.close()
        (device,) = engine.memory().devices
    _, running, _, preempted, _ = zip(*view.frame["points"], strict=True)
    assert max(running) == max(step.occupancy for step in engine.trace.steps) == 1
    assert sum(preempted) == engine.trace.count("preempt") > 0
    assert (view.frame["map"].count("2"), view.frame["map"].count("1")) == (3, device.evictable_pages)
    assert sum(size for *_, size in view.frame["devices"][0]["parts"]) == device.total_bytes


def test_the_memory_view_ends_with_its_engine(widgets, engine):
    view = widgets.MemoryView(engine)
    engine.close()
    assert view._idle.wait(60) and view.frame["closed"]
    engine.initialize()


def test_the_planner_agrees_with_the_plan_of_the_published_config(widgets, real_configs):
    (folder,) = real_configs.glob("*35B-A3B-GPTQ-Int4")
    planner = widgets.Planner(Config(env_file=False, safety_margin_gb=3))
    settings = {"max_gpu_memory_gb": 32, "max_sequence_length": 250_000, "max_num_seqs": 4}
    planner.choices = planner.choices | settings
    assert planner.plan == plan(Config(env_file=False, model_path=folder, safety_margin_gb=3, **settings))
    assert planner.verdict["fits"] and "room for 1 of the 4" in planner.verdict["headline"]
    planner.choices = planner.choices | {"tensor_parallel_size": 2}
    assert planner.plan.ranks == 2


def test_the_planner_says_why_it_has_no_plan(widgets, tmp_path):
    planner = widgets.Planner(Config(env_file=False, model_path=tmp_path))
    assert planner.plan is None and "config.json" in planner.verdict["headline"]
    planner.choices = planner.choices | {"model_path": "Qwen/Qwen3-0.6B"}
    assert "only 40,960 positions" in planner.verdict["headline"]


def test_a_stopped_profile_keeps_its_finished_lengths(widgets, engine):
    profiler = widgets.Profiler(engine, [64, 900])
    profiler.observe(lambda change: change.new.get("of") == 900 and profiler.stop(), "progress")
    profiler.run().wait()
    assert profiler.progress == {"status": "Stopped."}
    assert [row["length"] for row in profiler.profile.lengths] == [64]
    assert max(step.context for step in engine.trace.steps) <= 256


def test_closed_widgets_are_freed(widgets, engine):
    import ipywidgets

    before = set(ipywidgets.widgets.widget._instances)
    made = [widgets.Chat(engine, max_new_tokens=2).ask("Hi").wait(), widgets.MemoryView(engine)]
    made += [widgets.Planner(Config(env_file=False)), widgets.Profiler(engine)]
    references = list(map(weakref.ref, made))
    del made
    widgets.close_all()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert set(ipywidgets.widgets.widget._instances) == before
