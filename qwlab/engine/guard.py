"""The engine's lock. It lets one thread in at a time, and holds Ctrl-C back until that thread's step is complete."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qwlab.errors import EngineError

Task = Callable[[], None]


class Guard:
    def __init__(self, on_second_interrupt: Task) -> None:
        # Whoever holds the gate is next, so a thread that steps in a loop cannot starve the others.
        self._gate, self._lock = threading.Lock(), threading.Lock()
        self._on_second_interrupt = on_second_interrupt
        self._deferred: deque[Task] = deque()
        self._inside: dict[int, list[Task]] = {}  # each thread that has or awaits the lock, and what it does on leaving

    def refuse_reentry(self) -> None:
        if threading.get_ident() in self._inside:
            raise EngineError("The engine was called from inside its own step, such as from a hook.")

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.refuse_reentry()
        with self._entered():
            with self._gate:
                self._lock.acquire()
            try:
                self._run_deferred()
                yield
            finally:
                self._lock.release()

    def soon(self, task: Task) -> None:
        """Run it under the lock without waiting for that: now, or else when the thread inside leaves.

        Tasks run in order. An event loop may call this, and so may the garbage collector, at any point.
        """
        self._deferred.append(task)
        if threading.get_ident() not in self._inside:
            with self._entered():
                pass

    def outside(self, task: Task) -> None:
        """Run it now or, in a hook or a signal handler that interrupted a step, once this thread has left."""
        if (on_leaving := self._inside.get(threading.get_ident())) is None:
            task()
        else:
            on_leaving.append(task)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._interrupts_held():
            self._inside[threading.get_ident()] = []
            try:
                yield
            finally:
                try:
                    while self._deferred and self._lock.acquire(blocking=False):
                        try:
                            self._run_deferred()
                        finally:
                            self._lock.release()
                finally:
                    for task in self._inside.pop(threading.get_ident()):
                        task()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    @contextmanager
    def _interrupts_held(self) -> Iterator[None]:
        previous = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
        if not callable(previous):
            yield
            return
        caught: list[Any] = []

        def note(*arguments: Any) -> None:
            if caught:
                self._on_second_interrupt()
            caught.append(arguments)

        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
            if caught:
                previous(*caught[0])
