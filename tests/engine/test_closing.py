"""`close()` in the middle of something else."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from qwlab import Config, EngineError, InferenceEngine
from qwlab.engine import engine as module
from qwlab.worker import start as starting
from tests.support.engines import PLAIN, ids, run_exact


@pytest.fixture
def engine(tiny):
    yield (engine := InferenceEngine(Config(model_path=tiny(PLAIN), device="cpu", env_file=False)))
    engine.close()


def during_the_load(monkeypatch, action):
    """Returns a list that gets the worker."""
    workers, start_worker = [], starting.start_worker

    def start(*arguments):
        workers.append(start_worker(*arguments))
        action()
        return workers[-1]

    monkeypatch.setattr(starting, "start_worker", start)
    return workers


def test_closing_while_another_thread_loads_waits_for_it_and_leaves_nothing(engine, monkeypatch):
    loading = threading.Event()

    def until_closed():
        loading.set()
        while engine.status().state != "closed":
            loading.wait()

    workers = during_the_load(monkeypatch, until_closed)
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(engine.initialize)
        load.add_done_callback(lambda _: loading.set())
        loading.wait()
        engine.close()
        assert not hasattr(workers[0], "pools")
        with pytest.raises(EngineError, match="closed while it was loading"):
            load.result()
    assert engine.status().state == "closed"
    monkeypatch.undo()
    run_exact(engine.initialize(), ids(9))


def test_a_signal_handler_may_close_the_engine_while_it_loads(engine, monkeypatch):
    workers = during_the_load(monkeypatch, lambda: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: engine.close())
    try:
        with pytest.raises(EngineError, match="closed while it was loading"):
            engine.initialize()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert engine.status().state == "closed" and not hasattr(workers[0], "pools")


@pytest.mark.parametrize("report", ["status", "memory"])
def test_a_report_that_a_close_overtakes_is_still_made(engine, monkeypatch, report):
    """Displays ask from threads of their own, and take no lock."""
    wanted, make = getattr(engine.initialize(), report)(), getattr(module, f"{report}_of")
    monkeypatch.setattr(module, f"{report}_of", lambda *arguments: engine.close() or make(*arguments))
    assert getattr(engine, report)() == wanted
