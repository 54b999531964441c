"""Which device, number type and ops a Config means on this machine."""

import gc
import logging
import os

import torch

from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.ops import TORCH, Ops
from qwlab.spec import ModelSpec

log = logging.getLogger("qwlab")


def choose_device(config: Config) -> torch.device:
    named = None if config.source("cuda_visible_devices") == "environment" else config.cuda_visible_devices
    if config.device == "mps" and not torch.backends.mps.is_available():
        raise ConfigError("DEVICE is mps, but torch finds no such device.")
    if config.device in ("cpu", "mps"):
        return torch.device(config.device)
    if not torch.cuda.is_available():
        if config.device == "cuda" or named:
            asked = "DEVICE is cuda" if config.device == "cuda" else "CUDA_VISIBLE_DEVICES names a GPU"
            raise ConfigError(f"{asked}, but torch {torch.__version__} finds none. Set DEVICE=cpu to run without one.")
        return torch.device("cpu")
    if not named:
        return torch.device("cuda", torch.cuda.current_device())
    indices = [_torch_index(number) for number in named]
    if len(named) > 1:
        log.warning("qwlab runs on one device: using GPU %d of CUDA_VISIBLE_DEVICES.", named[0])
    return torch.device("cuda", indices[0])


def _torch_index(number: int) -> int:
    """torch's number for the GPU that nvidia-smi calls `number`; they differ if the shell hides or reorders some."""
    import pynvml

    pynvml.nvmlInit()
    try:
        if number >= (count := pynvml.nvmlDeviceGetCount()):
            raise ConfigError(f"CUDA_VISIBLE_DEVICES names GPU {number}, but this machine's are 0 to {count - 1}.")
        uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(number))
    finally:
        pynvml.nvmlShutdown()
    for index in range(torch.cuda.device_count()):
        if uuid.endswith(str(torch.cuda.get_device_properties(index).uuid)):
            return index
    shell = os.environ.get("CUDA_VISIBLE_DEVICES")
    raise ConfigError(f"GPU {number} is hidden from this process, whose environment has CUDA_VISIBLE_DEVICES={shell}.")


def choose_ops(config: Config, spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Ops:
    if config.kernels == "torch" or (config.kernels == "auto" and device.type != "cuda"):
        return TORCH
    obstacle = _obstacle(spec, device, dtype)
    if obstacle is None:
        from qwlab.kernels import TRITON

        return TRITON
    if config.kernels == "triton":
        raise ConfigError(f"KERNELS is triton, but {obstacle}.")
    log.warning("Running on plain torch, which is many times slower: %s.", obstacle)
    return TORCH


def _obstacle(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str | None:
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
