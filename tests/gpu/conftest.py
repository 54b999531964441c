"""The headline model at full size, with random weights. These tests need an 80 GB card to themselves.

QWLAB_TEST_CHECKPOINT may name a folder that `python -m qwlab.lab.synthetic` wrote, which saves writing 24 GB.
"""

import os
import shutil
from pathlib import Path

import pytest

from qwlab.lab.synthetic import write_random_checkpoint

HEADLINE = "Qwen3.5-35B-A3B-GPTQ-Int4"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def full_size(tmp_path_factory):
    if folder := os.environ.get("QWLAB_TEST_CHECKPOINT"):
        yield Path(folder)
        return
    yield (folder := write_random_checkpoint(tmp_path_factory.mktemp("full"), HEADLINE))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def eight_layers(tmp_path_factory):
    yield (folder := write_random_checkpoint(tmp_path_factory.mktemp("eight"), HEADLINE, layers=8))
    shutil.rmtree(folder)
