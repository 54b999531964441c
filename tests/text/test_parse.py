import json
import random
import time

import pytest

from qwlab.text import parse as parsing
from qwlab.text import tool_formats
from qwlab.text.parse import ReplyParser

SCHEMA = {
    "properties": {
        "s": {"type": "string"},
        "i": {"type": "integer"},
        "x": {"type": "number"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"$ref": "#/$defs/Code"},
    },
    "$defs": {"Code": {"enum": ["1", "2"]}},
}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
JSON_CALL = '<tool_call>\n{"name": "run", "arguments": {"i": 1}}\n</tool_call>'


def xml_call(**values):
    inside = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=run>\n{inside}</function>\n</tool_call>"


def run(pieces, thinking_open, tools, turn_ended=False):
    parser = ReplyParser(thinking_open=thinking_open, tools=tools)
    reasoning, content = zip(*map(parser.push, pieces), parser.finish(turn_ended=turn_ended), strict=True)
    return "".join(reasoning), "".join(content), [call["function"]["arguments"] for call in parser.tool_calls]


def parse(text, thinking_open=False, tools=TOOLS, turn_ended=False):
    """Reasoning, content and each call's arguments, which must be the same however the text is cut."""
    whole = run([text], thinking_open, tools, turn_ended)
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert run(pieces, thinking_open, tools, turn_ended) == whole, pieces
    return whole[0], whole[1], [json.loads(arguments) for arguments in whole[2]]


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize(
    ("text", "thinking_open", "reasoning", "content"),
    [
        ("plan</think>ok", True, "plan", "ok"),
        ("plan", True, "plan", ""),
        ("plan</thi", True, "plan</thi", ""),
        ("ok", False, "", "ok"),
        ("<think>\na\n\nb\n</think>\n\n  ok\n", False, "a\n\nb", "  ok\n"),
        ("<think>\nplan</think>ok", True, "plan", "ok"),
        ("\n <th", False, "", "\n <th"),
        ("Use <think> and </think>.", False, "", "Use <think> and </think>."),
        (f"{JSON_CALL}</think>ok", True, JSON_CALL, "ok"),
    ],
)
def test_reasoning_and_content_go_to_their_own_fields(text, thinking_open, reasoning, content, tools):
    assert parse(text, thinking_open, tools) == (reasoning, content, [])


def test_ordinary_text_is_not_held_back():
    parser = ReplyParser(thinking_open=True, tools=TOOLS)
    pieces = ["plan", "</think>", '{"a"', " <tool_call> is"]
    assert list(map(parser.push, pieces)) == [("plan", ""), ("", ""), ("", '{"a"'), ("", " <tool_call> is")]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("s", "007", "007"),
        ("s", "  x\n", "  x\n"),
        ("s", "", ""),
        ("s", "null", "null"),
        ("s", '{"a": 1}', '{"a": 1}'),
        ("s", "a </parameter> b </tool_call> c", "a </parameter> b </tool_call> c"),
        ("s", "{}</tool_call>" * 5, "{}</tool_call>" * 5),
        ("i", "7", 7),
        ("i", "007", 7),
        ("i", "7.0", 7),
        ("i", "seven", "seven"),
        ("x", "2.5", 2.5),
        ("x", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '[1, "a"]', [1, "a"]),
        ("items", "['a', None]", ["a", None]),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("code", "1", "1"),
        ("undeclared", "12", 12),
    ],
)
def test_bare_values_get_their_declared_types(key, written, value):
    [arguments] = parse(xml_call(**{key: written}))[2]
    assert (arguments, type(arguments[key])) == ({key: value}, type(value))


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Wait.\n\n{xml_call(i=1, s='a')}\n{xml_call()}\n", "Wait.", [{"i": 1, "s": "a"}, {}]),
        (f"{JSON_CALL}\n{JSON_CALL}\nDone.", "\nDone.", [{"i": 1}, {"i": 1}]),
        ('<tool_call>{"name": "run", "arguments": {"s": "</tool_call>"}}</tool_call>', "", [{"s": "</tool_call>"}]),
        (
            '<tool_call>{"name": "run", "arguments": "{\\"i\\": \\"7\\", \\"s\\": 7}"}</tool_call>',
            "",
            [{"i": 7, "s": "7"}],
        ),
        ('run\n{"i": 1}run\n{"i": 2}', "", [{"i": 1}, {"i": 2}]),
        ('{"name": "run", "parameters": {"i": 1}}\n', "", [{"i": 1}]),
        (f"<tool_call>{{oops</tool_call>\n{JSON_CALL}", "<tool_call>{oops</tool_call>", [{"i": 1}]),
    ],
)
def test_each_familys_calls_are_found(text, content, calls):
    assert parse(text) == ("", content, calls)
    assert parse(f"plan\n</think>\n\n{text}", thinking_open=True) == ("plan", content, calls)
    assert parse(text, tools=None) == ("", text, [])


def test_blank_space_before_a_bare_call_is_framing():
    assert parse(' \nrun\n{"i": 1}Done.') == ("", "Done.", [{"i": 1}])


def test_calls_have_openais_shape():
    parser = ReplyParser(thinking_open=False, tools=TOOLS)
    parser.push(JSON_CALL * 2)
    first, second = parser.tool_calls
    assert first == {"id": first["id"], "type": "function", "function": {"name": "run", "arguments": '{"i": 1}'}}
    assert first["id"] != second["id"]


@pytest.mark.parametrize(
    "call", [f"Hm. {xml_call(s='a')}", JSON_CALL, 'run\n{"i": 1}', '{"name": "run", "parameters": {"i": 1}}']
)
def test_a_call_that_is_cut_off_comes_back_as_content(call):
    for length in range(len(call)):
        assert run(call[:length], False, TOOLS) == ("", call[:length], [])


@pytest.mark.parametrize(
    "text",
    [
        JSON_CALL.replace("run", "walk"),
        JSON_CALL.replace("1", "NaN"),
        JSON_CALL.replace('{"i": 1}', "[1]"),
        JSON_CALL.replace("arguments", "args"),
        xml_call(s="a", i=1).replace("</parameter>", "", 1),
        xml_call(s="a").replace("</function>", ""),
        '{"name": "run"}',
        "run\nfor the hills ",
    ],
)
def test_what_is_not_a_call_comes_back_as_content(text):
    assert parse(text) == ("", text, [])


def test_random_replies_lose_no_words_however_they_are_cut():
    rng, calls = random.Random(0), 0
    parts = ["<think>", "</think>", "<tool_call>", "</tool_call>", "\n", " ", "<", "§", "run", "{}", JSON_CALL]
    parts += ["<function=run>", "\n<parameter=s>\n", "</parameter>", "</function>", xml_call(s="§")]
    for _ in range(200):
        text = "".join(rng.choices(parts, k=rng.randrange(8)))
        reasoning, content, found = parse(text, thinking_open=rng.random() < 0.3, turn_ended=rng.random() < 0.7)
        assert f"{reasoning}{content}{found}".count("§") == text.count("§")
        calls += len(found)
    assert calls > 20


TWO = xml_call(s="a\n", i=1)
BOTH = {"s": "a\n", "i": 1}


def without(text, part, nth=0):
    pieces = text.split(part)
    return part.join(pieces[: nth + 1]) + part.join(pieces[nth + 1 :])


@pytest.mark.parametrize(
    "text",
    [
        *(without(TWO, part) for part in ("<tool_call>\n", "\n</tool_call>", "</function>\n")),
        *(without(TWO, "</parameter>\n", nth) for nth in (0, 1)),
        f"<tool_call>\n{json.dumps({'name': 'run', 'arguments': BOTH})}",
        f"{json.dumps({'name': 'run', 'arguments': BOTH})}\n</tool_call>",
    ],
)
def test_a_call_that_lacks_one_tag_is_a_call_if_the_turn_ended(text):
    assert parse(text, turn_ended=True) == ("", "", [BOTH])
    assert parse(f"So.\n\n{text}\n{TWO}\n{text}\n", turn_ended=True) == ("", "So.", [BOTH] * 3)
    assert parse(f"Hm.\n{text}", thinking_open=True, turn_ended=True) == ("Hm.", "", [BOTH])
    assert parse(f"So.\n{text}") == ("", f"So.\n{text}", [])


@pytest.mark.parametrize(
    "text",
    [
        "Wrap it in <tool_call> and </tool_call>.",
        "It begins with <tool_call>\n<function=run>",
        "<function=run>\n</function>",
        "Write <function=run></function></tool_call>",
        f"```\n{without(TWO, '<tool_call>')}\n```",
        f"{without(TWO, '</tool_call>')} is how it looks.",
        TWO[: TWO.index("</function>")],
        xml_call(s="a", i=1).replace("=i>", "=s>"),
        'So:\n{"name": "run", "arguments": {}}',
    ],
)
def test_prose_about_calls_stays_prose(text):
    assert parse(text, turn_ended=True) == ("", text, [])


def test_an_argument_may_quote_a_whole_call():
    quoted = f"Like this:\n{xml_call(i=2, x=3)}\nand so on."
    assert parse(xml_call(s=quoted, i=1), turn_ended=True) == ("", "", [{"s": quoted, "i": 1}])


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"Hm.\n{TWO}\n{TWO}\n", "Hm.", "", 2),
        (f"{TWO}\nNo.\n{TWO}", f"{TWO}\nNo.", "", 1),
        (f"{TWO}\nNo.", f"{TWO}\nNo.", "", 0),
        (f"Hm.\n{TWO}\n</think>\n\nNo.", f"Hm.\n{TWO}", "No.", 0),
        (f"{TWO}</think>", TWO, "", 0),
    ],
)
def test_a_call_made_while_thinking_runs_only_if_it_ends_the_turn(text, reasoning, content, calls):
    assert parse(text, thinking_open=True, turn_ended=True) == (reasoning, content, [BOTH] * calls)
    assert parse(text, thinking_open=True)[2] == []


def test_a_union_is_typed_by_the_variant_that_the_call_fits():
    variants = [{"properties": {"by": {"const": by}, "id": {"type": by}}} for by in ("string", "integer")]
    tools = [{"name": "run", "parameters": {"oneOf": variants}}]
    assert [parse(xml_call(by=by, id=7), tools=tools)[2][0]["id"] for by in ("string", "integer")] == ["7", 7]


@pytest.mark.parametrize("thinking_open", [False, True])
@pytest.mark.parametrize(
    ("opening", "loop"),
    [
        ("", TWO.replace("run", "walk")),
        ("", JSON_CALL.replace("run", "walk")),
        ("", JSON_CALL.replace("}}", "}")),
        ("", TWO[:-30]),
        ("", "<tool_call>"),
        *((opening, "\n" * 9) for opening in ("", "a", "run", "<tool_call>", TWO[:45], TWO, '{"name"')),
    ],
)
def test_a_reply_that_loops_is_parsed_in_linear_time(monkeypatch, opening, loop, thinking_open):
    parsed, real = [], tool_formats.parse_tagged
    for module in parsing, tool_formats:
        monkeypatch.setattr(
            module, "parse_tagged", lambda body, *a, **k: parsed.append(len(body)) or real(body, *a, **k)
        )
    pieces = [opening, *[loop[at : at + 9] for at in range(0, len(loop), 9)] * (100_000 // len(loop))]
    start = time.process_time()
    reasoning, content, calls = run(pieces, thinking_open, TOOLS, turn_ended=True)
    assert sum(parsed) < 40 * 100_000 and time.process_time() - start < 10
    assert calls or (reasoning + content).strip() == "".join(pieces).strip()


def test_unions_that_multiply_are_followed_only_so_far():
    wide = {"properties": {f"p{n}": {} for n in range(500)}}
    unions = [{"anyOf": [{"$ref": "#/$defs/wide"}, {"$ref": "#"}] * 20}] * 200
    tools = [{"name": "run", "parameters": SCHEMA | {"allOf": unions, "$defs": {"wide": wide}}}]
    start = time.process_time()
    assert run([xml_call(s="7", i="7")], False, tools)[2] == ['{"s": "7", "i": 7}'] and time.process_time() - start < 5
