import os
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
