from functools import cache

import pytest
import torch

from qwlab.lab.tiny import Gptq, make_tiny
from qwlab.worker.ranks import group as ranks
from tests.support.engines import assert_idle, open_engine


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """Int4 experts. The vocabulary and the experts' 5 groups divide unevenly, and 4 ranks must copy key-value heads."""
    sizes = {"vocab_size": 323, "moe_intermediate_size": 160, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    return make_tiny(tmp_path_factory.mktemp("hybrid"), gptq=Gptq(), **sizes)


@pytest.fixture(scope="session")
def running():
    """Processes are slow to start, so tests take turns loading their models into the same ones."""
    connect, started = ranks.connect, []

    @cache
    def running(count):
        started.append(connect([torch.device("cpu")] * count, "gloo")[0])
        return started[-1]

    yield running
    for processes in started:
        processes.stop()


@pytest.fixture
def start(running):
    engines = []

    def start(folder, count=2, **settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ranks, "connect", lambda devices, backend: (running(count), False))
            patch.setattr(ranks.RankGroup, "close", lambda self: None)
            engines.append(open_engine(folder, tensor_parallel_size=count, **settings))
        return engines[-1]

    yield start
    for engine in engines:
        assert_idle(engine)
