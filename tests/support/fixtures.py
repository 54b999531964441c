"""Fixtures for every folder: tiny checkpoints, and engines that are checked for leaks."""

import shutil
from functools import cache

import pytest

from qwlab.lab.tiny import make_tiny
from tests.support.engines import HYBRID, PLAIN, assert_idle, open_engine
from tests.support.pictures import make_seeing


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return cache(lambda family: make_tiny(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return make_seeing(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def copy_of(tiny, tmp_path):
    return lambda family=HYBRID: shutil.copytree(tiny(family), tmp_path / family)


@pytest.fixture(params=[False, True], ids=["serial", "overlap"])
def overlap(request):
    return request.param


@pytest.fixture(params=[HYBRID, PLAIN])
def family(request):
    return request.param


@pytest.fixture
def start(tiny, request):
    """Opens engines, in the test's `overlap` mode if it has one, and ends by checking that they leaked nothing."""
    engines = []
    overlap = "overlap" in request.fixturenames and request.getfixturevalue("overlap")

    def start(model=HYBRID, **settings):
        engines.append(open_engine(tiny(model) if isinstance(model, str) else model, overlap=overlap, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        if engine.status().state == "ready":
            assert_idle(engine)
        engine.close()
