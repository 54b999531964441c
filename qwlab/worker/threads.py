"""Bounds the threads that launch work on a GPU.

torch gives each live thread that calls cuBLAS a handle and a workspace, 32 MiB on an H100, which the plan knows
nothing of. Any thread may step the engine, so a pool of callers would take it past its budget.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")


class FewThreads:
    """Up to `most` live threads do their own work, the maker of this among them. One helper works for all the others.

    Calls must come one at a time.
    """

    def __init__(self, most: float) -> None:
        self._most, self._own = most, [threading.current_thread()]
        self._helper = ThreadPoolExecutor(1, "qwlab-steps")  # starts on first use

    def run(self, work: Callable[..., Result], *args: Any) -> Result:
        if (caller := threading.current_thread()) not in self._own:
            self._own = [thread for thread in self._own if thread.is_alive()]  # an ended one's handle is used again
            if len(self._own) >= self._most:
                return self._hand_over(work, *args)
            self._own.append(caller)
        return work(*args)

    def close(self) -> None:
        self._helper.shutdown()

    def _hand_over(self, work: Callable[..., Result], *args: Any) -> Result:
        try:
            future = self._helper.submit(work, *args)
        except RuntimeError:  # the main thread has ended, and executors with it
            return work(*args)
        return future.result()
