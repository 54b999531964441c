"""Runtime: the parts of a loaded engine, and what happens to a sequence outside the scheduler."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from qwlab.cache.manager import CacheManager
from qwlab.config import Config
from qwlab.engine.adapters import Adapters
from qwlab.engine.driver import Driver
from qwlab.engine.encoders import Encoders
from qwlab.engine.guard import Guard
from qwlab.engine.identity import Identity
from qwlab.engine.loop import Loop
from qwlab.engine.planning import find_model
from qwlab.engine.reply.completion import Reply, text_stream
from qwlab.engine.reply.recorder import Recorder
from qwlab.engine.request.guide import Guide
from qwlab.engine.request.options import Defaults, Options
from qwlab.engine.request.parser import Request, RequestParser, chat_ids
from qwlab.engine.sequence import Run, Sequence
from qwlab.engine.sessions import Sessions
from qwlab.engine.trace import Trace
from qwlab.text.images import ImageReader

_NO_ROOM = "The vision tower was not loaded, since text would have lost length or speed to it. Set IMAGE_INPUT=on."


@contextmanager
def _without_collections() -> Iterator[None]:
    """Loading makes objects for 100,000 tensors, which Python's collector would keep walking through in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Runtime:
    """Making one loads the model. `parser` turns a call into a `Request`, `submit` queues it, and `driver` waits."""

    def __init__(self, config: Config, trace: Trace, ids: Iterator[int]) -> None:
        self.config, self.trace, self._ids = config, trace, ids
        self.name, self.folder = find_model(config, weights=True)
        with _without_collections():
            from qwlab.loader.metadata import read_metadata
            from qwlab.worker.start import start_worker

            metadata = read_metadata(self.folder, config.quantize)
            self.tokenizer = metadata.tokenizer(self.folder)
            self.tokenizer.load()
            self.worker = start_worker(config, self.folder, metadata)
        vocab_size = metadata.spec.vocab_size
        stop_ids = {token for token in metadata.stop_ids + self.tokenizer.eos_ids if 0 <= token < vocab_size}
        self.defaults = Defaults(vocab_size, tuple(stop_ids), metadata.generation)
        self.spec, self.plan = self.worker.spec, self.worker.plan
        self.guard = Guard(self.worker.abandon)
        self.loop = Loop(self.worker, config, trace)
        self.driver = Driver(self.loop, self.guard)
        self.adapters, self.sessions = Adapters(self.loop, config.max_adapters), Sessions()
        self.encoders, model = Encoders(self.loop, self.adapters), str(self.folder.resolve())
        absent = "IMAGE_INPUT is off." if config.image_input == "off" else _NO_ROOM
        absent = absent if metadata.tower.spec else metadata.tower.absent
        reader = self._reader = ImageReader(self.spec.vision, absent, self.plan.max_sequence_length)
        self.tokenizer.apply_chat_template = partial(chat_ids, self.tokenizer, reader)
        self.parser = RequestParser(self.tokenizer, self.defaults, self.spec, self.plan, self.adapters, model, reader)
        self.identity = Identity(self.name, self.folder, metadata, self.worker)

    def close(self) -> None:
        with self.guard.hold():
            self.loop.close()
        self.driver.close()
        self._reader.recall.cache_clear()

    @property
    def cache(self) -> CacheManager:
        return self.loop.scheduler.cache

    @property
    def drafting(self) -> str:
        """With speculation on: "auto" drafts while that pays. For measurements there are "always" and "never"."""
        return self.loop.scheduler.drafting

    @drafting.setter
    def drafting(self, mode: str) -> None:
        self.loop.scheduler.drafting = mode

    def submit(
        self, request: Request, on_finish: Callable[[Run], Any] | None = None, after: Reply | None = None
    ) -> Reply:
        """Queue a request, without waiting for the guard. When it ends, its cache is freed or kept for its session.

        With `after` it starts once that request's prefill is done, and so finds their common prefix in the cache.
        """
        sequence, session_id = self.new_sequence(list(request.tokens)), request.session_id
        run = self.new_run(sequence, request.options)
        run.marks, run.remote = run.marks + request.marks, request.remote

        def start() -> None:
            if session_id is not None and (run.remote or not self.loop.hooks()):
                self.sessions.resume(session_id, sequence, self.cache)
            self.start(run, after.run if after else None)

        def finished(run: Run) -> None:
            sequence.run = None
            if session_id is None or sequence.cache.private:
                self.cache.drop(sequence.cache)
            else:
                self.sessions.keep(session_id, sequence, self.cache)
            if on_finish:
                on_finish(run)

        run.on_finish = finished
        reply = Reply(run, self.tokenizer, request.reply_parser)
        try:
            self.guard.soon(start)
        except KeyboardInterrupt:  # nobody else could stop it
            self.abort(run)
            raise
        return reply

    def abort(self, run: Run) -> None:
        """Does not wait for the guard."""
        if run.finish_reason is None:
            self.guard.soon(lambda: self.loop.abort(run))

    def new_sequence(self, tokens: list[int]) -> Sequence:
        return Sequence(next(self._ids), tokens)

    def new_run(self, sequence: Sequence, options: Options) -> Run:
        start = sequence.delivered
        run = Run(sequence, options, start, min(start + options.max_new_tokens, self.plan.max_sequence_length))
        run.ends_at = text_stream(run, self.tokenizer).ends_at if options.stop else None
        run.guide = Guide(options.rules) if options.rules else None
        run.recorder = Recorder(options.probed, self.spec, self.parser.model) if options.probed else None
        # Other edits, or other images, will part from it here.
        starts = [edit.positions[0] for edit in options.edits], [image.start for image in options.images]
        run.marks = tuple(min(each) for each in starts if each)
        return run

    # The methods below need the guard.

    def start(self, run: Run, after: Run | None = None) -> None:
        try:
            run.adapter = self.adapters.find(run.options.adapter)
            self.encoders.load(run)
        except Exception as error:  # Its adapter has gone, or an encoder failed to load. This may be another's thread.
            return self.loop.fail(run, error)
        self.loop.start(run, after)

    def resume(self, sequence: Sequence, options: Options) -> Run:
        """Queue a caller's own sequence. Tokens computed ahead of it stay, if this run would have chosen them."""
        run, last = self.new_run(sequence, options), sequence.run
        run.adapter = self.adapters.find(options.adapter)
        self.loop.notice_weight_edits()
        same = (
            last is not None
            and last.options.sampling == options.sampling
            and not (last.options.rules or options.rules or last.hooked or self.loop.hooks() or self.plan.invariant)
            and sequence.cache.key == self.loop.scheduler.key_of(run)
        )
        self.stop(sequence, keep_ahead=same)
        self.loop.start(run)
        return run

    def stop(self, sequence: Sequence, *, keep_ahead: bool = False) -> None:
        """End any run, and forget the tokens that the user has not seen."""
        if sequence.run:
            self.loop.abort(sequence.run)
            with sequence.delivering:
                sequence.run = None
        if not keep_ahead:
            self.cache.truncate(sequence.cache, sequence.delivered)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        self.stop(sequence)
        sequence.tokens += tokens
        sequence.prompt_length = sequence.delivered = len(sequence.tokens)

    def fork(self, parent: Sequence) -> Sequence:
        self.loop.drain()
        child = self.new_sequence(parent.tokens[: parent.delivered])
        child.prompt_length, child.hooks, child.images = parent.prompt_length, parent.hooks, parent.images
        self.cache.fork(parent.cache, child.cache)
        return child

    def free(self, sequence: Sequence) -> None:
        self.stop(sequence, keep_ahead=True)
        self.cache.drop(sequence.cache)
