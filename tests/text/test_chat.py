import copy
import json
import shutil

import pytest
from transformers import AutoTokenizer

from qwlab.errors import RequestError
from qwlab.text.chat import render_chat
from qwlab.text.parse import ReplyParser
from qwlab.text.tokenizer import Tokenizer

SYSTEM = {"role": "system", "content": "Be brief, café 🦙."}
USER = {"role": "user", "content": "Is it raining?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CHATS = [[USER], [SYSTEM, USER], [SYSTEM, USER, {"role": "assistant", "content": "No."}, USER]]


def calling(arguments, **extra):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call], **extra}


@pytest.fixture(scope="module")
def smol(smollm2):
    return Tokenizer(smollm2)


@pytest.fixture(scope="module")
def with_template(smollm2, tmp_path_factory):
    def make(source):
        folder = tmp_path_factory.mktemp("tokenizer")
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(smollm2 / name, folder)
        (folder / "chat_template.jinja").write_text(source, "utf-8")
        return Tokenizer(folder)

    return make


@pytest.fixture(scope="module", params=["Qwen3.5-35B-A3B-GPTQ-Int4", "Qwen3.5-0.8B"])
def qwen(request, real_configs, with_template):
    """A real Qwen3.5 template over SmolLM2's vocabulary, which has the same turn markers."""
    return with_template((real_configs / request.param / "chat_template.jinja").read_text("utf-8"))


def reference(tokenizer):
    theirs = AutoTokenizer.from_pretrained(tokenizer.folder)
    return lambda chat, **options: theirs.apply_chat_template(chat, add_generation_prompt=True, **options)["input_ids"]


def test_smollm2_prompts_match_transformers(smol):
    theirs = reference(smol)
    for chat in CHATS:
        prompt = render_chat(smol, chat)
        assert (prompt.tokens, prompt.thinking_open) == (theirs(chat), False)


def test_qwen_prompts_match_transformers(qwen):
    theirs = reference(qwen)
    for chat in CHATS:
        for tools in (None, TOOLS):
            assert render_chat(qwen, chat, tools=tools).tokens == theirs(chat, tools=tools)
        for thinking in (True, False):
            prompt = render_chat(qwen, chat, thinking=thinking)
            assert (prompt.tokens, prompt.thinking_open) == (theirs(chat, enable_thinking=thinking), thinking)


def test_openai_shapes_give_the_prompt_of_the_templates_own(qwen):
    arguments, result = {"city": "Zürich", "days": 2}, {"role": "tool", "tool_call_id": "call_1", "content": "dry"}
    parts = [{"type": "text", "text": "Is it "}, {"type": "text", "text": "raining?"}]
    given = [
        SYSTEM | {"role": "developer"},
        USER | {"content": parts},
        calling(json.dumps(arguments), reasoning="Look it up."),
        result,
    ]
    untouched = copy.deepcopy(given)
    plain = [SYSTEM, USER, calling(arguments, reasoning_content="Look it up."), result]
    assert render_chat(qwen, given, tools=TOOLS).tokens == reference(qwen)(plain, tools=TOOLS)
    assert given == untouched


def test_a_call_that_the_template_wrote_is_parsed_back(qwen):
    arguments = {"city": "  007\n", "days": 7, "exact": True, "hours": [1, "2"]}
    prompt = render_chat(qwen, [USER, calling(arguments, reasoning="Hm.", content="One moment.")], tools=TOOLS)
    reply = qwen.decode(prompt.tokens[: prompt.marks[-1]]).split("assistant\n")[-1].removesuffix("<|im_end|>\n")
    parser = ReplyParser(thinking_open=False, tools=TOOLS)
    assert parser.push(reply) == ("Hm.", "One moment.")
    assert [json.loads(call["function"]["arguments"]) for call in parser.tool_calls] == [arguments]


@pytest.mark.parametrize(("chat", "tools"), [([SYSTEM, USER], None), ([SYSTEM, USER], TOOLS), ([USER], TOOLS)])
def test_marks_end_the_system_turn_and_the_final_message(qwen, chat, tools):
    prompt = render_chat(qwen, chat, tools=tools, thinking=True)
    system_end, message_end = prompt.marks
    assert qwen.decode(prompt.tokens[system_end:message_end]) == "<|im_start|>user\nIs it raining?<|im_end|>\n"
    assert qwen.decode(prompt.tokens[message_end:]) == "<|im_start|>assistant\n<think>\n"
    later = render_chat(qwen, [*chat, {"role": "assistant", "content": "No."}, USER], tools=tools)
    assert later.tokens[:message_end] == prompt.tokens[:message_end]


def test_a_prompt_is_tokenised_once(smol, monkeypatch):
    texts, encoding = [], smol.encoding
    monkeypatch.setattr(smol, "encoding", lambda text, **options: texts.append(text) or encoding(text, **options))
    assert len(render_chat(smol, [SYSTEM, USER]).marks) == 2
    assert len(texts) == 1


def test_thinking_can_be_turned_off_where_the_template_has_no_switch(with_template):
    tokenizer = with_template("{{ messages[0].content }}{% if add_generation_prompt %}{{ '<think>\\n' }}{% endif %}")
    assert render_chat(tokenizer, [USER]).thinking_open
    prompt = render_chat(tokenizer, [USER], thinking=False)
    assert (tokenizer.decode(prompt.tokens), prompt.thinking_open) == ("Is it raining?<think>\n\n</think>\n\n", False)


def test_templates_see_options_and_special_tokens(with_template):
    tokenizer = with_template("{{ mood }}{{ eos_token }}")
    prompt = render_chat(tokenizer, [USER], template_options={"mood": "calm"})
    assert tokenizer.decode(prompt.tokens) == "calm<|im_end|>"


def test_calls_and_results_reach_a_template_that_wants_observations(with_template):
    tokenizer = with_template(
        "{{ tools | length }}{% for m in messages if m.role in ('user', 'assistant', 'observation') %}"
        "|{{ m.role }}:{{ m.metadata }}:{{ m.content }}{% endfor %}"
    )
    prompt = render_chat(tokenizer, [USER, calling('{"days": 1}'), {"role": "tool", "content": "dry"}], tools=TOOLS)
    assert tokenizer.decode(prompt.tokens) == '1|user::Is it raining?|assistant:weather:{"days": 1}|observation::dry'


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one"),
        ("Hi", {}, "must be a list"),
        (["Hi"], {}, r"messages\[0\] must be a dict"),
        ([USER, {"role": "usr", "content": "a"}], {}, r"messages\[1\] has the role 'usr'"),
        ([{"role": "user", "text": "a"}], {}, "no content"),
        ([USER | {"content": 3}], {}, "must be a string"),
        (
            [USER | {"content": [{"type": "image_url", "image_url": {}}]}],
            {},
            "is an image, but the engine runs text only",
        ),
        ([USER | {"content": "\ud83e"}], {}, "surrogate"),
        ([USER], {"tools": [{"type": "function"}]}, "function name"),
        ([USER], {"tools": TOOLS}, "no place for tools"),
        ([USER], {"thinking": "no"}, "thinking"),
        ([USER], {"template_options": {"chat_template": "x"}}, "chat_template"),
    ],
)
def test_a_bad_request_names_its_cause(smol, messages, options, cause):
    with pytest.raises(RequestError, match=cause):
        render_chat(smol, messages, **options)


def test_a_checkpoint_without_a_template_says_so(tmp_path):
    with pytest.raises(RequestError, match="no chat template"):
        render_chat(Tokenizer(tmp_path), [USER])
