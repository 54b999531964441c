"""Each request's share of the server, kept so that no client can stall the others or lock them out."""

import asyncio
import bisect
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from qwlab.server.errors import ApiError

STALLED_S = 60.0  # a client that takes nothing of its stream for this long is dropped
STALLED_WHEN_FULL_S = 1.0  # or for this long, once somebody else needs its places; so is one that sends no body
SIZES = (2**13, 2**16, 2**20)  # bytes of a body, between the lanes of `Readers`
THREADS = (8, 4, 2, 2, 2)  # the last lane is for images, whatever the size

Result = TypeVar("Result")


class Places:
    """Places in the queue, one a sequence. A request holds its own until it has been answered."""

    def __init__(self, most: int) -> None:
        self.held: dict[asyncio.Task[Any], int] = {}
        self._most = most
        self._stalled: dict[asyncio.Task[Any], tuple[web.Request, float]] = {}  # waiting for its client, since
        self._watch = asyncio.get_running_loop().call_later(1, self._drop_stalled_readers)

    def take(self, count: int) -> None:
        """For the current task, in place of those that it has."""
        task, most = _this_task(), self._most
        if count > most:
            raise ApiError(f"The request has {count:,} choices, and the server takes {most:,} at a time. Split it.")
        short = sum(self.held.values()) - self.held.get(task, 0) + count - most
        for other, (_, since) in list(self._stalled.items()) if short > 0 else ():
            if short > 0 and time.monotonic() - since >= STALLED_WHEN_FULL_S:
                short -= self._drop(other)
        if short > 0:
            raise ApiError(f"The queue of {most:,} sequences is full. Try again shortly.", 429, code="queue_full")
        self.held[task] = count

    def release(self) -> None:
        self.held.pop(_this_task(), None)

    async def wait_for_client(self, request: web.Request, work: Awaitable[Result]) -> Result:
        self._stalled[task := _this_task()] = request, time.monotonic()
        try:
            return await work
        finally:
            self._stalled.pop(task, None)

    def close(self) -> None:
        self._watch.cancel()

    def _drop_stalled_readers(self) -> None:
        for task, (request, since) in list(self._stalled.items()):
            if request.content.at_eof() and time.monotonic() - since >= STALLED_S:
                self._drop(task)
        self._watch = asyncio.get_running_loop().call_later(1, self._drop_stalled_readers)

    def _drop(self, task: asyncio.Task[Any]) -> int:
        """Losing its connection cancels the task, which aborts its sequences."""
        if transport := self._stalled.pop(task)[0].transport:
            transport.abort()
        return self.held.pop(task, 0)


class Readers:
    """Threads that parse, tokenise and compile, in lanes. Work waits only behind work of its own kind and size."""

    def __init__(self) -> None:
        self._lanes: dict[tuple[int, bool], ThreadPoolExecutor] = {}

    def run(
        self, size: int, work: Callable[[], Result], *, compiles: bool = False, images: bool = False
    ) -> Awaitable[Result]:
        """Work that has not begun is dropped when its client leaves."""
        lane = (len(THREADS) - 1, False) if images else (bisect.bisect_left(SIZES, size), compiles)
        if lane not in self._lanes:
            self._lanes[lane] = ThreadPoolExecutor(THREADS[lane[0]], "qwlab-reader")
        return asyncio.get_running_loop().run_in_executor(self._lanes[lane], work)

    def close(self) -> None:
        for threads in self._lanes.values():
            threads.shutdown(cancel_futures=True)


def _this_task() -> asyncio.Task[Any]:
    task = asyncio.current_task()
    assert task
    return task
