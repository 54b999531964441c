import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("kernels") and not torch.cuda.is_available():
        hasten_interpreter()


@cache
def hasten_interpreter():
    """Triton's interpreter spends over half its time on three things that change no result."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    # It repeats every integer operation in 64 bits, for an assertion that it evaluates only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at every call of a device function. Once for each module in a launch is enough.
    run, patch_language, patched = interpreter.InterpretedFunction.run, interpreter._patch_lang, set()

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    interpreter.InterpretedFunction.run, interpreter._patch_lang = run_afresh, patch_once

    # It gives a sum to numpy only if the addition is Triton's own, and folds ours an element at a time.
    from qwlab.kernels import route

    route._add = interpreter.tl.standard._sum_combine


@pytest.fixture(scope="session")
def smollm2():
    from qwlab.errors import DownloadError
    from qwlab.loader.hub import locate

    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except DownloadError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def real_configs():
    folder = Path(__file__).resolve().parents[2] / "shared" / "checkpoints" / "configs"
    if not folder.is_dir():
        pytest.skip("the publishers' config files are not beside this checkout")
    return folder
