"""json_schema, tool_choice and thinking_budget. The models here are random, so only the masks make replies valid."""

import json
import shutil
import sys

import jsonschema
import pydantic
import pytest

from qwlab import ConfigError, RequestError
from qwlab.lab.tiny import CHAT_TEMPLATE, TURN_END
from qwlab.text.chat import render_chat
from tests.support.engines import EXACT, GREEDY, assert_exact, ids, loop_of, script, true_logprobs, user
from tests.support.fake import FakeWorker

CHAT = [user("Go")]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["é", "社", None, True]}},
}
PARAMETERS = {
    "type": "object",
    "properties": {
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "also": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "until": {"$ref": "#/properties/days"},
    },
    "required": ["unit", "days"],
    "$defs": {"unit": {"type": "string", "enum": ["007", 'deg "C"']}},
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}, {"name": "time"}]
OPENS = CHAT_TEMPLATE.replace("assistant\n", "assistant\n<think>\n")
MAY_OPEN = "{# <think> #}" + CHAT_TEMPLATE
FORMATS = {"xml": "<tool_call> <function=", "json": "<tool_call>", "bare_name": "observation", "bare_json": ""}


@pytest.fixture
def talker(start, copy_of):
    folder = copy_of()

    def talker(template=CHAT_TEMPLATE, **settings):
        (folder / "chat_template.jinja").write_text(template)
        return start(folder, **{"worker": FakeWorker} | settings)

    return talker


def samples(engine, count=20, **options):
    items = [{"messages": CHAT, "seed": seed} for seed in range(count)]
    return engine.batch(items, temperature=1, progress=False, **options)


def scripted(engine, text, **options):
    """The reply of a model that wants to say `text`."""
    prompt = render_chat(engine.tokenizer, CHAT, tools=options.get("tools")).tokens
    script(engine, len(prompt), [*(engine.tokenizer.encode(text) if isinstance(text, str) else text), TURN_END])
    return engine.chat(CHAT, **options)


def assert_valid(reply):
    assert reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_replies_fit_the_schema_through_chunks_and_preemption(talker, overlap):
    tight = talker(num_gpu_blocks=12, max_num_batched_tokens=16)
    replies = samples(tight, json_schema=SCHEMA)
    for reply in replies:
        assert_valid(reply)
    assert tight.trace.count("preempt") > 0 and len({reply.text for reply in replies}) > 15
    assert [r.tokens for r in replies] == [r.tokens for r in samples(talker(max_num_seqs=1), json_schema=SCHEMA)]


def test_the_likeliest_allowed_token_is_chosen_and_company_is_not_held(start, overlap):
    engine, schema = start(max_num_seqs=2), {"type": "integer", "minimum": 100, "maximum": 999}
    free = {"prompt": ids(9, 1), "max_new_tokens": 8} | EXACT
    held, *others = engine.batch([{"prompt": ids(9), "json_schema": schema, "temperature": 0}, free, free])
    lines = true_logprobs(engine.folder, ids(9) + held.tokens)[8:]
    digits = [49 + lines[0, 49:58].argmax(), *(48 + lines[1:3, 48:58].argmax(-1))]
    assert held.tokens == [*digits, TURN_END] and held.text == bytes(digits).decode()
    for other in others:  # the second takes over the seat that had a mask
        assert_exact(engine, ids(9, 1), other)


def test_a_real_model_fills_in_a_pydantic_model(start, smollm2):
    class City(pydantic.BaseModel, extra="forbid"):
        capital: str

    reply = start(smollm2).chat([user("What is the capital of France?")], json_schema=City, temperature=0)
    assert City.model_validate_json(reply.text).capital == "Paris"


@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (MAY_OPEN, "<think>\n")])
def test_the_schema_starts_where_the_thinking_ends(talker, overlap, template, opening):
    reply = scripted(talker(template), opening + "not JSON\n</think>and neither is this", json_schema=SCHEMA)
    assert reply.reasoning == "not JSON"
    assert_valid(reply)


def test_a_reply_with_a_schema_cannot_end_while_thinking(talker, overlap):
    reply = scripted(talker(OPENS), "hm", json_schema=SCHEMA, thinking_budget=9)
    assert reply.reasoning.startswith("hm")
    assert_valid(reply)


def test_a_run_preempted_while_thinking_gets_its_mask_again(talker, overlap):
    engine = talker(OPENS, num_gpu_blocks=8)
    script(engine, 0, [TURN_END] * 128)
    for reply in samples(engine, 4, json_schema={"const": 7}, thinking_budget=40):
        assert reply.text == "7"
    assert engine.trace.count("preempt") > 0


def test_a_closing_tag_in_pieces_does_not_run_into_the_answer(talker, overlap, tmp_path):
    path = next(tmp_path.glob("*/tokenizer.json"))
    saved = json.loads(path.read_text())
    saved["added_tokens"][-1]["content"] = "</other>"  # so that only pieces can spell the tag
    saved["added_tokens"].append(saved["added_tokens"][-1] | {"id": 261, "content": ">So"})
    path.write_text(json.dumps(saved))
    engine = talker(OPENS)
    for tokens in ([*b"a</think>So"], [*b"a</think", 261], [*b"a", 261, *b"</think>"]):
        reply = scripted(engine, tokens, json_schema=SCHEMA, thinking_budget=30)
        assert_valid(reply)
    assert reply.reasoning == "a>So"


def test_with_thinking_off_the_schema_holds_from_the_first_token(talker):
    engine = talker(MAY_OPEN)
    assert scripted(engine, "<think>", json_schema=SCHEMA, thinking=False).tokens[0] == ord("{")


@pytest.mark.parametrize(("template", "opening"), [(OPENS, ""), (MAY_OPEN, "<think>")])
@pytest.mark.parametrize("budget", [0, 1, 2, 7])
def test_thinking_is_closed_at_its_budget(talker, overlap, template, opening, budget):
    reply = scripted(talker(template), opening + "abcdefghijklmnop", thinking_budget=budget)
    assert (reply.reasoning, reply.text) == ("abcdefg"[:budget], "abcdefghijklmnop"[budget + 4 :])


@pytest.mark.parametrize("text", ["<think>ab</think>cdefghij", "no thinking here"])
def test_a_budget_that_is_not_reached_changes_nothing(talker, overlap, text):
    engine = talker(MAY_OPEN)
    assert scripted(engine, text, thinking_budget=3).tokens == [*engine.tokenizer.encode(text), TURN_END]


def test_steps_overlap_until_the_budget_is_near(talker):
    engine = talker(OPENS)
    loop, ahead = loop_of(engine), []
    loop.overlap = True
    script(engine, 0, [97] * 99)
    for _ in engine.stream(CHAT, thinking_budget=10, max_new_tokens=20):
        ahead.append(loop._flight is not None)
    assert all(ahead[:8]) and all(ahead[-4:-1]) and not all(ahead[8:13])


def test_generate_and_plain_prompts_take_the_options_too(talker, overlap):
    engine = talker()
    seq_id = engine.create_sequence(ids(9))
    next(engine.generate(seq_id, 9, temperature=0))  # what ran ahead was not held to the schema
    engine.complete(ids(5), max_new_tokens=5, **GREEDY)
    text = engine.tokenizer.decode(list(engine.generate(seq_id, json_schema=json.dumps(SCHEMA))), True)
    jsonschema.validate(json.loads(text), SCHEMA)
    assert engine.complete("<think>\n", thinking_budget=0, json_schema={"const": 7}).text == "\n</think>\n\n7"


def assert_calls(reply):
    assert (reply.finish_reason, reply.text) == ("tool_calls", "")
    for call in (call["function"] for call in reply.tool_calls):
        wanted = PARAMETERS | {"additionalProperties": False} if call["name"] == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call["arguments"]), wanted)
    return [call["function"]["name"] for call in reply.tool_calls]


@pytest.mark.parametrize("name", FORMATS)
def test_a_required_call_is_made_in_each_format(talker, overlap, name):
    engine = talker("{# tools " + FORMATS[name] + " #}" + CHAT_TEMPLATE)
    names = [assert_calls(reply) for reply in samples(engine, 12, tools=TOOLS, tool_choice="required")]
    assert {name for called in names for name in called} == {"weather", "time"}
    for choice in ("weather", {"type": "function", "function": {"name": "weather"}}):
        assert [assert_calls(reply) for reply in samples(engine, 3, tools=TOOLS, tool_choice=choice)] == [
            ["weather"]
        ] * 3


def test_a_call_as_the_real_template_writes_it_is_allowed(start, copy_of, real_configs):
    folder = copy_of()
    shutil.copy(real_configs / "Qwen3.5-35B-A3B" / "chat_template.jinja", folder)
    engine = start(folder, worker=FakeWorker)
    properties = PARAMETERS["properties"] | {"note": {"type": "string"}}
    tools = [{"name": "weather", "parameters": PARAMETERS | {"properties": properties}}]
    arguments = {"unit": "007", "days": 3, "also": ["007", "007"], "note": " a <b>\n</tool_call> é\n"}
    turn = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"name": "weather", "arguments": arguments}] * 2}
    prompt, whole = (render_chat(engine.tokenizer, chat, tools=tools).tokens for chat in (CHAT, [*CHAT, turn]))
    written = whole[len(prompt) : whole.index(TURN_END, len(prompt))]
    reply = scripted(engine, written, tools=tools, tool_choice="required")
    assert reply.tokens == [*written, TURN_END]
    assert [json.loads(call["function"]["arguments"]) for call in reply.tool_calls] == [arguments] * 2


def test_with_a_schema_and_tools_a_reply_is_either(talker):
    engine = talker("{# tools <tool_call> #}{{ tools }}" + CHAT_TEMPLATE)
    replies = samples(engine, 12, tools=TOOLS, json_schema=SCHEMA)
    for reply in replies:
        (assert_calls if reply.tool_calls else assert_valid)(reply)
    assert {reply.finish_reason for reply in replies} == {"stop", "tool_calls"}
    none = engine.chat(CHAT, tools=TOOLS, tool_choice="none", json_schema=SCHEMA)
    assert_valid(none)
    assert none.prompt_tokens == engine.chat(CHAT, max_new_tokens=1).prompt_tokens < replies[0].prompt_tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": {"enum": {1}}}, "not valid JSON"),
        ({"json_schema": [1]}, "must be an object"),
        ({"json_schema": {"type": "strnig"}}, "strnig"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"json_schema": {}, "ignore_eos": True}, "ignore_eos"),
        ({"thinking_budget": -1}, "thinking_budget"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"function": {"name": "clock"}}, "tools": TOOLS}, "weather, time.*clock"),
        ({"tool_choice": 3, "tools": TOOLS}, "tool_choice must be"),
        ({"tool_choice": "f", "tools": [{"name": "f", "parameters": {"properties": ["a"]}}]}, "properties must be"),
    ],
)
def test_what_cannot_be_enforced_is_refused(talker, options, cause):
    engine = talker("{# tools <tool_call> <function= #}" + CHAT_TEMPLATE)
    with pytest.raises(RequestError, match=cause):
        engine.chat(CHAT, **options)
    assert engine.trace.count("step") == 0


def test_only_a_grammar_needs_llguidance(talker, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    engine = talker(OPENS)
    assert scripted(engine, "abcdefgh", thinking_budget=2).reasoning == "ab"
    with pytest.raises(ConfigError, match="pip install llguidance"):
        engine.chat(CHAT, json_schema={})
