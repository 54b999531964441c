"""On a GPU each thread that launches a step costs memory, so few may."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from qwlab.worker.threads import FewThreads
from tests.support.engines import GREEDY, MINIATURE, assert_idle, ids, loop_of, open_engine

CALLERS = 6


def test_many_callers_launch_from_two_threads_and_get_the_same_tokens():
    before, launchers, together = set(threading.enumerate()), set(), threading.Barrier(CALLERS)
    engine, turn = open_engine(MINIATURE, overlap=True), threading.Lock()

    def reply(seed):
        return engine.complete(ids(20, seed), max_new_tokens=4, **GREEDY).tokens

    def in_turn(seed):
        """So that every caller has to step, and none ends before the last."""
        together.wait()
        with turn:
            return reply(seed)

    try:
        expected = list(map(reply, range(CALLERS)))
        loop_of(engine).worker._threads = FewThreads(2)
        engine.model.blocks[0].register_forward_pre_hook(lambda *_: launchers.add(threading.current_thread()))
        with ThreadPoolExecutor(CALLERS) as pool:
            assert list(pool.map(in_turn, range(CALLERS))) == expected
        assert len(launchers) == 2
        assert_idle(engine)
    finally:
        engine.close()
    assert set(threading.enumerate()) <= before


def test_a_thread_that_ends_leaves_its_place_to_the_next():
    threads = FewThreads(2)
    for _ in range(3):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: threads.run(threading.get_ident) == threading.get_ident()).result()


def test_the_caller_hears_of_an_error_and_the_work_is_not_repeated():
    threads, calls = FewThreads(1), []

    def fail():
        calls.append(None)
        raise RuntimeError("out of memory")

    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="out of memory"):
        pool.submit(threads.run, fail).result()
    threads.close()
    assert len(calls) == 1
