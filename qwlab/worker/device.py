"""Which devices, number type and ops a Config means on this machine."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.ops import TORCH, Ops
from qwlab.spec import ModelSpec
from qwlab.worker.toolchain import refuse_old_driver, require_compiler

log = logging.getLogger("qwlab")

CONTROL_GROUP = Path("/sys/fs/cgroup")


def named_gpus(config: Config) -> tuple[int, ...] | None:
    """Those of `.env` or an argument. The environment's only limit the choice: schedulers set it too."""
    return None if config.source("cuda_visible_devices") == "environment" else config.cuda_visible_devices


def choose_devices(config: Config) -> list[torch.device]:
    """All that may be used, best first."""
    numbers, named = config.cuda_visible_devices, named_gpus(config)
    if config.device == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("DEVICE is mps, but torch finds no such device.")
    if config.device in ("cpu", "mps"):
        return [torch.device(config.device)]
    if not torch.cuda.is_available():
        refuse_old_driver()
        if config.device == "cuda" or numbers:
            asked = "DEVICE is cuda" if config.device == "cuda" else "CUDA_VISIBLE_DEVICES names a GPU"
            raise ConfigError(f"{asked}, but torch {torch.__version__} finds none. Set DEVICE=cpu to run without one.")
        return [torch.device("cpu")]
    current = torch.cuda.current_device()
    seen = [torch.device("cuda", i) for i in sorted(range(torch.cuda.device_count()), key=lambda i: i != current)]
    if not numbers:
        return seen
    # torch's numbers differ from nvidia-smi's if the shell hides or reorders cards, and it reads the variable once.
    listed, by_uuid = _smi_uuids(), {uuid_of(device): device for device in seen}
    if listed and max(numbers) >= len(listed):
        last = len(listed) - 1
        raise ConfigError(f"CUDA_VISIBLE_DEVICES names GPU {max(numbers)}, but this machine's are 0 to {last}.")
    hidden = [number for number in numbers if not listed or listed[number] not in by_uuid]
    if not hidden:
        return [by_uuid[listed[number]] for number in numbers]
    if not named:
        names = ", ".join(map(smi_name, seen))
        log.warning("CUDA reads the environment's CUDA_VISIBLE_DEVICES as %s, so using that.", names)
        return seen
    if not listed:
        raise ConfigError("NVIDIA's management library did not answer. Set CUDA_VISIBLE_DEVICES in the shell instead.")
    shell = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise ConfigError(
        f"GPU {hidden[0]} is hidden from this process, whose environment has CUDA_VISIBLE_DEVICES={shell}."
    )


def choose_device(config: Config) -> torch.device:
    return choose_devices(config)[0]


def uuid_of(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def smi_name(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    listed, uuid = _smi_uuids(), uuid_of(device)
    return f"{f'GPU {listed.index(uuid)}' if uuid in listed else device} ({torch.cuda.get_device_name(device)})"


def shares_host_memory(device: torch.device) -> bool:
    """As on a DGX Spark. CUDA then counts the page cache as used, though it is given up when memory is wanted."""
    return bool(getattr(torch.cuda.get_device_properties(device), "is_integrated", False))


def free_bytes(device: torch.device) -> int:
    """Asks the driver, since asking torch would leave a context on a card that we may not use."""
    if shares_host_memory(device):
        return free_host_bytes()
    free = _ask_each_gpu(lambda nvml, gpu: (nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetMemoryInfo(gpu).free))
    return dict(free).get(uuid_of(device), torch.cuda.get_device_properties(device).total_memory)


def free_host_bytes() -> int:
    """What could be had without swapping, the page cache included, and within a container's limit."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):  # no such group, or its limit is "max"
        counts = dict(line.split() for line in (CONTROL_GROUP / "memory.stat").read_text().splitlines())
        used = int(counts["anon"]) + int(counts["shmem"])
        available = min(available, int((CONTROL_GROUP / "memory.max").read_text()) - used)
    return int(available)


def _smi_uuids() -> list[str]:
    return _ask_each_gpu(lambda nvml, gpu: nvml.nvmlDeviceGetUUID(gpu))


def _ask_each_gpu(question: Callable[[Any, Any], Any]) -> list[Any]:
    """In nvidia-smi's order. Empty if the driver will not say."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            return [question(pynvml, pynvml.nvmlDeviceGetHandleByIndex(i)) for i in range(pynvml.nvmlDeviceGetCount())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def choose_ops(config: Config, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Ops:
    if config.kernels == "torch" or (config.kernels == "auto" and device.type != "cuda"):
        return TORCH
    obstacle = _obstacle(spec, device, dtype)
    if obstacle is None:
        from qwlab.kernels import TRITON

        if device.type == "cuda":
            require_compiler()
        return TRITON
    if config.kernels == "triton":
        raise ConfigError(f"KERNELS is triton, but {obstacle}.")
    log.warning("Running on plain torch, which is many times slower: %s.", obstacle)
    return TORCH


def _obstacle(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str | None:
    if torch.version.hip:
        return "the kernels are written for NVIDIA's GPUs, and this torch is built for ROCm"
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    dims = [spec.attention.head_dim, *((spec.delta.key_dim, spec.delta.value_dim) if spec.delta else ())]
    if any(dim not in (32, 64, 128, 256) for dim in dims):
        return f"the kernels take heads of 32, 64, 128 or 256, and this model has {dims}"
    if spec.experts and any(size % 16 for size in (spec.hidden_size, spec.experts.width, spec.experts.shared_width)):
        return "the kernels take expert widths that are multiples of 16"
    if triton.knobs.runtime.interpret:
        return "Triton's interpreter has no bfloat16" if dtype == torch.bfloat16 else None
    if device.type != "cuda":
        return "the kernels need a CUDA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need compute capability 8.0 or later"
    return "the kernels run in bfloat16 or float16, and DTYPE is float32" if dtype == torch.float32 else None


def release_memory() -> None:
    """Return to the card whatever torch holds for tensors that are gone."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
