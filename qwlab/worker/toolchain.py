"""What a GPU needs from the system, checked before any weight is read."""

import os
import shutil
import sysconfig
from contextlib import suppress
from pathlib import Path

import torch

from qwlab.errors import ConfigError

FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


def refuse_old_driver() -> None:
    """For when torch finds no GPU, which is all that it says of a driver that is too old for it."""
    import pynvml

    if not torch.version.cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    driver, needed = None, FIRST_DRIVERS.get(int(torch.version.cuda.partition(".")[0]), 0)
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            driver = pynvml.nvmlSystemGetDriverVersion() if pynvml.nvmlDeviceGetCount() else None
        finally:
            pynvml.nvmlShutdown()
    if driver and (major := int(driver.partition(".")[0])) < needed:
        other = ", or install torch's build for CUDA 12.6 (cu126)" if major >= FIRST_DRIVERS[12] else ""
        raise ConfigError(
            f"The NVIDIA driver is {driver}, and torch {torch.__version__}, built for CUDA {torch.version.cuda}, needs "
            f"{needed} or later. Update the driver{other}."
        )


def require_compiler() -> None:
    """Triton builds a little C before its first launch, unless it has that in its cache."""
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # a RuntimeError, an OSError or the compiler's own exit
        missing = []
        if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
            missing.append("a C compiler (apt install gcc, or dnf install gcc)")
        if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
            python = f"python{sysconfig.get_python_version()}"
            missing.append(f"Python.h (apt install {python}-dev, or dnf install {python}-devel)")
        cause = f"it needs {' and '.join(missing)}" if missing else f"{type(error).__name__}: {str(error)[:300]}"
        raise ConfigError(f"Triton cannot start: {cause}. KERNELS=torch does without it, many times slower.") from error
