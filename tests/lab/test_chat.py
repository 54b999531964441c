"""The chat widget's side in the kernel, with no browser."""

import json
import math
import random
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from qwlab import ConfigError, EngineError, Piece, RequestError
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
    (step,) = spans[5].steps
    assert (step.at, [choice.token for choice in step.likeliest]) == (5, list(expected.top_logprobs[5]))


def test_a_character_of_several_tokens_shows_each_with_its_own_alternatives(widgets, engine):
    from qwlab.lab.widgets.spans import Spans

    tokens, other = list("龘".encode()), "龙".encode()[2]
    tops = [{token: math.log(0.5), other: math.log(0.25)} for token in tokens]
    (span,) = Spans(engine.tokenizer).add(Piece("龘", "", tokens, None, [math.log(0.5)] * 3, tops))
    assert (span.text, span.probability) == ("龘", 0.125)
    assert [step.taken.spelling for step in span.steps] == [r"\xe9", r"\xe9\xbe", "龘"]
    assert [choice[1:] for choice in span.steps[2].likeliest] == [("龘", 0.5), ("龙", 0.25)]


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


def test_a_message_that_is_stopped_while_it_is_read_is_given_back(widgets, engine, monkeypatch):
    chat = widgets.Chat(engine)
    after_steps(engine, monkeypatch, 2, chat.stop)
    chat.ask("a" * 900).wait()
    assert (chat.messages, chat.turns, chat.notice["returned"], engine.trace.count("step")) == ([], [], "a" * 900, 2)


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
    assert [(span.text, len(span.steps[0].likeliest)) for span in turn["spans"]] == [(HOSTILE, 5)] * 3


def test_a_mistake_shows_in_the_chat_and_costs_it_nothing(widgets, engine):
    with pytest.raises(RequestError, match="did you mean temperature"):
        widgets.Chat(engine, temprature=1)
    chat = widgets.Chat(engine, max_new_tokens=2)
    for question, cause in (("a" * 5000, "do not fit"), ("\ud83d", "surrogate")):
        notice = chat.ask(question).wait().notice
        assert notice["failed"] and cause in notice["text"] and not chat.messages and not chat.turns
        json.dumps(notice, ensure_ascii=False).encode()
    assert not chat.ask("Hi").wait().notice and len(chat.messages) == 2
    engine.close()
    assert "is closed" in chat.ask("Hi").wait().notice["text"] and len(chat.turns) == 1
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


def questions(chat):
    return [message["content"] for message in chat.messages if message["role"] == "user"]


@pytest.mark.parametrize("at", [0, 17])
@pytest.mark.parametrize("typed", [False, True])
def test_a_branch_equals_a_fresh_run_on_the_same_prefix(widgets, engine, at, typed):
    chat = widgets.Chat(engine, **SAMPLED).ask("a question " * 5).wait()
    (first,) = chat.replies
    choice = "龘 x" if typed else next(token for token in first.top_logprobs[at] if token != first.tokens[at])
    (branch,) = chat.branch(at, choice).wait().replies
    kept = first.tokens[:at] + (list(choice.encode()) if typed else [choice])
    prompt = list(b"user\n" + b"a question " * 5)
    prompt = [257, *prompt, 258, *b"\n", 257, *b"assistant\n"]  # ChatML
    assert branch.cached_tokens >= 64 and branch.prompt_ids == prompt

    engine.clear_cache()
    fresh = engine.complete(prompt + kept, logprobs=0, **SAMPLED)
    assert fresh.cached_tokens == 0 and branch.tokens == kept + fresh.tokens
    assert branch.logprobs[len(kept) :] == pytest.approx(fresh.logprobs, abs=1e-4)
    assert branch.text == engine.tokenizer.decode(branch.tokens, skip_special_tokens=True)
    assert "".join(span.text for span in chat.turns[0]["spans"]) == branch.text
    assert (chat.turns[0]["version"], chat.switch(-1).replies) == (2, [first])


def test_a_branch_may_end_the_reply_or_go_on_inside_a_character(widgets, engine):
    chat = widgets.Chat(engine, max_new_tokens=2, logit_bias={0x98: 100}).ask("Hi").wait()
    chat.branch(0, "龙").wait()
    assert chat.branch(1, 0xBE).wait().replies[0].text == "龘\ufffd"  # e9 be, and then 98 twice
    (ended,) = chat.branch(3, 258).wait().replies
    assert (ended.text, ended.tokens[-1], ended.finish_reason) == ("龘", 258, "stop")
    with pytest.raises(RequestError, match="from 0 to 3"):
        chat.branch(4, "x")
    assert "not empty" in chat.branch(0, "").wait().notice["text"] and chat.replies == [ended]


def test_a_branch_inside_the_thinking_keeps_to_its_budget(widgets, engine):
    chat = widgets.Chat(engine, max_new_tokens=20, thinking_budget=6, logit_bias={ord("x"): 100}).ask("Hi").wait()
    (reply,) = chat.branch(0, "<think>ab").wait().replies
    assert (reply.reasoning, set(reply.text)) == ("abxxx", {"x"})


def test_turns_are_edited_regenerated_and_removed_and_nothing_is_lost(widgets, engine):
    chat = widgets.Chat(engine, **SAMPLED | {"max_new_tokens": 6}).ask("One").wait().ask("Two").wait()
    one, two = chat.replies
    assert questions(chat.edit("Uno", 0).wait()) == ["Uno"]
    assert chat.switch(1).replies == [one, two]
    assert chat.regenerate().wait().replies[1].tokens != two.tokens and chat.turns[1]["versions"] == 2
    chat.switch(-1).remove(0)
    assert (questions(chat), chat.replies) == (["Two"], [two])
    chat.undo()
    assert chat.replies == [one, two]
    chat.clear()
    chat.undo()
    assert chat.replies == [one, two] and len(chat.conversation.turns) == 4


def test_messages_that_the_caller_adds_are_part_of_the_prompt(widgets, engine):
    chat, given = (
        widgets.Chat(engine, **SAMPLED),
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
    )
    chat.messages += given
    expected = engine.chat([*given, {"role": "user", "content": "c"}], **SAMPLED)
    assert chat.ask("c").wait().replies[0].tokens == expected.tokens


def test_older_turns_get_their_tokens_when_asked(widgets, engine):
    chat = widgets.Chat(engine, max_new_tokens=2, logit_bias={HOSTILE_ID: 100})
    for _ in range(5):
        chat.ask("Hi").wait()
    assert [turn["plain"] for turn in chat.turns] == [True, False, False, False, False]
    chat._hear({"type": "tokens", "id": chat.turns[0]["id"]})
    assert [span.steps[0].at for span in chat.turns[0]["spans"]] == [0, 1]


def test_a_conversation_is_saved_with_its_branches_and_goes_on(widgets, engine, tmp_path):
    path = tmp_path / "chat.json"
    chat = widgets.Chat(engine, "Be brief.", path=path, **SAMPLED).ask("One").wait().branch(2, "typed").wait()
    chat.ask("Two").wait()
    assert json.loads(path.read_text(), parse_constant=pytest.fail)["version"] == 2
    loaded = widgets.Chat(engine, **SAMPLED)
    loaded.load(path)
    assert (loaded.messages, loaded.turns) == (chat.messages, chat.turns)
    assert loaded.switch(1, 0).replies == [replace(reply, prompt_ids=[]) for reply in chat.switch(1, 0).replies]
    assert loaded.branch(1, 65).wait().replies[0].tokens == chat.branch(1, 65).wait().replies[0].tokens
    assert widgets.Chat(engine, path=path).turns == chat.turns


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content.update(version=3), "later qwlab"),
        (lambda content: content.update(kind="Recording"), "holds a Recording"),
        (lambda content: content.update(opening="text"), "cannot be read"),
        (lambda content: content["turns"][0].update(parent=1), "before its parent"),
        (lambda content: content["turns"][0].update(question=None), "not text"),
        (lambda content: content["turns"][0]["reply"]["tokens"].pop(), "differ in number"),
    ],
)
def test_a_damaged_file_is_refused_and_the_conversation_stays(widgets, engine, tmp_path, spoil, cause):
    chat, path = widgets.Chat(engine, max_new_tokens=2).ask("Hi").wait(), tmp_path / "chat.json"
    chat.save(path)
    spoil(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    for load in (chat.load, lambda path: widgets.Chat(engine, path=path)):
        with pytest.raises(ConfigError, match=cause):
            load(path)
    assert questions(chat) == ["Hi"] and json.loads(path.read_text()) == content


def test_the_save_button_asks_before_it_replaces_another_file(widgets, engine, tmp_path):
    chat, path = widgets.Chat(engine), tmp_path / "notes.txt"
    path.write_text("mine")
    chat._hear({"type": "save", "path": str(path), "overwrite": False})
    assert "exists" in chat.notice["text"] and path.read_text() == "mine"
    chat._hear({"type": "save", "path": str(path), "overwrite": True})
    assert "Conversation" in path.read_text()


MARKDOWN = [
    "# A", "text **b** `c`", "- one", "1. two", "   - three", "> q", "```py", "```", "", "", "a|b", "-|-", "    code",
    "![a](/x.png)", "[a](javascript:1)", "<http://127.0.0.1/>", "[r]: /x", "[r]", '```" onclick="1', "<img src=x>",
    HOSTILE,
]  # fmt: skip


def test_markdown_has_only_harmless_tags_however_it_arrives(widgets):
    from qwlab.lab.widgets.markdown import Blocks

    seen = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: seen.update([tag, *(f"@{name}" for name, _ in attributes)])
    for seed in range(200):
        draw, blocks = random.Random(seed), Blocks()
        lines = [line + "\n" for line in draw.choices(MARKDOWN, k=12)]
        for line in lines:
            blocks.add(line)
        assert blocks.html == Blocks("".join(lines)).html
        parser.feed("".join(blocks.html))
    allowed = "p br h1 strong code pre ul ol li blockquote table thead tbody tr th td @class @start"
    assert {"table", "pre", "strong"} <= seen <= set(allowed.split())
