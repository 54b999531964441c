"""The iterators that callers pull on."""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Generic, Self, TypeVar

from qwlab.engine.reply.completion import Completion, Piece, Reply
from qwlab.engine.runtime import Runtime
from qwlab.engine.sequence import Run
from qwlab.progress import Bar

PATIENCE_S = 2.0  # a prompt that takes longer than this gets a progress bar

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """Closing one early, or dropping it, stops its run. It also works with `with` and `async for`."""

    def __init__(self, runtime: Runtime, run: Run) -> None:
        self._runtime, self._run, self._closed = runtime, run, False
        self.on_prompt: Callable[[int, int], None] | None = None  # told (tokens read, of); replaces the progress bar

    def _has_item(self) -> bool:
        """Also true once the run has ended."""
        raise NotImplementedError

    def _take(self) -> Item | None:
        """None at the end."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        try:
            self._wait()
        except BaseException:
            self.close()
            raise
        return self._next(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            await self._runtime.driver.wait_async(self._is_ready)
        except BaseException:
            self.close()
            raise
        return self._next(StopAsyncIteration)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._runtime.abort(self._run)

    def __del__(self) -> None:
        self.close()

    def _is_ready(self) -> bool:
        return self._closed or self._has_item()

    def _has_progress(self, prefilled: int) -> bool:
        return self._is_ready() or self._run.prefilled != prefilled

    def _next(self, end: type[Exception]) -> Item:
        if self._closed:
            raise end
        if (item := self._take()) is not None:
            return item
        self.close()
        raise self._run.error or end

    def _wait(self) -> None:
        """Wakes after each step of the prefill too, to show its progress."""
        run, bar, shown, since = self._run, None, 0, time.perf_counter()
        try:
            while not self._is_ready():
                self._runtime.driver.wait(partial(self._has_progress, shown))
                if (shown := run.prefilled) and self.on_prompt:
                    self.on_prompt(shown, run.prompt_end)
                elif shown and time.perf_counter() - since > PATIENCE_S:
                    if bar is None:
                        bar = Bar(None, "Reading the prompt", run.prompt_end, initial=shown, unit="tok", leave=False)
                    bar.update(shown - bar.n)
                elif bar is not None:
                    bar.close()
                    bar = None
        finally:
            if bar is not None:
                bar.close()


class TokenStream(Stream[int]):
    """The ids of `generate`."""

    @property
    def finish_reason(self) -> str | None:
        return self._run.finish_reason or ("abort" if self._closed else None)

    def _has_item(self) -> bool:
        run = self._run
        return run.finish_reason is not None or run.sequence.delivered < min(len(run.sequence.tokens), run.limit)

    def _take(self) -> int | None:
        sequence = self._run.sequence
        with sequence.delivering:
            if sequence.run is not self._run or sequence.delivered >= min(len(sequence.tokens), self._run.limit):
                return None
            sequence.delivered += 1
            return sequence.tokens[sequence.delivered - 1]


class PieceStream(Stream[Piece]):
    """The pieces of `stream`. With `whole` there is only one."""

    def __init__(self, runtime: Runtime, reply: Reply, *, whole: bool = False) -> None:
        super().__init__(runtime, reply.run)
        self._reply, self._whole, self._adopted = reply, whole, False

    @property
    def completion(self) -> Completion:
        """The whole reply so far. Asking for it before the end stops the run."""
        if self._run.finish_reason is None:
            with self._runtime.guard.hold():
                self._runtime.loop.abort(self._run)
        return self._reply.completion()

    def __next__(self) -> Piece:
        if threading.current_thread() is not threading.main_thread():
            self._run_ahead()
        return super().__next__()

    async def __anext__(self) -> Piece:
        self._run_ahead()
        return await super().__anext__()

    def _run_ahead(self) -> None:
        """So that the device does not wait for a reader in the background to come back for more."""
        if not self._adopted:
            self._adopted = True
            self._runtime.driver.adopt(self._run)

    def _has_item(self) -> bool:
        return self._run.finish_reason is not None or (not self._whole and self._reply.has_news())

    def _take(self) -> Piece | None:
        return None if self._reply.ended or self._run.error else self._reply.piece()
