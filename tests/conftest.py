import gc
import os
import signal
from pathlib import Path

import pytest
import torch

from tests.support.interpreter import hasten_interpreter

# Triton reads this when a kernel is defined, so it has to be set before any test imports one.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# A shell starts background jobs with Ctrl-C ignored, and several tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite(
    "tests.support.engines", "tests.support.pictures", "tests.server.helpers", "tests.worker.inspect.hooks"
)
pytest_plugins = ["tests.support.fixtures"]

NO_GPU, NO_CONFIGS = "needs a CUDA GPU", "the publishers' config files are not beside this checkout"
# In CI a skip for any other reason is a failure, so that no test stops running unnoticed.
SKIPS_IN_CI = (NO_GPU, NO_CONFIGS, "llama.cpp's programs are not on the PATH")


def pytest_configure(config):
    """Parallel workers, and all that they start, inherit one thread each. Idle threads would spin against the rest."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    """Or every full collection would walk through all that torch and transformers have loaded."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    if item.get_closest_marker("kernels") and not torch.cuda.is_available():
        hasten_interpreter()


def fail_unlisted_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in SKIPS_IN_CI:
            report.outcome = "failed"
            report.longrepr = f"Skipped in CI for a reason that is not in SKIPS_IN_CI (tests/conftest.py): {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))


@pytest.fixture(scope="session")
def smollm2():
    from qwlab.errors import DownloadError
    from qwlab.loader.hub import locate

    try:
        return locate("HuggingFaceTB/SmolLM2-135M-Instruct")
    except DownloadError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def real_configs():
    folder = Path(__file__).resolve().parents[2] / "shared" / "checkpoints" / "configs"
    if not folder.is_dir():
        pytest.skip(NO_CONFIGS)
    return folder
