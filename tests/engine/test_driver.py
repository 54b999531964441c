"""Who runs the steps: the main thread for itself, and one background thread for everybody else."""

import asyncio
import gc
import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from qwlab import EngineError, Probe
from qwlab.engine import trace
from tests.support.engines import GREEDY, MINIATURE, assert_greedy, assert_idle, ids, loop_of, open_engine, run_exact
from tests.support.fake import IdleWorker

CALLERS = 6


def watch_submits(engine, watcher):
    worker = loop_of(engine).worker
    submit = worker.submit
    worker.submit = lambda *arguments: watcher() or submit(*arguments)


def test_threads_and_event_loops_share_one_driver_which_ends_with_the_engine():
    before, launchers = set(threading.enumerate()), set()

    def reply(seed):
        return engine.complete(ids(20, seed), max_new_tokens=4, **GREEDY).tokens

    async def streamed(seed):
        return [t async for piece in engine.stream(ids(20, seed), max_new_tokens=4, **GREEDY) for t in piece.tokens]

    with open_engine(MINIATURE, overlap=True) as engine:
        watch_submits(engine, lambda: launchers.add(threading.current_thread().name))
        expected = list(map(reply, range(CALLERS)))
        assert launchers == {"MainThread"} and set(threading.enumerate()) <= before
        launchers.clear()
        with ThreadPoolExecutor(CALLERS) as pool:
            assert list(pool.map(reply, range(CALLERS))) == expected
            assert list(pool.map(lambda seed: asyncio.run(streamed(seed)), range(CALLERS))) == expected
        assert launchers == {"qwlab-driver"}
        assert_idle(engine)
    assert set(threading.enumerate()) <= before


def test_a_step_that_raises_in_the_background_fails_its_caller_and_nobody_after(start):
    engine, errors = start(), [RuntimeError("out of memory")]

    def fail_once():
        if errors:
            raise errors.pop()

    watch_submits(engine, fail_once)
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match="out of memory"):
            pool.submit(engine.complete, ids(9), max_new_tokens=2).result()
        assert len(pool.submit(engine.complete, ids(9), max_new_tokens=2, **GREEDY).result().tokens) == 2


def test_overlapping_async_loops_hold_no_memory_for_pieces_that_are_gone(start, monkeypatch):
    monkeypatch.setattr(trace, "KEPT", 10)
    engine, pieces, held = start(worker=IdleWorker, max_num_seqs=32), 0, []

    async def client(rounds, length):
        nonlocal pieces
        for _ in range(rounds):
            async for _ in engine.stream([1], max_new_tokens=length, **GREEDY):
                pieces += 1

    async def main():
        endless = asyncio.ensure_future(client(10**6, 50))  # so that the driver is never idle
        for _ in range(3):
            await asyncio.gather(*(client(8, 20 + index) for index in range(31)))
            gc.collect()
            held.append((pieces, tracemalloc.get_traced_memory()[0]))
        endless.cancel()

    tracemalloc.start()
    try:
        asyncio.run(main())
    finally:
        tracemalloc.stop()
    (first, before), (last, after) = held[0], held[-1]
    assert last - first >= 496 and after - before < 100_000
    engine.close()


def test_a_signal_handler_may_close_the_engine_in_the_middle_of_a_step(start):
    engine = start()
    watch_submits(engine, lambda: os.kill(os.getpid(), signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, lambda *_: engine.close())
    try:
        with pytest.raises(EngineError, match="closed during this request"):
            engine.complete(ids(9), max_new_tokens=50, **GREEDY)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert engine.status().state == "closed"
    assert len(engine.initialize().complete(ids(9), max_new_tokens=2, **GREEDY).tokens) == 2


def test_a_stream_whose_last_step_fails_as_it_is_closed_still_ends(start, monkeypatch):
    engine = start()
    loop_of(engine).overlap = True
    kept, closed = (engine.stream(ids(9, seed), max_new_tokens=6, **GREEDY) for seed in range(2))
    next(closed)
    with monkeypatch.context() as patch:
        patch.setattr(loop_of(engine).worker, "collect", lambda _: 1 / 0)
        closed.close()
    assert (engine.status().running, engine.status().waiting) == (0, 1)
    assert_greedy(engine, ids(9), [token for piece in kept for token in piece.tokens])


def test_a_request_that_fails_as_it_joins_the_queue_gets_the_error_itself(start, monkeypatch):
    """It joins in whichever thread holds the guard."""
    engine = start()
    monkeypatch.setattr(loop_of(engine).worker, "set_encoders", lambda *_: 1 / 0)
    with engine.runtime.guard.hold():
        stream = engine.stream(ids(9), probes=Probe("features", encoder=[[1.0] * 128]))
    with pytest.raises(ZeroDivisionError):
        next(stream)
    run_exact(engine, ids(9))


def test_the_interpreter_is_tuned_only_while_work_runs_in_the_background(start):
    def settings():
        return sys.getswitchinterval(), *gc.get_threshold()

    engine, seen, usual = start(), [], settings()
    watch_submits(engine, lambda: seen.append(settings()))
    engine.complete(ids(9), max_new_tokens=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(engine.complete, ids(9), max_new_tokens=1).result()
    engine.close()
    assert seen == [usual, (pytest.approx(1e-4), 50_000, *usual[2:])] and settings() == usual


def test_a_worker_in_a_process_of_its_own_gives_the_same_tokens(start):
    engine = start(worker_process=True)
    run_exact(engine, ids(40))
    assert engine.status().device == "cpu: in a process of its own"
    with pytest.raises(EngineError, match="WORKER_PROCESS"):
        engine.model.blocks[0]
