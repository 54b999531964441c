"""Who steps the engine. Every caller waits here, for a condition that steps will make true.

The main thread runs its steps itself, so that Ctrl-C, tracebacks and debuggers work as in any other call. One
background thread runs them for all other threads, for `async for` and for the server. That also bounds the threads that
launch work on a GPU, for each of which torch keeps a cuBLAS workspace outside the memory plan.
"""

import asyncio
import atexit
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from qwlab.engine.background import INTERPRETER
from qwlab.engine.guard import Guard
from qwlab.engine.loop import Loop
from qwlab.engine.sequence import Run
from qwlab.errors import QwlabError

IDLE_S = 1.0  # the thread ends after this long without work, so that it keeps no forgotten engine alive

Ready = Callable[[], object]  # quick, safe in any thread, and true at the latest when the runs in question have ended


class Waiter(NamedTuple):
    ready: Ready
    future: "Future[None] | asyncio.Future[None]"


class Call(NamedTuple):
    work: Callable[[], Any]
    future: "Future[None]"


class Driver:
    def __init__(self, loop: Loop, guard: Guard) -> None:
        self._loop, self._guard = loop, guard
        self._inbox: SimpleQueue[Waiter | Run | Call | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._starting, self._closing = threading.RLock(), False
        # The thread's own:
        self._waiters: list[Waiter] = []
        self._adopted: deque[Run] = deque()

    def wait(self, ready: Ready) -> None:
        if threading.current_thread() is threading.main_thread():
            while not ready():
                with self._guard.hold():
                    if not ready():
                        self._loop.step()
        elif not ready():
            self._guard.refuse_reentry()
            self._post(Waiter(ready, future := Future[None]()))
            future.result()

    async def wait_async(self, ready: Ready) -> None:
        """The event loop does not wait for the guard."""
        if not ready():
            self._post(Waiter(ready, future := asyncio.get_running_loop().create_future()))
            await future

    def adopt(self, run: Run) -> None:
        """Step until this run has ended, whether or not anybody waits."""
        self._post(run)

    def call(self, work: Callable[[], Any]) -> None:
        """Do other work on the device, under the guard and in a thread that may launch it."""
        if threading.current_thread() is threading.main_thread():
            with self._guard.hold():
                work()
        else:
            self._guard.refuse_reentry()
            self._post(call := Call(work, Future()))
            call.future.result()

    def close(self) -> None:
        """Wait for the thread. Call it without the guard, once every run has ended."""
        self._closing = True
        if (thread := self._thread) and thread is not threading.current_thread():
            self._inbox.put(None)
            thread.join()

    def _post(self, item: Waiter | Run | Call) -> None:
        self._inbox.put(item)
        with self._starting:
            if self._thread is None:
                thread = threading.Thread(target=self._drive, name="qwlab-driver", daemon=True)
                thread.start()
                self._thread = thread

    def _drive(self) -> None:
        atexit.register(self._stop_at_exit)
        while True:
            try:
                self._take(self._inbox.get(timeout=0 if self._closing else IDLE_S))
            except Empty:
                with self._starting:
                    if self._inbox.empty():
                        atexit.unregister(self._stop_at_exit)
                        self._thread = None
                        return
            with INTERPRETER.tuned():
                while self._has_work():
                    while not self._inbox.empty():
                        self._take(self._inbox.get())
                    self._step()
                    self._wake()

    def _stop_at_exit(self) -> None:
        """A thread that is inside torch when the interpreter ends would abort the process."""
        self._loop.worker.abandon()
        self._guard.soon(self._loop.close)
        self.close()

    def _has_work(self) -> bool:
        while self._adopted and self._adopted[0].finish_reason:
            self._adopted.popleft()
        return bool(self._waiters or self._adopted)

    def _take(self, item: Waiter | Run | Call | None) -> None:
        if isinstance(item, Waiter):
            self._waiters.append(item)
        elif isinstance(item, Run):
            self._adopted.append(item)
        elif item:
            try:
                with self._guard.hold():
                    item.future.set_result(item.work())
            except BaseException as error:
                item.future.set_exception(error)

    def _step(self) -> None:
        try:
            with self._guard.hold():
                if self._has_work() and (self._adopted or not all(waiter.ready() for waiter in self._waiters)):
                    self._loop.step()
        except BaseException as error:
            if not isinstance(error, QwlabError):
                logging.getLogger("qwlab").exception("A step failed.")
            with self._guard.hold():
                self._loop.blame(error)

    def _wake(self) -> None:
        """All of an event loop's tasks are woken by one call, and run while the device does the next step."""
        waiting, by_loop = [], defaultdict(list)
        for waiter in self._waiters:
            ready, future = waiter
            if not (ready() or future.cancelled()):
                waiting.append(waiter)
            elif isinstance(future, asyncio.Future):
                by_loop[future.get_loop()].append(future)
            else:
                future.set_result(None)
        self._waiters = waiting
        for events, futures in by_loop.items():
            with suppress(RuntimeError):  # that event loop has closed
                events.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list["asyncio.Future[None]"]) -> None:
    for future in futures:
        if not future.cancelled():
            future.set_result(None)
