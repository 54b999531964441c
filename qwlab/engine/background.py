"""Two of Python's settings, which are changed while the engine works in the background and then put back.

Every torch call gives up the interpreter lock. Beside a thread that runs plain Python, getting it back takes one whole
switch interval: by default 5 ms, or two decode steps. And the pieces of hundreds of streams live just long enough to
bring on full garbage collections, each of which stops all steps for a tenth of a second or more.
"""

import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_INTERVAL_S = 1e-4
YOUNG_OBJECTS = 50_000  # before a collection


def _settings() -> tuple[float, int]:
    return sys.getswitchinterval(), gc.get_threshold()[0]


def _apply(interval_s: float, young: int) -> None:
    sys.setswitchinterval(interval_s + 1e-7)  # Python rounds down to a microsecond
    gc.set_threshold(young)


class Interpreter:
    """The settings are the whole process's, so all engines share one of these."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._usual = self._tuned = _settings()

    @contextmanager
    def tuned(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._usual = interval_s, young = _settings()
                _apply(min(interval_s, SWITCH_INTERVAL_S), young and max(young, YOUNG_OBJECTS))  # 0 means never
                self._tuned = _settings()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:  # What the user has set meanwhile stays.
                    each = zip(self._usual, self._tuned, _settings(), strict=True)
                    interval_s, count = (usual if now == tuned else now for usual, tuned, now in each)
                    _apply(interval_s, int(count))


INTERPRETER = Interpreter()
