"""Every fenced block of the README and the manual runs, in a folder where the names that it uses are small models.

A block or a command of a kind that is not known here fails. What cannot run is in CHECKED_ONLY and NEEDS_A_GPU.
"""

import ast
import importlib
import inspect
import io
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
import tomllib
import urllib.request
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import create_autospec

import huggingface_hub.constants
import pytest

from qwlab import Config, InferenceEngine, cli
from qwlab.lab import bench, drafting, ray_data, record, serving_bench
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.synthetic import write_random_checkpoint
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.lab.tiny import make_tiny
from qwlab.loader.metadata import parse_metadata
from qwlab.server.mcp.config import read_mcp_config
from qwlab.server.server import Server
from qwlab.settings import DEFAULT_MODEL, SETTINGS
from tests.support.paths import ROOT
from tests.support.pictures import picture
from tests.worker.ranks.test_ray import ray  # noqa: F401

MINIATURE, GGUFS = ROOT / "data" / "miniature", ROOT / "tests" / "fixtures" / "llama_cpp"
LARGE, SMOLLM2 = "Qwen3.5-35B-A3B-GPTQ-Int4", "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_CONFIG, CASE, ADDRESS = PRESETS[LARGE], "2x40+4", "http://127.0.0.1:8000"
SHORTER = {"chat": ["--max-new-tokens", "8"], "complete": ["--max-new-tokens", "8"], "check": ["--tokens", "32"]}
NEEDS_A_GPU = ("--profile",)  # parsed, and then left out
FENCED = re.compile(r"^[ \t]*(```+|~~~+)(.*)\n((?:.*\n)*?)[ \t]*\1[ \t]*$", re.MULTILINE)


class Block(NamedTuple):
    place: str
    language: str
    text: str


def find_blocks(name, page):
    assert not re.search("```|~~~", FENCED.sub("", page)), f"{name} has a fence that is not closed, or is in a quote"
    for match in FENCED.finditer(page):
        line = page.count("\n", 0, match.start()) + 1
        yield Block(f"{name}:{line}", match[2].strip(), textwrap.dedent(match[3]))


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCKS = [block for page in PAGES for block in find_blocks(page.name, page.read_text("utf-8"))]


def small_config():
    """The large model's layout at the miniature's width."""
    config = json.loads((MINIATURE / "config.json").read_bytes())
    config["text_config"] |= {"num_hidden_layers": 8, "layer_types": None, "num_experts": 2}
    return config


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """What the examples name. A folder comes before the hub id that is spelt the same."""
    folder = tmp_path_factory.mktemp("examples")
    default = shutil.copytree(MINIATURE, folder / DEFAULT_MODEL)
    (default / "generation_config.json").write_text('{"max_new_tokens": 56}')
    write_random_checkpoint(folder / "Qwen" / LARGE, small_config(), layers=4, device="cpu")
    make_tiny(folder / SMOLLM2, "llama", num_hidden_layers=1)
    make_tiny(folder / "models" / "Qwen3.5-0.8B", "qwen3_5", images=True)
    picture(200, 120).save(folder / "photo.jpg")
    write_random_adapter(folder / "runs" / "poet", default, rank=2)
    hub = "hub/models--owner--model-GGUF"
    files = {
        ".env": "",
        "h100.env": (ROOT / ".env.example").read_text(),
        "report.txt": "Sales rose.\n",
        "questions.txt": "Why?\nHow?\n",
        "published/config.json": json.dumps(LARGE_CONFIG),
        f"{hub}/refs/main": "0" * 40,
    }
    links = {
        "MODEL": default,
        "data/miniature": MINIATURE,
        "models/Qwen3-8B-Q4_K_M.gguf": GGUFS / "qwen3.gguf",
        **{f"models/big-0000{n}-of-00002.gguf": GGUFS / f"split-0000{n}-of-00002.gguf" for n in (1, 2)},
        f"{hub}/snapshots/{'0' * 40}/model-Q4_K_M.gguf": GGUFS / "qwen3.gguf",
    }
    for name, content in (files | links).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content) if name in files else (folder / name).symlink_to(content)
    return folder


@pytest.fixture
def workplace(stand_ins, tmp_path, monkeypatch):
    """An offline CPU, on which timings and studies do the least work that they can."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "home", symlinks=True))
    for name in [setting.name.upper() for setting in SETTINGS] + ["QWLAB_API_KEY", "MAKEFLAGS"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DEVICE", "cpu")
    monkeypatch.setenv("NOTES_KEY", "key")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", os.path.abspath("hub"))
    monkeypatch.setitem(PRESETS, LARGE, small_config())
    monkeypatch.setattr(bench, "CPU_CASES", [CASE])
    monkeypatch.setattr(serving_bench, "CASES", [CASE])
    monkeypatch.setattr(record, "LENGTHS", [200])
    monkeypatch.setitem(record.SETTINGS, "max_num_seqs", 4)
    monkeypatch.setattr(drafting, "HELD_OUT", drafting.HELD_OUT[:1])
    monkeypatch.setitem(drafting.compare_drafts.__kwdefaults__, "new_tokens", 16)


def scaled_down(text):
    """Small cases, and no file outside the working folder."""
    return re.sub(r"/dev/shm/|/tmp/", "./", re.sub(r"\b\d+x\d+\+\d+", CASE, text))


def run_python(block, request):
    text, names = scaled_down(block.text), {}
    if re.search(r"^import ray$", text, re.MULTILINE):
        text = prepare_ray(text, request)
    if re.search(r"^import lm_eval$", text, re.MULTILINE):  # its tasks are downloads; test_harness.py runs local ones
        lm_eval = pytest.importorskip("lm_eval")
        stand_in = create_autospec(lm_eval.simple_evaluate, return_value={"results": {}})
        request.getfixturevalue("monkeypatch").setattr(lm_eval, "simple_evaluate", stand_in)
    with ExitStack() as stack:
        if ADDRESS in text or (re.search(r"\bengine\b", text) and "InferenceEngine" not in text):
            engine = stack.enter_context(InferenceEngine(Config()))
            if ADDRESS in text:
                text = text.replace(ADDRESS, engine.serve(port=0).url)
            else:
                names["engine"] = engine
        if "widgets" in text:
            stack.callback(importlib.import_module("qwlab.lab.widgets").close_all)
        exec(compile(text, block.place, "exec"), names)


def prepare_ray(text, request):
    """Ray is optional. Without it only the call is checked, and the test is skipped."""
    (call,) = [node for node in ast.walk(ast.parse(text)) if getattr(getattr(node, "func", 0), "id", 0) == "generate"]
    given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    options = inspect.signature(ray_data.generate).bind(*call.args, **given).kwargs
    with InferenceEngine(Config()) as engine:
        named = inspect.signature(ray_data.generate).parameters
        assert engine.batch([], **{name: value for name, value in options.items() if name not in named}) == []
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setenv("MODEL_PATH", os.path.abspath(DEFAULT_MODEL))
    request.getfixturevalue("ray").data.from_items([{"prompt": "Once"}]).write_parquet(os.path.abspath("prompts"))
    return re.sub(r"actors=\d+", "actors=1", text) + "assert ray.data.read_parquet('answers/').count() == 1"


def run_dotenv(block, request):
    Path(".env").write_text(block.text)
    request.getfixturevalue("monkeypatch").delenv("DEVICE")
    config = Config()
    assert {config.source(key) for key in re.findall(r"(?m)^(\w+)=", block.text)} == {os.path.abspath(".env")}


def run_json(block, request):
    """A list of MCP servers, or lines to add to a config.json."""
    if "mcpServers" in block.text:
        Path("mcp.json").write_text(block.text)
        assert [server.name for server in read_mcp_config("mcp.json")] == list(json.loads(block.text)["mcpServers"])
    else:
        config = PRESETS["Qwen3-0.6B"]
        assert parse_metadata(config | json.loads(f"{{{block.text}}}"), {}, {}) != parse_metadata(config, {}, {})


def run_toml(block, request):
    """Codex's settings. Codex is not run, but the route and the model that they name must answer."""
    settings = tomllib.loads(block.text)
    provider = settings["model_providers"][settings["model_provider"]]
    with InferenceEngine(Config()) as engine:
        url = provider["base_url"].replace(ADDRESS, engine.serve(port=0, model_name="qwen").url)
        assert fetch(f"{url}/{provider['wire_api']}", {"model": settings["model"], "input": "Hi"})["output"]


def run_shell(block, request):
    for line in re.split(r"\n|&&", scaled_down(block.text).replace("\\\n", "")):
        if words := shlex.split(line, comments=True):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("HOME", os.getcwd())
                run_command(words, patch)


def run_command(words, patch):
    """In this process, since a new one would spend seconds importing torch."""
    for start, check in CHECKED_ONLY.items():
        if words[: len(start.split())] == start.split():
            return check(words, patch)
    words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, "output")
    patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello")))
    with open(target, "w", encoding="utf-8") as output, redirect_stdout(output):
        match words:
            case ["qwlab", "serve", *_]:
                return run_server(words, patch)
            case ["qwlab", "plan", *_]:  # It reads no weights, so it gets the large model's own config.json.
                patch.delenv("DEVICE")
                assert cli.main([word.replace(f"Qwen/{LARGE}", "published") for word in words[1:]]) == 0
            case ["qwlab", *arguments]:
                arguments += SHORTER.get(arguments[0], [])
                cli.make_parser().parse_args(arguments)
                assert cli.main([word for word in arguments if word not in NEEDS_A_GPU]) == 0
            case ["python", "-m", name, *arguments]:
                patch.setattr(sys, "argv", [name, *arguments])
                program(name).main()
            case _:
                pytest.fail(f"This test does not know how to run {shlex.join(words)}")
    assert Path(target).stat().st_size
    for word in words:
        assert not word.endswith(".json") or json.loads(Path(word).read_bytes())


def program(name):
    module = importlib.import_module(name)
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{name}.__main__")
    assert 'if __name__ == "__main__":' in inspect.getsource(module)
    return module


def run_server(words, patch):
    answers, wait = [], Server.wait

    def visit_and_stop(server, *timeout):
        if not answers:
            answers.append(fetch(f"{server.base_url}/models"))
            signal.raise_signal(signal.SIGTERM)
        wait(server, *timeout)

    patch.setattr(Server, "wait", visit_and_stop)
    assert cli.main([*words[1:], "--port", "0"]) == 0 and answers[0]["data"]


def fetch(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def check_make(words, patch):
    """It would install into the checkout, wait for a browser or run these tests. The qwlab commands in it do run."""
    recipe = subprocess.check_output(["make", "--dry-run", "--no-print-directory", *words[1:]], cwd=ROOT, text=True)
    commands = re.findall(r"(?m)^\.venv/bin/(qwlab .*)", recipe)
    assert commands or words[1] != "run"
    for command in commands:
        run_command(shlex.split(command), patch)


def check_pip(words, patch):
    """It would download gigabytes. test_wheel.py builds what it installs."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    package = re.fullmatch(r"(?:\.|qwlab)(?:\[(.+)\])?", words[-1])
    assert package and (not package[1] or set(package[1].split(",")) <= set(extras))


def check_lm_eval(words, patch):
    """It is no dependency, and downloads its tasks. This is the request that it makes."""
    given = dict(pair.split("=") for pair in words[words.index("--model_args") + 1].split(","))
    with InferenceEngine(Config(model_path=given["model"])) as engine:
        body = {"model": given["model"], "prompt": [[1, 2]], "max_tokens": 1, "echo": True, "logprobs": 1}
        assert given["base_url"].startswith(ADDRESS)
        answer = fetch(given["base_url"].replace(ADDRESS, engine.serve(port=0).url), body)
    assert answer["choices"][0]["logprobs"]["token_logprobs"][1] < 0


def check_perplexity(words, patch):
    """It needs llama.cpp's programs, and takes minutes."""
    assert callable(program(words[2]).main) and len(words) <= 4


CHECKED_ONLY = {
    "make": check_make,
    "pip install": check_pip,
    "lm_eval": check_lm_eval,
    "python -m tests.formats.perplexity": check_perplexity,
}
RUNNERS = {"python": run_python, "sh": run_shell, "json": run_json, "dotenv": run_dotenv, "toml": run_toml}


def as_case(block):
    return pytest.param(block, id=block.place, marks=[pytest.mark.ray] if "import ray\n" in block.text else [])


@pytest.mark.parametrize("block", [as_case(block) for block in BLOCKS])
def test_a_block_runs(block, workplace, request):
    assert block.language in RUNNERS, f"Mark the block as one of {', '.join(RUNNERS)}"
    RUNNERS[block.language](block, request)


def test_blocks_are_found_in_lists_and_with_either_fence():
    page = "```sh\na\n```\n1. Then:\n   ```python\n   b\n   ```\n~~~\n```\n~~~\n"
    assert list(find_blocks("p", page)) == [("p:1", "sh", "a\n"), ("p:5", "python", "b\n"), ("p:8", "", "```\n")]
    assert {block.language for block in BLOCKS} == set(RUNNERS)
