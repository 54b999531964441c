import json
import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest
import torch

from qwlab import Config, InferenceEngine, Piece, QwlabError, plan
from qwlab.cli import COMMANDS, main, make_parser, prompts
from qwlab.cli.chat import show
from qwlab.cli.flags import read_config
from qwlab.cli.terminal import harmless
from qwlab.lab.tiny import make_tiny, reference_model
from qwlab.settings import SETTINGS
from tests.support.pictures import ask, picture

QWLAB = [sys.executable, "-m", "qwlab"]
GREEDY = ["--temperature", "0", "--max-new-tokens", "12", "--ignore-eos"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tiny"), "qwen3", num_hidden_layers=1, max_position_embeddings=32768)


@pytest.fixture(autouse=True)
def no_settings(monkeypatch, tmp_path, request):
    for setting in SETTINGS:
        monkeypatch.delenv(setting.name.upper(), raising=False)
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath), prepend=os.pathsep)
    monkeypatch.setenv("DEVICE", "cpu")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def qwlab(tiny, capsys, monkeypatch, tmp_path):
    def run(command, *args, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        capsys.readouterr()
        with open(tmp_path / "stdin") as file:
            monkeypatch.setattr(sys, "stdin", file)
            status = main([command, "--model", str(tiny), *map(str, args)])
        return status, *capsys.readouterr()

    return run


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def test_help_loads_no_heavy_library():
    program = "import sys\nfrom qwlab.cli import main\ntry: main(['chat', '--help'])\nfinally: print(*sys.modules)"
    text, _, modules = subprocess.check_output([sys.executable, "-c", program], text=True).strip().rpartition("\n")
    words = set(modules.split())
    assert "--max-gpu-memory-gb" in text and "qwlab.cli" in words
    assert not words & {"torch", "triton", "transformers", "pandas", "matplotlib", "aiohttp", "prompt_toolkit", "mcp"}


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_flag_for_every_setting(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    words = capsys.readouterr().out.split()
    assert {"--model", *("--" + setting.name.replace("_", "-") for setting in SETTINGS)} <= set(words)


def test_the_example_file_has_every_setting(request):
    words = re.findall(r"\w+", (request.config.rootpath / ".env.example").read_text("utf-8"))
    assert {setting.name.upper() for setting in SETTINGS} <= set(words)


def test_a_flag_beats_the_environment_and_the_file(monkeypatch, tmp_path):
    def config(*flags):
        return read_config(make_parser().parse_args(["plan", *flags]))

    (tmp_path / ".env").write_text("BLOCK_SIZE=4\nMAX_NUM_SEQS=3\n")
    monkeypatch.setenv("BLOCK_SIZE", "8")
    chosen = config("--block-size", "32", "--prefix-cache", "off")
    assert (chosen.block_size, chosen.prefix_cache, chosen.max_num_seqs) == (32, False, 3)
    assert (config().block_size, config("--no-env-file").max_num_seqs) == (8, None)
    assert config().model_is_default and not config("--model", "Qwen/Qwen3.5-0.8B").model_is_default


def test_complete_gives_the_tokens_of_transformers_in_order(qwlab, tiny, tmp_path):
    (tmp_path / "whole").write_text("a\nfile\n")
    (tmp_path / "lines").write_text("one\n\ntwo\n")
    status, out, _ = qwlab(
        "complete",
        "typed",
        "-",
        "--file",
        "whole",
        "--lines",
        "lines",
        "--json",
        "--logprobs",
        2,
        *GREEDY,
        stdin=b"piped\n",
    )
    replies, model = records(out), reference_model(tiny)
    assert status == 0 and [reply["prompt"] for reply in replies] == ["typed", "piped", "a\nfile", "one", "two"]
    for reply in replies:
        with torch.no_grad():
            logits = model(torch.tensor([[*reply["prompt"].encode(), *reply["tokens"]]])).logits[0, -13:-1]
        assert reply["tokens"] == logits.argmax(-1).tolist()
        assert reply["logprobs"] == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4)


def test_json_lines_are_prompts_or_messages_with_their_own_options(qwlab, tmp_path):
    lines = [{"prompt": "one", "max_new_tokens": 3}, {"messages": [{"role": "user", "content": "two"}]}, "three"]
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-16")
    status, out, _ = qwlab("complete", "--jsonl", "in.jsonl", "--json", *GREEDY)
    one, two, three = (reply["tokens"] for reply in records(out))
    plain = [reply["tokens"] for reply in records(qwlab("complete", "one", "three", "--json", *GREEDY)[1])]
    assert status == 0 and [one, three] == [plain[0][:3], plain[1]]
    assert two == records(qwlab("complete", "two", "--chat", "--json", *GREEDY)[1])[0]["tokens"]
    assert "use --jsonl" in qwlab("complete", "--lines", "in.jsonl", *GREEDY)[2]


@pytest.mark.parametrize(("line", "cause"), [("{'prompt': 1}", "not valid JSON"), ('{"text": "a"}', "must be an obj")])
def test_a_json_line_that_is_no_prompt_is_named(qwlab, line, cause):
    status, out, err = qwlab("complete", "--jsonl", "-", stdin=f'"a"\n\n{line}'.encode())
    assert (status, out) == (1, "") and "line 3" in err and cause in err


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--max-tokens=8", "--max-new-tokens"),
        ("--max-model-len", "--max-sequence-length"),
        ("--prompts", "--lines"),
        ("--temprature", "--temperature"),
    ],
)
def test_another_engines_flag_gets_ours_named(theirs, ours, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["complete", theirs, "8"])
    assert f"Did you mean {ours}?" in capsys.readouterr().err


def test_replies_are_written_as_they_end_and_ctrl_c_keeps_them(tiny, tmp_path):
    lengths = [2, 30000, 1]
    (tmp_path / "in").write_text("\n".join(json.dumps({"prompt": "a", "max_new_tokens": n}) for n in lengths))
    command = [*QWLAB, "complete", "--jsonl", "in", "--json", "--ignore-eos", "--model", tiny]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=hear_interrupts) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        replies = records(first + process.stdout.read())
        assert process.wait(60) == 130
    assert [(reply["index"], len(reply["tokens"])) for reply in replies] == [(0, 2), (2, 1)]


def test_only_replies_go_to_standard_output(qwlab):
    first, second = (harmless(reply["text"]) for reply in records(qwlab("complete", "a", "b", "--json", *GREEDY)[1]))
    assert qwlab("complete", "a", "b", *GREEDY)[:2] == (0, f"{first}\n{second}\n")
    status, out, err = qwlab("complete", *GREEDY, stdin=b"a")
    assert (status, out) == (0, f"{first}\n")
    assert "12 tokens at" in err and "Cut off by the length limit" in err


@pytest.mark.parametrize("command", [["complete", "--chat"], ["chat"]])
def test_a_reply_cannot_drive_the_terminal(qwlab, command):
    noise = ["hi", "--temperature", 100, "--seed", 1, "--max-new-tokens", 1000, "--ignore-eos"]
    assert "\x1b" in records(qwlab("complete", "--chat", "--json", *noise)[1])[0]["text"]
    _, out, _ = qwlab(*command, *noise)
    assert "\\x1b" in out and not set(out) & set("\x1b\x07\x08\r")


def test_control_characters_are_spelt_out_and_text_is_not():
    assert harmless("\x1b]52;c\x07\x9b2J\r\u202e") == r"\x1b]52;c\x07\x9b2J\r\u202e"
    assert harmless(text := "é社 👩\u200d🔬\tשלום\n") == text


def test_chat_answers_one_message_and_reports_speed_and_memory(qwlab, tiny):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A book.\n\nWhy?"}]
    with InferenceEngine(Config(model_path=tiny)) as engine:
        expected = engine.chat(messages, temperature=0, max_new_tokens=12, ignore_eos=True)
    status, out, err = qwlab("chat", "Why?", "--system", "Be brief.", "--file", "-", *GREEDY, stdin=b"A book.\n")
    assert (status, out) == (0, harmless(expected.text) + "\n")
    assert f"tokens/s; prompt of {expected.prompt_tokens}," in err and "GiB" in err


def test_thinking_is_shown_apart(capsys):
    show([Piece("", "let me", []), Piece("4", " see\x1b", []), Piece("2", "", [], "stop")])
    assert tuple(capsys.readouterr()) == ("42\n", "Thinking: let me see\\x1b\n\n")


def test_plan_prints_the_plan_and_fails_if_it_does_not_fit(qwlab, tiny):
    expected = plan(Config(model_path=tiny, device="cuda", max_gpu_memory_gb=24))
    assert qwlab("plan", "--device", "cuda", "--max-gpu-memory-gb", 24)[:2] == (0, f"{expected!r}\n")
    status, out, _ = qwlab("plan", "--device", "cuda", "--max-gpu-memory-gb", 2.5)
    assert status == 1 and "MAX_GPU_MEMORY_GB=3" in out


def test_check_exits_with_its_verdict(qwlab):
    status, out, _ = qwlab("check", "--tokens", 32, "--layers")
    assert status == 0 and "PASSED" in out and "blocks.0.ffn (dense)" in out
    status, out, _ = qwlab("check")
    assert status == 1 and "nonsense" in out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["complete", "a", "--block-size", "3"], "BLOCK_SIZE"),
        (["complete", "a", "--model", "no\x1b[2Jwhere"], "no folder"),
        (["complete", "a", "--model", ""], "--model is empty"),
        (["complete", "a", ""], "Prompt 2 is empty"),
        (["complete"], "standard input is empty"),
        (["complete", "-", "--lines", "-"], "only once"),
        (["complete", "--file", "absent\x1b"], "Cannot read absent\\x1b"),
        (["complete", "--file", "."], "Cannot read ."),
        (["complete", "a", "--logprobs", "1"], "needs --json"),
        (["complete", "a", "--temperature", "-1"], "temperature must be"),
        (["complete", "caf\udce9"], "wrong encoding"),
        (["complete", "a" * 40, "--max-sequence-length", "32"], "Raise MAX_SEQUENCE_LENGTH"),
        (["chat", " "], "message is empty"),
        (["check", "--tokens", "3"], "16 or more"),
        (["check", "--tensor-parallel-size", "2"], "one device"),
        (["bench", "--output", "."], "name a file"),
        (["plan", "--env-file", "absent"], "absent"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(qwlab, args, cause):
    status, out, err = qwlab(*args)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("qwlab: ") and cause in err.splitlines()[-1] and "\x1b" not in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "file").write_bytes("\ndef café():\n\n    pass\n\n".replace("\n", newline).encode(encoding))
    assert prompts.read_prompt("file") == "def café():\n\n    pass"
    assert prompts.read_prompt_lines("file") == ["def café():", "    pass"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"tea\ncaf\xe9\n", "not valid utf-8 at byte 7"), (b"PK\3\4\0\0", "not text"), (b"a" * 101, "is over")],
)
def test_a_file_that_is_not_a_prompt_is_refused(tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr("qwlab.textfile.MAX_BYTES", 100)
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(QwlabError, match=cause):
        prompts.read_prompt("file")


ENDLESS = ["--temperature", "100", "--seed", "0", "--max-new-tokens", "30000", "--ignore-eos"]


@pytest.mark.parametrize(("how", "status"), [("pipe", 141), ("interrupt", 130)])
def test_a_closed_pipe_or_ctrl_c_ends_the_command_quietly(tiny, how, status):
    command = [*QWLAB, "chat", "hi", "--model", tiny, *ENDLESS]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=environment, preexec_fn=hear_interrupts
    ) as process:
        assert len(process.stdout.read(50)) == 50
        process.stdout.close() if how == "pipe" else process.send_signal(signal.SIGINT)
        assert process.wait(60) == status
        err = process.stderr.read()
    assert b"Traceback" not in err and b"Error" not in err


def hear_interrupts():
    """A test run that was started in the background would pass on its deafness to Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_conversation_in_a_terminal(tiny, tmp_path):
    pytest.importorskip("prompt_toolkit")
    ours, theirs = os.openpty()
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen(
        [*QWLAB, "chat", "--model", tiny, *ENDLESS],
        stdin=theirs, stdout=theirs, stderr=theirs, env=environment, preexec_fn=hear_interrupts,
    )  # fmt: skip
    ready, submitted, unread = b"\x1b[?2004h", b"\x1b[?2004l", b""  # a prompt turns bracketed paste on, then off

    def until(mark):
        nonlocal unread
        deadline = time.monotonic() + 60
        while mark not in unread:
            assert time.monotonic() < deadline and process.poll() is None, unread
            if select.select([ours], [], [], 0.1)[0]:
                unread += os.read(ours, 4096)
        seen, _, unread = unread.partition(mark)
        return seen

    def interrupted_turn(keys):
        os.write(ours, keys)
        until(submitted)
        until(b"\\x")
        process.send_signal(signal.SIGINT)
        return until(ready)

    try:
        until(ready)
        assert b"prompt of 24," in (first := interrupted_turn(b"hello\r")) and b"Stopped." in first
        assert b"cached)" in interrupted_turn(b"again\r")
        os.write(ours, b"/undo\r")
        assert b"remembered: 1" in until(ready)
        os.write(ours, b"/clear\r")
        assert b"remembered: 0" in until(ready)
        until(b">")
        assert b"prompt of 24 (16 cached)," in interrupted_turn(b"\x1b[A" * 4 + b"\r")  # up to "hello"
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    history = tmp_path / "qwlab" / "history"
    assert "+again" in history.read_text() and history.stat().st_mode & 0o077 == 0


def test_chat_with_an_image(qwlab, seeing, tmp_path):
    picture(230, 150).save("cat.png")
    status, out, _ = qwlab("chat", "--model", seeing, "--image", "cat.png", "What is it?", *GREEDY)
    with InferenceEngine(Config(model_path=seeing)) as engine:
        wanted = engine.chat([ask(picture(230, 150), "What is it?")], temperature=0, max_new_tokens=12, ignore_eos=True)
    assert (status, out) == (0, harmless(wanted.text) + "\n")
    for name, cause in (("dog.png", "Cannot read the image dog.png"), ("cat.png", "has no vision tower")):
        status, _, err = qwlab("chat", "--image", name, "What is it?")
        assert status and cause in err
