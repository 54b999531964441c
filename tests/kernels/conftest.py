from pathlib import Path

import pytest
import torch

pytest.importorskip("triton", reason="Triton is published only for Linux")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.kernels)
            # The interpreter computes on masked lanes too.
            item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
