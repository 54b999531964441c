"""One thread that steps the engine for every `async for`, so that a queued request never holds up the others."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from qwlab.engine.guard import Guard

Poll = Callable[[], tuple[bool, Any]]  # whether the wait is over, and with what; called under the guard


class Pump:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._asked: deque[tuple[Poll, Future[Any]]] = deque()
        self._thread = ThreadPoolExecutor(1, "qwlab")  # starts on first use

    def ask(self, poll: Poll, step: Callable[[], None]) -> Future[Any]:
        """What `poll` gives, after as many steps as that takes."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._asked.append((poll, future))
        try:
            self._thread.submit(self._serve, step)
        except RuntimeError:  # closed, so every run has ended and nothing needs a step
            self._serve(step)
        return future

    def close(self) -> None:
        """Call without the guard, once every run has ended."""
        self._thread.shutdown()

    def _serve(self, step: Callable[[], None]) -> None:
        waiting: list[tuple[Poll, Future[Any]]] = []
        while waiting or self._asked:
            try:
                with self._guard.hold():
                    while self._asked:
                        waiting.append(self._asked.popleft())
                    waiting = [(poll, future) for poll, future in waiting if not _answer(poll, future)]
                    if waiting:
                        step()
            except BaseException as error:  # As with threads, one caller hears of a failed step and the rest go on.
                if waiting:
                    waiting.pop(0)[1].set_exception(error)


def _answer(poll: Poll, future: Future[Any]) -> bool:
    try:
        over, item = poll()
    except Exception as error:
        future.set_exception(error)
        return True
    if over:
        future.set_result(item)
    return over
