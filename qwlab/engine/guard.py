"""One caller at a time inside the engine, with Ctrl-C held until its books are in order."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qwlab.errors import EngineError


class Guard:
    def __init__(self) -> None:
        # Whoever holds the gate is next, so a thread that steps in a loop cannot starve the others.
        self._gate, self._lock = threading.Lock(), threading.Lock()
        self._owner: int | None = None
        self._chores: deque[Callable[[], None]] = deque()

    @contextmanager
    def hold(self) -> Iterator[None]:
        if self._owner == threading.get_ident():
            raise EngineError("The engine was called from inside its own step, such as from a hook.")
        with _interrupts_held():
            with self._gate:
                self._lock.acquire()
            self._owner = threading.get_ident()
            try:
                self._do_chores()
                yield
                self._do_chores()
            finally:
                self._owner = None
                self._lock.release()

    def soon(self, chore: Callable[[], None]) -> None:
        """Do it now if nobody is inside, or else leave it to them. The garbage collector may call this at any point."""
        self._chores.append(chore)
        if not (self._lock.locked() or self._gate.locked()):
            with self.hold():
                pass

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()


@contextmanager
def _interrupts_held() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    if not callable(previous):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: caught.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            previous(*caught[0])
