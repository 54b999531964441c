"""Python's switch interval, which is shortened while the engine works in the background.

Every torch call gives up the interpreter lock. Beside a thread that runs plain Python, getting it back takes one whole
interval: by default 5 ms, or two decode steps.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL_S = 1e-4


class SwitchInterval:
    """The interval is the whole process's, so all engines share one of these."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._usual = self._short = sys.getswitchinterval()

    @contextmanager
    def shortened(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, INTERVAL_S))
                self._short = sys.getswitchinterval()
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users and sys.getswitchinterval() == self._short:  # or the user has set their own
                    sys.setswitchinterval(self._usual + 1e-7)  # Python rounds down to a microsecond


SWITCH_INTERVAL = SwitchInterval()
