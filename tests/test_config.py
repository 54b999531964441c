import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.settings import DEFAULT_MODEL, SETTINGS
from tests.support.engines import MINIATURE
from tests.support.paths import ROOT


@pytest.fixture(autouse=True)
def env_file(tmp_path, monkeypatch):
    """An empty .env in an empty working folder, and none of our settings in the environment."""
    for setting in SETTINGS:
        monkeypatch.delenv(setting.name.upper(), raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")
    path = tmp_path / ".env"
    path.touch()
    return path


def load(content):
    Path(".env").write_bytes(content.encode() if isinstance(content, str) else content)
    return Config()


def test_defaults():
    config = Config()
    assert (config.model_path, config.model_is_default) == ("Qwen/Qwen3.5-0.8B", True)
    assert (config.device, config.dtype, config.kernels, config.speculation) == ("auto",) * 4
    assert (config.safety_margin_gb, config.high_watermark, config.low_watermark) == (2.0, 0.95, 0.85)
    assert (config.block_size, config.max_adapters, config.prefix_cache) == (16, 4, True)
    assert config.max_gpu_memory_gb is config.num_gpu_blocks is config.quantize is config.tensor_parallel_size is None


def test_argument_beats_environment_beats_file(env_file, monkeypatch):
    env_file.write_text("BLOCK_SIZE=2\nMAX_NUM_SEQS=2\nMAX_ADAPTERS=2\n")
    monkeypatch.setenv("BLOCK_SIZE", "4")
    monkeypatch.setenv("MAX_NUM_SEQS", "4")
    before = dict(os.environ)
    config = Config(block_size=8, max_num_seqs=None)
    assert (config.block_size, config.max_num_seqs, config.max_adapters) == (8, 4, 2)
    sources = [config.source(name) for name in ("block_size", "max_num_seqs", "max_adapters", "dtype")]
    assert sources == ["argument", "environment", str(env_file), "default"]
    assert re.search(r"max_num_seqs=4, +# environment", repr(config))
    assert dict(os.environ) == before


def test_an_empty_value_means_the_default(monkeypatch):
    monkeypatch.setenv("MODEL_PATH", "")
    config = load("MODEL_PATH=a/b\nBLOCK_SIZE=\nDTYPE=''\n")
    assert (config.model_is_default, config.block_size, config.dtype) == (True, 16, "auto")


def test_naming_the_default_model_counts_as_naming_one():
    assert not Config(model_path=DEFAULT_MODEL).model_is_default
    assert not load(f"MODEL_PATH={DEFAULT_MODEL}").model_is_default
    assert Config(env_file=False).replace(block_size=8).model_is_default


def test_the_file_is_found_from_a_folder_below_and_its_paths_start_beside_it(env_file, monkeypatch):
    env_file.write_text("MODEL_PATH=models/tiny\n")
    (env_file.parent / "models/tiny").mkdir(parents=True)
    (env_file.parent / "notebooks/.env").mkdir(parents=True)  # A virtualenv.
    monkeypatch.chdir("notebooks")
    assert Config().model_path == str(env_file.parent / "models/tiny")


def test_a_file_can_be_named_or_turned_off(env_file):
    env_file.write_text("BLOCK_SIZE=2")
    Path("other.env").write_text("BLOCK_SIZE=4")
    assert (Config(env_file="other.env").block_size, Config(env_file=False).block_size) == (4, 16)
    with pytest.raises(ConfigError, match=r"absent\.env"):
        Config(env_file="absent.env")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends_change_nothing(encoding, newline):
    config = load(newline.join(["BLOCK_SIZE=32", "# café", "DEVICE=cpu", ""]).encode(encoding))
    assert (config.block_size, config.device) == (32, "cpu")


@pytest.mark.parametrize(
    "content", [b"DEVICE=cpu\n" + "BLOCK_SIZE=32\n".encode("utf-16"), "MODEL_PATH=/café".encode("cp1252")]
)
def test_an_encoding_that_cannot_be_told_is_an_error(content):
    with pytest.raises(ConfigError, match=r"\.env.*UTF-8"):
        load(content)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        *[(f"PREFIX_CACHE={word}", "prefix_cache", True) for word in ("1", "true", "Yes", "ON")],
        *[(f"PREFIX_CACHE={word}", "prefix_cache", False) for word in ("0", "False", "no", "off")],
        ("export BLOCK_SIZE = '32'  # tokens", "block_size", 32),
        ("  block_size=32\u00a0", "block_size", 32),
        ("BLOCK_SIZE=8\nBLOCK_SIZE=32", "block_size", 32),
        ("CUDA_VISIBLE_DEVICES=2, 3", "cuda_visible_devices", (2, 3)),
        ("CUDA_VISIBLE_DEVICES=[1,0]", "cuda_visible_devices", (1, 0)),
        ("MAX_GPU_MEMORY_GB=48GB", "max_gpu_memory_gb", 48.0),
        ("SAFETY_MARGIN_GB=2,5 GiB", "safety_margin_gb", 2.5),
        ("NUM_GPU_BLOCKS=120_000", "num_gpu_blocks", 120000),
        ("NUM_GPU_BLOCKS=120,000", "num_gpu_blocks", 120000),
        ("HIGH_WATERMARK=90%", "high_watermark", 0.9),
        ("TENSOR_PARALLEL_SIZE=Auto", "tensor_parallel_size", None),
        ("DTYPE=BF16", "dtype", "bfloat16"),
        ("SPECULATION=false", "speculation", "off"),
        ("QUANTIZE=None", "quantize", None),
        ("MODEL_PATH=~/my models/a # local", "model_path", "/home/ada/my models/a"),
        (r"MODEL_PATH=~/my\ models/a", "model_path", "/home/ada/my models/a"),
        (r"MODEL_PATH=~\my models\a", "model_path", "/home/ada/my models/a"),
        ("MODEL_PATH=/ada's/a", "model_path", "/ada's/a"),
        ("MODEL_PATH=# not yet", "model_is_default", True),
        ('export FLAGS="-e DEVICE=cpu"', "device", "auto"),
        ("export DTYPE=fp16 # or DEVICE=cpu", "dtype", "float16"),
        ("STORE=$HOME/m\nMODEL_PATH=${STORE}/a", "model_path", "/home/ada/m/a"),
        ("MODEL_PATH='/m/$a'", "model_path", "/m/$a"),
        (r"MODEL_PATH=C:\new\table", "model_path", r"C:\new\table"),
        (r'MODEL_PATH="C:\new\table"', "model_path", r"C:\new\table"),
        (r'MODEL_PATH="C:\\new\\table"', "model_path", r"C:\new\table"),
        (r'MODEL_PATH="\\host\new"', "model_path", r"\\host\new"),
    ],
)
def test_values_as_people_type_them(line, name, value):
    assert getattr(load(line + "\n"), name) == value


@pytest.mark.parametrize(
    "line",
    [
        "PREFIX_CACHE=ture",
        "BLOCK_SIZE=24",
        "BLOCK_SIZE=512",
        "NUM_GPU_BLOCKS=120.000",
        "NUM_GPU_BLOCKS=-1",
        "MAX_SEQUENCE_LENGTH=128k",
        "MAX_GPU_MEMORY_GB=4800MB",
        "MAX_GPU_MEMORY_GB=nan",
        "SAFETY_MARGIN_GB=1,500",
        "HIGH_WATERMARK=95",
        "CUDA_VISIBLE_DEVICES=1,1",
        "CUDA_VISIBLE_DEVICES=GPU-8f6c",
        "DEVICE=cuda:1",
        "BLOCK_SIZE: 32",
        "BLOCK_SIZE:32",
        "BLOCK_SIZE 32",
        "BLOCK_SIZE",
        'MODEL_PATH="a/b',
        'MODEL_PATH="a/b\nOTHER=c"',
        "MODEL_PATH=${QWLAB_UNSET}/a",
        'MODEL_PATH=~/"my models"/a',
    ],
)
def test_a_line_that_cannot_be_used_names_its_key_file_and_number(line, env_file):
    key = re.match(r"\w+", line)[0]
    with pytest.raises(ConfigError, match=re.escape(f"{key} in {env_file}, line 3")):
        load(f"# settings\n\n{line}\n")


@pytest.mark.parametrize("text", ['A="open\nBLOCK_SIZE=32\nB="b"\n', "set BLOCK_SIZE=32", "$env:BLOCK_SIZE=32"])
def test_a_setting_that_dotenv_would_lose_is_an_error(text):
    with pytest.raises(ConfigError, match=r"BLOCK_SIZE in .* cannot be read"):
        load(text)


@pytest.mark.parametrize("key", ["MAX_GPU_MEMORY", "max.gpu.memory.gb", "SAFETY_MARGIN", "NUM_GPU_BLOCK"])
def test_a_slip_that_would_lift_a_memory_limit_is_an_error(key):
    with pytest.raises(ConfigError, match="did you mean (MAX_GPU_MEMORY_GB|SAFETY_MARGIN_GB|NUM_GPU_BLOCKS)"):
        load(f"{key}=1")
    assert load(f"{key}=1\nMAX_GPU_MEMORY_GB=\nSAFETY_MARGIN_GB=\nNUM_GPU_BLOCKS=") == Config(env_file=False)


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("MODELS_PATH", "MODEL_PATH"),
        ("MODLE_PATH", "MODEL_PATH"),
        ("BLOCK-SIZE", "BLOCK_SIZE"),
        ("QUANTISE", "QUANTIZE"),
        ("CUDA_VISIBLE_DEVICE", "CUDA_VISIBLE_DEVICES"),
        ("QWLAB_DEVICE", "DEVICE"),
        ("MAX_SEQ_LEN", "MAX_SEQUENCE_LENGTH"),
        ("MAX_NUM_SEQUENCES", "MAX_NUM_SEQS"),
        ("GPU_MEMORY_GB", "MAX_GPU_MEMORY_GB"),
    ],
)
def test_a_key_that_could_be_ours_or_another_programs_gets_a_warning(key, meant, caplog, env_file):
    assert load(f"{key}=1") == Config(env_file=False)
    assert f"{key} in {env_file}, line 1 is not a setting; did you mean {meant}?" in caplog.text


def test_other_programs_lines_pass_in_silence(capfd, caplog):
    keys = "HF_HOME MODEL_NAME LLM_MODEL_PATH DEVICE_ID DB_TYPE TYPE BATCH_SIZE NVIDIA_VISIBLE_DEVICES MAX_TOKENS"
    keys += " MAX_MODEL_LEN MAX_NEW_TOKENS CUDA_DEVICE_ORDER DEVELOPMENT"
    text = "".join(f"{key}=$UNSET\n" for key in keys.split()) + 'not a binding\nPEM="a\nb"\nBLOCK_SIZE=32\n'
    assert load(text) == Config(env_file=False, block_size=32)
    assert capfd.readouterr().err == caplog.text == ""


def test_a_server_key_in_the_file_is_said_to_have_no_effect(caplog, monkeypatch):
    monkeypatch.setenv("QWLAB_API_KEY", "secret")
    load("QWLAB_API_KEY=secret")
    assert not caplog.text
    monkeypatch.delenv("QWLAB_API_KEY")
    Config()
    assert re.search(r"QWLAB_API_KEY in .*line 1 has no effect", caplog.text) and "secret" not in caplog.text


@pytest.mark.parametrize(("text", "value"), [("2,3", (2, 3)), ("GPU-8f6c", None), ("-1", None), ("", None)])
def test_device_names_in_the_environment_are_left_to_cuda(text, value, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", text)
    assert load("CUDA_VISIBLE_DEVICES=7").cuda_visible_devices == value


def test_arguments_may_be_typed_values():
    typed = Config(
        model_path=Path("/m/a"),
        dtype=torch.float16,
        device=torch.device("cpu"),
        cuda_visible_devices=[np.int64(2), 3],
        block_size=np.int32(8),
        prefix_cache=False,
        max_gpu_memory_gb=1e-5,
    )
    text = "MODEL_PATH=/m/a\nDTYPE=fp16\nDEVICE=cpu\nCUDA_VISIBLE_DEVICES=2,3\nBLOCK_SIZE=8\nPREFIX_CACHE=off\n"
    assert typed == load(text + "MAX_GPU_MEMORY_GB=0.00001")
    assert Config(cuda_visible_devices=0).cuda_visible_devices == (0,)


@pytest.mark.parametrize(
    ("name", "value"),
    [("block_size", True), ("max_num_seqs", 2.5), ("max_num_seqs", 0), ("model_path", 3), ("dtype", torch.int8)],
)
def test_a_bad_argument_is_an_error(name, value):
    with pytest.raises(ConfigError, match=name):
        Config(**{name: value})


def test_assignment_is_checked_and_a_refused_one_changes_nothing():
    config = Config()
    config.block_size = "32"
    for name, value, message in [
        ("block_size", 33, "power of two"),
        ("blok_size", 8, "did you mean block_size"),
        ("high_watermark", 0.5, "LOW_WATERMARK"),
    ]:
        with pytest.raises(ConfigError, match=message):
            setattr(config, name, value)
    assert config == Config(block_size=32)
    assert (config.source("block_size"), config.source("high_watermark")) == ("argument", "default")


def test_replace_makes_a_separate_copy():
    config = load("NUM_GPU_BLOCKS=9\nBLOCK_SIZE=8")
    other = config.replace(num_gpu_blocks=None, high_watermark=0.5, low_watermark=0.4)
    assert (other.num_gpu_blocks, other.block_size, other.high_watermark) == (None, 8, 0.5)
    assert (config.num_gpu_blocks, config.source("high_watermark")) == (9, "default")
    assert pickle.loads(pickle.dumps(other)) == copy.deepcopy(other) == other


def test_an_engine_with_no_env_file_needs_no_parser_of_users_files():
    program = (
        "import sys, qwlab, qwlab.cli\n"
        f"config = qwlab.Config(env_file=False, model_path={str(MINIATURE)!r}, device='cpu')\n"
        "with qwlab.InferenceEngine(config) as engine: engine.complete('Hi', max_new_tokens=1)\n"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split())
    assert "torch" in loaded and not loaded & {"dotenv", "pydantic", "mcp", "gguf"}


def test_the_example_file_loads_and_its_comments_hold_the_defaults():
    example = Config(env_file=ROOT / ".env.example")
    assert (example.max_gpu_memory_gb, example.num_gpu_blocks, example.max_sequence_length) == (48, 120000, 250000)
    everything = load(re.sub(r"(?m)^# (\w+=)", r"\1", (ROOT / ".env.example").read_text()))
    assert everything == example.replace(cuda_visible_devices=(2, 3), tensor_parallel_size=2)
    assert all(everything.source(setting.name) != "default" for setting in SETTINGS)


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [s.name for s in SETTINGS if f"`{s.name.upper()}`" not in page or not hasattr(Config, s.name)] == []
