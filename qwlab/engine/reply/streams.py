"""The iterators that callers pull on. Pulling on any of them steps the engine for every sequence."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from qwlab.engine.loop import Loop
from qwlab.engine.reply.completion import Completion, Piece, Reply
from qwlab.engine.sequence import Run
from qwlab.progress import Bar

PATIENCE_S = 2.0  # a prompt that takes longer than this gets a progress bar

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """Closing one early, or dropping it, stops its run. It also works with `with` and `async for`."""

    def __init__(self, loop: Loop, run: Run) -> None:
        self._loop, self._run, self._closed = loop, run, False
        self.on_prompt: Callable[[int, int], None] | None = None  # told (tokens read, of); replaces the progress bar

    def _take(self) -> Item | None:
        """The next item if it is ready. Called under the guard."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if (item := self._pull()) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        try:
            item: Item | None = await asyncio.wrap_future(self._loop.pump.ask(self._poll, self._loop.step))
        except BaseException:
            self.close()
            raise
        if item is None:
            raise StopAsyncIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed, loop, run = True, self._loop, self._run
            if run.finish_reason is None:
                loop.guard.soon(lambda: loop.abort(run))

    def __del__(self) -> None:
        self.close()

    def _poll(self) -> tuple[bool, Item | None]:
        """Whether the wait is over, and the item, which is None at the end. Called under the guard."""
        if self._closed:
            return True, None
        if (item := self._take()) is not None:
            return True, item
        if self._run.finish_reason is None:
            return False, None
        self._closed = True
        if self._run.error:
            raise self._run.error
        return True, None

    def _pull(self) -> Item | None:
        run, bar, since = self._run, None, time.perf_counter()
        try:
            while True:
                with self._loop.guard.hold():
                    over, item = self._poll()
                    if not over:
                        self._loop.step()
                        over, item = self._poll()
                if over:
                    return item
                done = run.sequence.cache.length
                reading = run.seat is not None and done < run.prompt_end
                if reading and self.on_prompt:
                    self.on_prompt(done, run.prompt_end)
                elif reading and time.perf_counter() - since > PATIENCE_S:
                    if bar is None:
                        bar = Bar(None, "Reading the prompt", run.prompt_end, initial=done, unit="tok", leave=False)
                    bar.update(done - bar.n)
                elif bar is not None:
                    bar.close()
                    bar = None
        except BaseException:
            self.close()
            raise
        finally:
            if bar is not None:
                bar.close()


class TokenStream(Stream[int]):
    """The ids of `generate`."""

    @property
    def finish_reason(self) -> str | None:
        return self._run.finish_reason

    def _take(self) -> int | None:
        sequence = self._run.sequence
        if sequence.run is not self._run or sequence.delivered >= min(len(sequence.tokens), self._run.limit):
            return None
        sequence.delivered += 1
        return sequence.tokens[sequence.delivered - 1]


class PieceStream(Stream[Piece]):
    """The pieces of `stream`."""

    def __init__(self, loop: Loop, reply: Reply, *, whole: bool = False) -> None:
        super().__init__(loop, reply.run)
        self._reply, self._whole = reply, whole

    @property
    def completion(self) -> Completion:
        """The whole reply so far. Asking for it before the end stops the run."""
        with self._loop.guard.hold():
            self._loop.abort(self._run)
            return self._reply.completion()

    def _take(self) -> Piece | None:
        run, reply = self._run, self._reply
        fresh = len(run.sequence.tokens) > run.start + len(reply.tokens) and not self._whole
        if reply.ended or run.error or not (fresh or run.finish_reason):
            return None
        return reply.piece()
