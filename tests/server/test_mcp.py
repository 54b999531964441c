"""The tool loop against real MCP servers, and mcp.json as people write it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from qwlab import ConfigError
from qwlab.cli import chat, main
from qwlab.server.mcp.config import read_mcp_config
from qwlab.server.mcp.rounds import MAX_ROUNDS
from qwlab.server.mcp.tools import McpTools
from tests.server.helpers import (
    CHAT,
    MESSAGES,
    RESPONSES,
    ask,
    call,
    client_of,
    events,
    metric,
    open_scripted,
    send,
    tool,
    until,
)
from tests.support.engines import assert_idle, user

SERVERS = str(Path(__file__).with_name("mcp_servers.py"))
MATHS = {"command": sys.executable, "args": [SERVERS, "maths"]}


def write(folder, **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return folder / "mcp.json"


@contextmanager
def http_server(name):
    with subprocess.Popen([sys.executable, SERVERS, name], stdout=subprocess.PIPE) as process:
        try:
            yield process, f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    with http_server("notes") as (_, url):
        notes = {"url": f"{url}/mcp", "headers": {"X-User": "me"}}
        yield write(tmp_path_factory.mktemp("mcp"), maths=MATHS, notes=notes)


@pytest.fixture(scope="module")
def running(folder, config):
    engine, worker = open_scripted(folder, max_sequence_length=4096)
    with engine, engine.serve(port=0, mcp_config=config) as server, client_of(server.base_url) as client:
        yield engine, worker, server, client


@pytest.fixture
def agent(running):
    """Scripts the model's turns, and gives the whole answer."""
    engine, worker, _, client = running
    worker.prompts.clear()

    def agent(*turns, **options):
        worker.say(*turns)
        return client.chat.completions.create(model="", messages=[user("Hi")], **options)

    agent.worker = worker
    yield agent
    assert not worker.replies
    assert_idle(engine)


def results(answer):
    return [each["result"] for each in answer.choices[0].message.mcp_calls]


def test_the_other_apis_run_the_tools_too(agent, running):
    turns, port = (
        (f"<think>Hm.</think>First.\n{call('maths_add', a=2, b=40)}", "<think>So.</think>Done."),
        running[2].port,
    )
    agent.worker.say(*turns, *turns)
    response = json.loads(ask(port, RESPONSES, {"input": "Hi"}).text)
    message = json.loads(ask(port, MESSAGES, {"messages": [user("Hi")]}).text)
    said = ["Hm.", "First.", "\n\nSo.", "\n\nDone."]
    assert [item["content"][0]["text"] for item in response["output"]] == said
    assert [block[block["type"]] for block in message["content"]] == said and message["stop_reason"] == "end_turn"
    assert response["mcp_calls"][0]["result"] == message["mcp_calls"][0]["result"] == "42"
    counted = json.loads(ask(port, f"{MESSAGES}/count_tokens", {"messages": [user("Hi")]}).text)
    assert counted["input_tokens"] == len(agent.worker.prompt_ids[-2])


def test_tools_of_two_servers_are_run_and_the_client_sees_one_reply(agent, running):
    turns = [f"First.\n{call('maths_add', a=2, b=40)}\n{call('notes_add', text='007')}", call("maths_add", a=1, b=1)]
    answer = agent(*turns, "Done.")
    (choice,), prompts = answer.choices, agent.worker.prompts
    assert (choice.message.content, choice.finish_reason) == ("First.\n\nDone.", "stop")
    assert results(answer) == ["42", "me noted 007", "2"] and choice.message.tool_calls is None
    assert "maths_add\n" in prompts[0] and "notes_add\n" in prompts[0]
    assert "tool\n42<|im_end|>\n<|im_start|>tool\nme noted 007<|im_end|>" in prompts[1]
    assert answer.usage.completion_tokens == sum(len(turn) + 1 for turn in [*turns, "Done."])

    agent.worker.say(*turns, "Done.")
    chunks = events(ask(running[2].port, CHAT, {"messages": [user("Hi")], "stream": True}).text)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content", "") for delta in deltas) == choice.message.content
    assert [each["result"] for delta in deltas for each in delta.get("mcp_calls", ())] == results(answer)
    assert [reason for chunk in chunks if (reason := chunk["choices"][0]["finish_reason"])] == ["stop"]


def test_a_server_that_exits_gives_a_tool_error_and_is_started_again(agent):
    answer = agent(call("maths_crash"), call("maths_add", a=1, b=2), "Done.")
    assert results(answer) == ["Error: maths_crash failed: Connection closed", "3"]  # not the time-out's message
    assert answer.choices[0].message.content == "Done."


def test_the_model_reads_a_tools_own_error(agent):
    (result,) = results(agent(call("maths_add", a="one", b=2), "Oh."))
    assert result.startswith("Error") and result in agent.worker.prompts[1]


def test_the_rounds_are_bounded_and_the_last_has_to_answer(agent):
    answer = agent(*[call("maths_add", a=1, b=1)] * MAX_ROUNDS, "Enough.")
    assert (len(results(answer)), answer.choices[0].message.content) == (MAX_ROUNDS, "Enough.")
    assert ["Call as" in prompt for prompt in agent.worker.prompts] == [True] * MAX_ROUNDS + [False]


def test_max_tokens_covers_all_rounds(agent):
    first = call("maths_add", a=1, b=1)
    answer = agent(first, "Done.", max_tokens=len(first) + 3)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Do", "length")


def test_the_clients_own_tools_go_back_to_it(agent):
    answer = agent(call("maths_add", a=1, b=1), call("notes_add", text="x"), tools=[tool("notes_add", text="string")])
    assert [each.function.name for each in answer.choices[0].message.tool_calls] == ["notes_add"]
    assert (results(answer), answer.choices[0].finish_reason) == (["2"], "tool_calls")


def test_tool_choice_none_runs_nothing(agent):
    message = agent(said := call("maths_crash"), tool_choice="none").choices[0].message
    assert (message.content, "mcp_calls" in message.model_extra) == (said, False)


def test_tool_choice_holds_for_the_first_round_and_a_schema_for_the_answer(agent):
    forced = {"type": "function", "function": {"name": "maths_crash"}}
    answer = agent("No.", '{"a": 1} and so on', tool_choice=forced, response_format={"type": "json_object"})
    assert [each["name"] for each in answer.choices[0].message.mcp_calls] == ["maths_crash"]
    assert answer.choices[0].message.content == '{"a": 1}'


def test_a_client_that_leaves_during_a_tool_ends_the_loop(agent, running):
    port = running[2].port
    agent.worker.say(call("maths_dawdle"))
    done = metric(port, "sequences_total")
    connection = send(port, CHAT, {"messages": [user("Hi")]})
    until(lambda: metric(port, "sequences_total") > done)
    connection.close()
    until(lambda: metric(port, "requests_total", status="499"))
    assert results(agent(call("maths_add", a=1, b=2), "Done.")) == ["3"]
    assert len(agent.worker.prompts) == 3


def test_time_outs_long_results_secrets_and_shutdown(tmp_path, monkeypatch):
    monkeypatch.setenv("QWLAB_API_KEY", "secret")
    monkeypatch.setenv("COLOUR", "red")
    maths = MATHS | {"timeout": 2, "env": {"GIVEN": "${COLOUR}"}, "disabledTools": ["crash"]}
    with (
        http_server("old_notes") as (process, url),
        McpTools(write(tmp_path, maths=maths, notes={"url": f"{url}/sse", "timeout": 2})) as tools,
    ):
        late = tools.submit("maths_dawdle", {})
        assert [tools.call("maths_variable", {"name": name}) for name in ("GIVEN", "QWLAB_API_KEY")] == ["red", "unset"]
        assert tools.call("maths_crash", "{}") == "Error: there is no tool named maths_crash."
        assert tools.call("notes_flood", {}) == "x" * 50_000 + "\n[10,000 more characters were cut]"
        process.kill()
        process.wait()
        assert tools.call("notes_flood", {}).startswith("Error: notes_flood")
        assert late.result() == "Error: maths_dawdle gave no result within 2 seconds."
        pid = int(tools.call("maths_variable", {"name": "pid"}))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize("entry", [{"command": "no-such-program"}, {"command": sys.executable, "args": ["-c", ""]}])
def test_a_server_that_does_not_start_is_named(tmp_path, entry):
    with pytest.raises(ConfigError, match="'broken' cannot be used"):
        McpTools(write(tmp_path, broken=entry))


def test_qwlab_chat_runs_tools(folder, config, monkeypatch, capfd):
    engine, worker = open_scripted(folder, max_sequence_length=4096)
    monkeypatch.setattr(chat, "InferenceEngine", lambda _: engine)
    worker.say(call("maths_add", a=2, b=40), *[call("notes_add", text="x")] * (MAX_ROUNDS - 1), "It is 42.")
    assert main(["chat", "Hi", "--mcp-config", str(config), "--no-env-file"]) == 0
    out, err = capfd.readouterr()
    assert out == "It is 42.\n" and 'Calling maths_add with {"a": 2, "b": 40}' in err
    assert "tool\n42<" in worker.prompts[1] and "Call as" not in worker.prompts[-1]


CLEAN = '{"mcpServers": {\n"a": {"command": "é", "args": ["-y", "8080"]},\n"b": {"url": "http://localhost/mcp"}}}'


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", " // a remark\n").replace("}}}", "},},}").encode(),
        CLEAN.replace("mcpServers", "servers").replace('"url"', '"type": "streamable-http", "serverUrl"').encode(),
        CLEAN.replace('"8080"', "8080").replace('"b"', '"off": {"disabled": true}, "b"').encode(),
    ],
)
def test_mcp_json_as_editors_save_it(tmp_path, data):
    (tmp_path / "mcp.json").write_bytes(data)
    a, b = read_mcp_config(tmp_path / "mcp.json")
    assert (a.type, a.command, a.args, a.cwd) == ("stdio", "é", ("-y", "8080"), str(tmp_path))
    assert (b.type, b.url) == ("http", "http://localhost/mcp")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"a"', "“a”", "line 2"),
        ("é", r"C:\Users", "escape"),
        ("é", r"C:\new", "backslash"),
        ("é", "${NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ('"args"', '"arg"', "did you mean args"),
        ('["-y", "8080"]', '"-y 8080"', '"args": Input should be'),
        ("http:", "file:", "starts with http"),
        ('"url"', '"timeout": 60000, "url"', "seconds"),
        ('"url"', '"headers": {"Key": "a\xa0b"}, "url"', "printable ASCII"),
        ('{"mcp', '```json\n{"mcp', "line 1"),
        (CLEAN, "", "not valid JSON"),
        ("mcpServers", "tools", "must have the form"),
    ],
)
def test_a_mistake_in_mcp_json_is_named(tmp_path, old, new, cause):
    (tmp_path / "mcp.json").write_text(CLEAN.replace(old, new), "utf-8")
    with pytest.raises(ConfigError, match=cause):
        read_mcp_config(tmp_path / "mcp.json")
