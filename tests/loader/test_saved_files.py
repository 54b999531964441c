"""A checkpoint's JSON files and mcp.json, as editors save them. test_config.py has .env, and tests/cli prompts."""

import json
import os
import shutil

import pytest

from qwlab import CheckpointError, Config, ConfigError, RequestError, plan
from qwlab.cli.prompts import STDIN, read_prompt
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.loader.files import INDEX, list_files, weight_files
from qwlab.loader.lora import identity, read_adapter
from qwlab.loader.metadata import read_metadata
from qwlab.server.mcp.config import read_mcp_config
from tests.support.engines import MINIATURE
from tests.support.paths import FIXTURES

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}'
SAVED = {
    "mark": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "comments": lambda text: ("/* é */" + text.replace(",\n", ", // why\n").replace("{\n", "{ # how\n")).encode(),
    "last comma": lambda text: text.replace("\n}", ",\n}").encode(),
}


@pytest.fixture
def folder(tmp_path):
    """The miniature's settings, spread over every file that can hold them."""
    folder = shutil.copytree(MINIATURE, tmp_path / "my models" / "modèle", ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_bytes())
    files = {"quantize_config.json": config.pop("quantization_config"), "config.json": config}
    for name, content in (files | {INDEX: {"metadata": {}, "weight_map": {"a": "part.safetensors"}}}).items():
        (folder / name).write_text(json.dumps(content, indent=1))
    (folder / "part.safetensors").touch()
    return folder


def edit(folder, old, new):
    text = (folder / "config.json").read_text()
    assert old in text
    (folder / "config.json").write_text(text.replace(old, new), "utf-8")


@pytest.mark.parametrize("form", SAVED)
def test_a_checkpoint_and_its_adapter_read_the_same_however_they_were_saved(folder, form, monkeypatch):
    def read():
        metadata = read_metadata(folder)
        return (
            metadata,
            weight_files("", folder, list_files(folder)),
            identity(read_adapter("~/my adapter", metadata.spec, "float32")),
        )

    monkeypatch.setenv("HOME", str(folder.parent))
    adapter = write_random_adapter(folder.parent / "my adapter", folder, rank=2)
    clean = read()
    for path in [*folder.glob("[!t]*.json"), *adapter.glob("*.json")]:
        path.write_bytes(SAVED[form](path.read_text()))
    assert read() == clean


@pytest.mark.parametrize("form", SAVED)
def test_a_tokenizer_reads_the_same_however_it_was_saved(folder, form):
    def read():
        tokenizer = read_metadata(folder).tokenizer(folder)
        return tokenizer.encode("def café"), tokenizer.eos_ids, tokenizer.chat_templates

    clean, written_by_programs = read(), ["tokenizer.json", "chat_template.jinja"]
    for name in ["tokenizer_config.json", *written_by_programs * (form in ("mark", "utf-16", "utf-16-be"))]:
        (folder / name).write_bytes(SAVED[form]((folder / name).read_text("utf-8")))
    assert read() == clean


def test_a_mistake_in_generation_config_json_is_named(folder, caplog):
    (folder / "generation_config.json").write_text('{"temprature": 0.5, "top_p": "high"}')
    with pytest.raises(CheckpointError, match=r"generation_config\.json: `top_p`"):
        read_metadata(folder)
    assert "did you mean `temperature`" in caplog.text


def test_a_model_that_is_absent_is_traced_to_the_file_that_named_it(tmp_path, monkeypatch):
    monkeypatch.delenv("MODEL_PATH", raising=False)
    (tmp_path / ".env").write_text(r"MODEL_PATH=%USERPROFILE%\a")
    with pytest.raises(CheckpointError, match=r"no folder.*MODEL_PATH is set in .*\.env"):
        plan(Config(env_file=tmp_path / ".env"))


@pytest.mark.parametrize("values", [(YARN, "null"), ("null", YARN), (YARN, YARN)])
def test_a_pasted_setting_takes_effect_beside_the_null_that_was_there(folder, values):
    edit(folder, '"head_dim"', "".join(f'"rope_scaling": {value}, ' for value in values) + '"head_dim"')
    assert read_metadata(folder).spec.max_positions == 4 * 4096


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"head_dim"', "“head_dim”", r"line \d+"),
        ("false", "False", r"line \d+"),
        ("4096", "4_096", r"line \d+"),
        ("4096", '"4096"', "max_position_embeddings"),
    ],
)
def test_a_mistake_in_config_json_is_named(folder, old, new, cause):
    edit(folder, old, new)
    with pytest.raises(CheckpointError, match=rf"config\.json.*{cause}"):
        read_metadata(folder)


@pytest.mark.parametrize("key", ["rope_scalling", "ROPE_SCALING", "rope-scaling", "rope_scaing"])
def test_a_key_of_config_json_that_is_nearly_ours_gets_one_suggestion(folder, key, caplog):
    edit(folder, '"head_dim"', f'"{key}": {YARN}, "bos_token_id": 1, "unsloth_fixed": true, "head_dim"')
    read_metadata(folder)
    read_metadata(folder)
    assert caplog.messages == [
        f"config.json (text_config) has `{key}`, which is not read; did you mean `rope_scaling`?"
    ]


def test_of_two_values_in_config_json_the_later_counts_with_one_warning(folder, caplog):
    clean = read_metadata(folder)
    edit(folder, '"head_dim"', '"head_dim": 8, "head_dim"')
    assert read_metadata(folder) == read_metadata(folder) == clean
    assert len(caplog.messages) == 1 and "'head_dim' twice" in caplog.text


def test_published_configs_get_no_suggestion(real_configs, caplog):
    assert [read_metadata(path.parent) for path in real_configs.glob("*/config.json")]
    assert caplog.messages == []


def test_gguf_files_get_no_suggestion(caplog):
    assert [read_metadata(path) for path in (FIXTURES / "llama_cpp").glob("[!s]*.gguf")]
    assert caplog.messages == []


def read_server(folder, section="mcpServers", **entry):
    (folder / "mcp.json").write_text(json.dumps({"inputs": [], section: {"a": {"command": "run"} | entry}}))
    return read_mcp_config(folder / "mcp.json")[0]


def test_mcp_paths_may_start_at_home_and_hold_spaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    server = read_server(tmp_path, command="~/my bin/a", args=["~/my notes", "~5"], cwd="~", env={"DB": "~/b"})
    assert (server.command, server.args) == ("/home/ada/my bin/a", ("/home/ada/my notes", "~5"))
    assert (server.cwd, server.env) == ("/home/ada", {"DB": "/home/ada/b"})


@pytest.mark.parametrize(("section", "key"), [("mcpservers", "disabledtools"), ("mcp_servers", "disabled_tools")])
def test_mcp_keys_may_be_in_any_case(tmp_path, section, key):
    server = read_server(tmp_path, section, Args=["x"], **{key: ["delete"]})
    assert (server.args, server.disabledTools) == (("x",), ("delete",))


def test_of_two_mcp_servers_with_one_name_the_later_counts_with_a_warning(tmp_path, caplog):
    (tmp_path / "twice.json").write_text('{"servers": {"a": {"command": "walk"}, "a": {"command": "run"}}}')
    assert read_mcp_config(tmp_path / "twice.json") == [read_server(tmp_path)]
    assert "'a' twice" in caplog.text


def test_an_mcp_transport_may_be_named_in_two_clients_words(tmp_path):
    entry = {"command": None, "url": "http://127.0.0.1/mcp", "type": "streamableHttp"}
    assert read_server(tmp_path, **entry, transportType="http").type == "http"
    with pytest.raises(ConfigError, match="'type' twice"):
        read_server(tmp_path, **entry, transportType="sse")


def test_a_disabled_mcp_server_is_not_checked(tmp_path):
    (tmp_path / "mcp.json").write_text('{"servers": {"a": {"url": "a", "serverUrl": "b", "disabled": true}}}')
    assert read_mcp_config(tmp_path / "mcp.json") == []


def test_other_clients_mcp_keys_pass_in_silence(tmp_path, caplog):
    others = ["icon", "author", "version", "source", "gallery", "dev", "trust", "alwaysAllow", "autoApprove", "comment"]
    assert read_server(tmp_path, **dict.fromkeys(others, "x")) == read_server(tmp_path)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"section": "mcpServer"}, "must have the form"),
        ({"comand": "x"}, "'comand'.*did you mean command"),
        ({"disableTools": ["x"]}, "did you mean disabledTools"),
        ({"Command": "other"}, "'command' twice"),
        *[({key: "x"}, f"'{key}' is not supported") for key in ("includeTools", "enabled", "envFile", "workingDir")],
    ],
)
def test_an_mcp_key_that_would_change_what_runs_is_never_passed_over(tmp_path, entry, cause):
    with pytest.raises(ConfigError, match=rf"mcp\.json.*{cause}"):
        read_server(tmp_path, **entry)


def test_standard_input_that_cannot_be_read_is_named(monkeypatch):
    with open(os.open(os.devnull, os.O_WRONLY)) as as_nohup_leaves_it:
        monkeypatch.setattr("sys.stdin", as_nohup_leaves_it)
        with pytest.raises(RequestError, match="Cannot read standard input"):
            read_prompt(STDIN)


def test_apostrophes_and_keys_that_start_with_export_are_not_a_shells(tmp_path, monkeypatch):
    monkeypatch.delenv("MODEL_PATH", raising=False)
    (tmp_path / ".env").write_text("exporter_flags=--all device=gpu0\nMODEL_PATH=/ada's/bob's\n")
    assert Config(env_file=tmp_path / ".env").model_path == "/ada's/bob's"
    (tmp_path / ".env").write_text("MODEL_PATH=~/'my models'/a")
    with pytest.raises(ConfigError, match="a quote is inside"):
        Config(env_file=tmp_path / ".env")
