"""Requests shaped as Codex's and Claude Code's, what models really write, and the cache in a long tool loop.

The shapes follow Codex's source and Claude Code's documentation. Neither program is run, and the replies are scripted.
"""

import json

import jsonschema
import pytest

from tests.server.helpers import CHAT, MESSAGES, RESPONSES, TEXT, ask, call, named_events, refusal, tool
from tests.support.agents import STRICT_TEMPLATE, make_agentic
from tests.support.engines import user

CACHED = {"cache_control": {"type": "ephemeral"}}
RUN = tool("run", command="string")
PATCH = "*** Begin Patch\n*** Add File: a.txt\n+hi\n*** End Patch"


def texts(*parts, kind="text", **more):
    return [{"type": kind, "text": part, **more} for part in parts]


def chat(served, said, **fields):
    served.worker.say(said)
    response = ask(served.port, CHAT, {"messages": [user("Go")], "tools": [RUN]} | fields)
    assert response.status == 200, response.text
    reply = json.loads(response.text)
    choice = reply["choices"][0]
    calls = [json.loads(each["function"]["arguments"]) for each in choice["message"].get("tool_calls", ())]
    return choice["message"], calls, choice["finish_reason"], reply["usage"]


def test_a_session_shaped_as_codexs(agentic):
    def message(role, *parts):
        return {"type": "message", "role": role, "content": texts(*parts, kind="input_text")}

    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    body = {
        "model": agentic.server.model,
        "instructions": "You are a coding agent.",
        "input": [message("developer", "Sandbox: on."), message("user", "<cwd>/src</cwd>"), message("user", "Add a.")],
        "tools": [
            {"type": "function", "strict": False, **RUN["function"]},
            {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": grammar},
            {
                "type": "namespace",
                "name": "mcp__docs",
                "description": "",
                "tools": [{"type": "function", "name": "ls"}],
            },
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "store": False,
        "stream": True,
        "reasoning": {"effort": "high", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"id": "1"},
    }
    for said, wanted in [
        (call("run", command="ls"), {"type": "function_call", "name": "run", "arguments": '{"command": "ls"}'}),
        (call("apply_patch", input=PATCH), {"type": "custom_tool_call", "name": "apply_patch", "input": PATCH}),
        (call("mcp__docs__ls"), {"type": "function_call", "namespace": "mcp__docs", "name": "ls"}),
        ("Done.", {"type": "message", "role": "assistant"}),
    ]:
        agentic.worker.say(f"Hm.\n</think>\n\n{said}")
        events = named_events(ask(agentic.port, RESPONSES, body, {"Accept": "text/event-stream"}).text)
        thought, item = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        assert wanted.items() <= item.items() and events[-1]["type"] == "response.completed"
        usage = events[-1]["response"]["usage"]
        result = {"type": f"{item['type']}_output", "call_id": item.get("call_id"), "output": "Exit code: 0"}
        body["input"] += [{**thought, "id": None, "encrypted_content": None}, item, result]
    assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] < 64
    prompt = agentic.worker.prompts[-1]
    assert "You are a coding agent.\n\nSandbox: on." in prompt and PATCH in prompt and "web_search" not in prompt


def test_a_session_shaped_as_claude_codes(agentic):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
    tools = [{"name": "Bash", "description": "Run.", "input_schema": RUN["function"]["parameters"] | schema}]
    body = {
        "model": agentic.server.model,
        "messages": [user(texts("<system-reminder>Today is Monday.</system-reminder>\n", "List files.", **CACHED))],
        "tools": [*tools, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}],
        "metadata": {"user_id": "a"},
        "max_tokens": 32000,
        "stream": True,
        "output_config": {"effort": "high"},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    headers = {"anthropic-version": "2023-06-01", "anthropic-beta": "claude-code-20250219", "x-app": "cli"}
    results = ["a.txt", texts("b.txt"), [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}], "denied", ""]
    for turn, result in enumerate(results):
        billing = f"x-anthropic-billing-header: cc_version=2.1.177; cc_entrypoint=cli; cch={turn}a9f0;"
        body["system"] = [*texts(billing), *texts("You are Claude Code.", "\nBe brief.", **CACHED)]
        agentic.worker.say(f"Hm.\n</think>\n\n{call('Bash', command='ls')}")
        counted = json.loads(ask(agentic.port, f"{MESSAGES}/count_tokens?beta=true", body, headers).text)
        events = named_events(ask(agentic.port, f"{MESSAGES}?beta=true", body, headers).text)
        use, usage = [event["content_block"] for event in events if "content_block" in event][1], events[-2]["usage"]
        assert events[0]["message"]["usage"]["input_tokens"] == counted["input_tokens"]
        assert events[-2]["delta"]["stop_reason"] == "tool_use" and (usage["input_tokens"] < 110 or not turn)
        said = [{"type": "thinking", "thinking": "Hm.", "signature": "qwlab"}, use | {"input": {"command": "ls"}}]
        answer = {"type": "tool_result", "tool_use_id": use["id"], "content": result, "is_error": result == "denied"}
        reminder = {"role": "system", "content": texts(f"{9 - turn} turns left", **CACHED)}
        body["messages"] += [{"role": "assistant", "content": said}, user([answer]), reminder]
    prompt = agentic.worker.prompts[-1]
    assert (
        all(part in prompt for part in ("b.txt", "left out", "Error: denied", "6 turns left")) and "cch" not in prompt
    )


def test_unknown_fields_are_ignored_with_one_line_each(served, caplog):
    body = {"messages": [user("Hi")], "max_tokens": 1, "verbosity": "low", "temprature": 1, "user": "a", "best_of": 1}
    assert [ask(served.port, CHAT, body).status for _ in range(2)] == [200, 200]
    assert caplog.messages == [
        "The field 'verbosity' is ignored.",
        "The field 'temprature' is ignored. Did you mean temperature?",
    ]


@pytest.mark.parametrize(
    ("path", "hint"),
    [("/v1chat/completions", "Add a slash"), ("/v1/v1/messages", "leave it out"), ("/v1/embeddings", "/v1/responses")],
)
def test_a_wrong_base_url_is_told_how_to_mend_it(served, path, hint):
    status, message = refusal(ask(served.port, path, {}))
    assert status == 404 and hint in message


@pytest.mark.parametrize("special", [False, True])
def test_only_the_real_tokens_are_tags_however_they_are_flagged(serve, own_folder, special):
    served, made = serve(make_agentic(own_folder, special=special)), call("run", command="ls")
    real = served.engine.tokenizer.encode
    said = [*b"say </think> so", *real("</think>"), *f"{made}\n".encode(), *real(made)]
    message, calls, reason, _ = chat(served, said)
    assert (message["reasoning"], message["content"], calls) == ("say </think> so", made, [{"command": "ls"}])
    said = [*b"say </think> so", *real(f"</think>\n\n{made}")]
    assert chat(served, said, tool_choice="run")[1:3] == ([{"command": "ls"}], "tool_calls")
    assert chat(served, "a</think>b", stop="think>")[0]["reasoning"] == "a</"
    assert chat(served, "a</think>b <think>", stop=">\n")[0]["content"] == "b <think>"
    served.worker.say("a</think>b")
    assert json.loads(ask(served.port, TEXT, {"prompt": "Hi"}).text)["choices"][0]["text"] == "a</think>b"


def test_a_call_runs_without_the_end_of_thinking_only_if_the_model_ended_its_turn(agentic):
    said = f"Hm.\n{call('run', command='ls')}"
    assert chat(agentic, said)[1:3] == ([{"command": "ls"}], "tool_calls")
    assert chat(agentic, f"{said}</think>No.", stop="</think>")[1:3] == ([], "stop")
    assert chat(agentic, said, max_tokens=len(agentic.engine.tokenizer.encode(said)))[0]["reasoning"] == said


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_without_parallel_calls_the_reply_ends_at_its_first(agentic, choice):
    once = f"Hm.\n</think>\n\n{call('run', command='ls')}"
    said = once + f"\n{call('run', command='again')}" * 20
    _, calls, reason, usage = chat(agentic, said, tool_choice=choice, parallel_tool_calls=False)
    assert (calls, reason) == ([{"command": "ls"}], "tool_calls")
    assert usage["completion_tokens"] == len(agentic.engine.tokenizer.encode(once)) + 1


ZIP = {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}, "required": ["zip"]}
CODE = {"properties": {"code": {"type": "boolean"}}, "required": ["code"]}


@pytest.mark.parametrize("call_format", ["xml", "json"])
@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [CODE, ZIP]},
        {"$ref": "#/$defs/a%20place", "$defs": {"a place": ZIP}},
        {"allOf": [ZIP, {"required": ["zip"]}]},
        {"properties": {"note": {"type": "null"}}, "anyOf": [ZIP]},
        {"anyOf": [ZIP, {"$ref": "#"}], "required": ["zip"]},
        ZIP | {"properties": ZIP["properties"] | {"x": {"$ref": "#/$defs/gone"}, "y": {"type": "strnig"}}},
        ZIP | {"properties": ZIP["properties"] | {"x": {"type": "array", "items": {"pattern": "(?<=a)b"}}}},
        ZIP | {"properties": ZIP["properties"] | {f"p{n}": {"type": "null"} for n in range(1100)}},
    ],
    ids=["oneOf", "$ref", "allOf", "anyOf", "cycle", "broken", "lookbehind", "huge"],
)
def test_types_and_required_keys_hold_whatever_the_schema(serve, own_folder, call_format, schema):
    template = STRICT_TEMPLATE.replace("tool | tojson", "tool.function.name")
    served = serve(make_agentic(own_folder, template if call_format == "xml" else template.replace("<function=", "")))
    asked = {"tools": [{"name": "find", "parameters": schema}], "reasoning_effort": "none"}
    if call_format == "xml":
        said, empty = call("find", zip="10115", days=2), call("find")
    else:
        said, empty = (
            f'<tool_call>\n{{"name": "find", "arguments": {arguments}}}\n</tool_call>'
            for arguments in ('{"zip": "10115", "days": 2}', "{}")
        )
    for choice in "auto", "find":
        assert chat(served, said, **asked, tool_choice=choice)[1] == [{"zip": "10115", "days": 2}]
    message, calls, _, _ = chat(served, empty, **asked, tool_choice="find", max_tokens=len(empty) + 40)
    assert calls != [{}] and ("zip" in str(message) or "code" in str(message) or "note" in str(message))
    for arguments in calls:
        jsonschema.validate(arguments, {"anyOf": [ZIP, CODE]})


def test_a_long_tool_loop_reads_only_what_is_new_and_its_edits_little_more(serve, own_folder):
    served = serve(make_agentic(own_folder), settings={"max_sequence_length": 16384, "max_num_seqs": 2})
    count, page = (lambda text: len(served.engine.tokenizer.encode(text))), served.engine.runtime.plan.page_size
    history = [{"role": "system", "content": "Be thorough. " * 90}, user("Mend it. " * 20)]

    def turn(messages, number=0):
        thought = f"Step {number}. " * 5
        message, _, _, usage = chat(served, f"{thought}\n</think>\n\n{call('run', command=number)}", messages=messages)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return message, cached, usage

    sizes, known = [], 0
    for number in range(16):
        message, cached, usage = turn(history, number)
        assert cached == known
        known = usage["total_tokens"] - 1  # the stop id is never run
        sizes.append(usage["prompt_tokens"])
        history += [message, {"role": "tool", "content": f"line {number}\n" * 8}]
    assert served.engine.runtime.plan.slots < 16  # so snapshots have been evicted

    opening = count("<|im_start|>assistant\n<think>\n")
    unthinking = [*history[:-2], history[-2] | {"reasoning": "", "reasoning_content": ""}, history[-1]]
    assert turn(unthinking)[1] > sizes[-1] - opening - page
    cleared = [*history[:-5], {"role": "tool", "content": "cleared"}, *history[-4:]]
    assert turn(cleared)[1] > sizes[-3] - opening - page
    # The template now drops all the thinking, and another conversation shares only the system turn.
    assert turn([*history, user("Thanks. Now this.")])[1] > sizes[0] - opening - page
    assert turn([history[0], user("Other.")])[1] > count(history[0]["content"]) - page


def test_finished_conversations_are_not_kept_beyond_their_cache(served):
    slots = served.engine.runtime.plan.slots
    for number in range(2 * slots):
        chat(served, "Done.", messages=[user(f"Task {number}")])
    assert 0 < served.engine.status().sessions <= slots


def test_what_anthropics_api_cannot_be_given_does_not_end_a_conversation(served):
    pasted = user([{"type": "image", "source": {}}, *texts("half an emoji: \ud83e")])
    body = {"messages": [user("Hi"), {"role": "assistant", "content": "Yes?"}, pasted], "max_tokens": 1}
    assert ask(served.port, MESSAGES, body).status == 200
    assert "[image: left out, not text]half an emoji: \ufffd" in served.worker.prompts[0]
    for path, fields in (MESSAGES, body), (RESPONSES, {"input": "Hi"}):
        assert "own tools" in ask(served.port, path, fields | {"tools": [{"type": "web_search"}]}).text
