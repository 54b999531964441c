"""On pretended machines: what is missing is named before anything loads, and only remedies that fit are offered."""

import re
import sysconfig
from types import SimpleNamespace

import pynvml
import pytest
import torch

from qwlab import BudgetError, Config, ConfigError
from qwlab.engine.planning import plan_for
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.ops import TORCH
from qwlab.report import GIB
from qwlab.worker import device, toolchain
from qwlab.worker import start as starting
from qwlab.worker.remedies import advised_plan

HEADLINE = preset_metadata("Qwen3.5-35B-A3B-GPTQ-Int4")
CUDA = torch.device("cuda", 0)


def remedies_of(plan):
    lines = [line.partition(": ")[0] for line in plan.problem.split("\n- ")[1:]]
    return [{name.lower(): value for name, value in re.findall(r"(\w+)=(\S+)", line)} for line in lines]


@pytest.mark.parametrize(
    ("model", "settings", "offered"),
    [
        (
            HEADLINE,
            {"max_gpu_memory_gb": 24, "max_sequence_length": 200_000, "expert_offload": "off"},
            {"tensor_parallel_size", "expert_offload", "max_sequence_length", "max_gpu_memory_gb"},
        ),
        (
            HEADLINE,
            {"max_gpu_memory_gb": 24, "max_sequence_length": 170_000, "expert_offload": "off", "max_num_seqs": 1}
            | {"safety_margin_gb": 0},
            {"tensor_parallel_size", "expert_offload", "kv_cache_dtype", "quantize", "max_sequence_length"}
            | {"max_gpu_memory_gb"},
        ),
        (
            preset_metadata("Qwen3.5-27B"),
            {"max_gpu_memory_gb": 24},
            {"tensor_parallel_size", "quantize", "max_gpu_memory_gb"},
        ),
    ],
)
def test_every_remedy_fits(model, settings, offered):
    config = Config(env_file=False, **settings)
    remedies = remedies_of(plan := plan_for(config, model))
    assert plan.over_budget and {name for changes in remedies for name in changes} == offered
    assert all(plan_for(config.replace(**changes), model).fits for changes in remedies)


def test_remedies_are_joined_where_none_is_enough_alone():
    config = Config(env_file=False, max_gpu_memory_gb=8, max_sequence_length=150_000)
    (joined,) = [changes for changes in remedies_of(plan_for(config, HEADLINE)) if len(changes) > 1]
    assert plan_for(config.replace(**joined), HEADLINE).fits


def test_a_higher_limit_is_no_remedy_on_a_full_card():
    plan = advised_plan(Config(env_file=False, max_gpu_memory_gb=48), preset_metadata("Qwen3.5-27B"), 1, 10 * GIB)
    assert "MAX_GPU_MEMORY_GB" not in plan.problem
    plan = advised_plan(Config(env_file=False), preset_metadata("Qwen3.5-27B"), 1, 40 * GIB)
    assert "GiB more free on the card" in plan.problem


def test_a_start_that_does_not_fit_gives_the_remedies(monkeypatch, tmp_path):
    def refuse(*arguments):
        raise BudgetError("no room")

    monkeypatch.setattr(starting, "place", lambda config, metadata: ([CUDA], config))
    monkeypatch.setattr(starting, "free_bytes", lambda card: 20 * GIB)
    monkeypatch.setattr(starting, "shares_host_memory", lambda card: True)  # where offloading would gain nothing
    monkeypatch.setattr(starting, "load_worker", refuse)
    with pytest.raises(BudgetError, match="TENSOR_PARALLEL_SIZE=2: needs 2 such cards"):
        starting.start_worker(Config(env_file=False), tmp_path, HEADLINE)


def test_too_few_positions_come_first_with_the_settings_source(tmp_path):
    (path := tmp_path / ".env").write_text("MAX_SEQUENCE_LENGTH=200000\nMAX_GPU_MEMORY_GB=80\n")
    headline = plan_for(Config(env_file=path), preset_metadata("Qwen3-0.6B")).headline()
    assert "only 40,960 positions" in headline and str(path) in headline and "GiB" not in headline


def test_rocm_runs_plain_torch_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    assert device.choose_ops(Config(env_file=False), HEADLINE.spec, CUDA, torch.bfloat16) is TORCH
    assert "ROCm" in caplog.text


@pytest.mark.parametrize(("driver", "advice"), [("570.86.15", "580 or later.*cu126"), ("470.1", r"the driver\.$")])
def test_an_old_driver_is_named(monkeypatch, driver, advice):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, answer in {"Init": None, "Shutdown": None, "DeviceGetCount": 1, "SystemGetDriverVersion": driver}.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda answer=answer: answer)
    for wanted in ("auto", "cuda"):
        with pytest.raises(ConfigError, match=f"driver is {driver}.*{advice}"):
            device.choose_devices(Config(env_file=False, device=wanted))
    assert device.choose_device(Config(env_file=False, device="cpu")).type == "cpu"


def test_a_missing_compiler_and_headers_are_named(monkeypatch, tmp_path):
    triton = pytest.importorskip("triton")

    def fail():
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=fail)))
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(ConfigError, match=r"apt install gcc.*Python\.h \(apt install python3\.\d+-dev"):
        toolchain.require_compiler()


def test_unified_memory_counts_the_page_cache_as_free(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda card: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(device, "CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(device.psutil, "virtual_memory", lambda: SimpleNamespace(free=GIB, available=100 * GIB))
    assert device.free_bytes(CUDA) == 100 * GIB
