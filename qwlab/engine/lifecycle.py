"""What happens to a sequence outside the scheduler: it is made, queued, extended, forked, and freed."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from qwlab.cache.manager import CacheManager
from qwlab.engine.adapters import Adapters
from qwlab.engine.loop import Loop
from qwlab.engine.reply.completion import Reply, text_stream
from qwlab.engine.reply.recorder import Recorder
from qwlab.engine.request.guide import Guide
from qwlab.engine.request.options import Options
from qwlab.engine.sequence import Run, Sequence
from qwlab.engine.sessions import Sessions
from qwlab.text.parse import ReplyParser
from qwlab.text.tokenizer import Tokenizer


class Request(NamedTuple):
    """Checked, and not yet queued."""

    tokens: list[int]
    options: Options
    marks: tuple[int, ...] = ()
    parser: ReplyParser | None = None
    session_id: Hashable | None = None


class Sequences:
    """Every method needs the loop's guard."""

    def __init__(self, loop: Loop, tokenizer: Tokenizer, adapters: Adapters, ids: Iterator[int]) -> None:
        self.loop, self.tokenizer, self.adapters, self._ids = loop, tokenizer, adapters, ids
        self.sessions = Sessions()
        self._longest, self._spec = loop.worker.plan.max_sequence_length, loop.worker.model.spec

    @property
    def cache(self) -> CacheManager:
        return self.loop.scheduler.cache

    def submit(self, request: Request, on_finish: Callable[[], None] | None = None) -> Reply:
        """Queue a sequence that nobody else knows. When it ends it is freed, or kept for its session."""
        sequence, session_id = self.new(request.tokens), request.session_id
        sequence.cache.root = self.adapters.find(request.options.adapter).identity
        if session_id is not None and not self.loop.eager:
            self.sessions.resume(session_id, sequence, self.cache)

        def finished(run: Run) -> None:
            sequence.run = None
            if session_id is None or sequence.cache.private:
                self.cache.drop(sequence.cache)
            else:
                self.sessions.keep(session_id, sequence, self.cache)
            if on_finish:
                on_finish()

        run = self.new_run(sequence, request.options)
        run.marks, run.on_finish = request.marks, finished
        reply = Reply(run, self.tokenizer, request.parser)
        self.loop.start(run)
        return reply

    def resume(self, sequence: Sequence, options: Options) -> Run:
        """Queue a caller's own sequence. Tokens computed ahead of it stay, if these options would have chosen them."""
        last = sequence.run.options if sequence.run else None
        same = (
            last is not None
            and (last.sampling, last.edit) == (options.sampling, options.edit)
            and not (last.rules or options.rules)
            and sequence.cache.root == self.adapters.find(options.adapter).identity
        )
        self.settle(sequence, keep_ahead=same)
        run = self.new_run(sequence, options)
        self.loop.start(run)
        return run

    def new(self, tokens: list[int]) -> Sequence:
        return Sequence(next(self._ids), tokens)

    def new_run(self, sequence: Sequence, options: Options) -> Run:
        start = sequence.delivered
        run = Run(sequence, options, start, min(start + options.max_new_tokens, self._longest))
        run.adapter, identity, _ = self.adapters.find(options.adapter)
        self.cache.reroot(sequence.cache, identity)
        if options.stop:
            run.ends_at = text_stream(run, self.tokenizer).ends_at
        run.guide = Guide(options.rules) if options.rules else None
        run.recorder = Recorder(options.watches, self._spec) if options.watches else None
        return run

    def settle(self, sequence: Sequence, *, keep_ahead: bool = False) -> None:
        """Stop any run, and forget the tokens that the user has not seen."""
        if sequence.run:
            self.loop.abort(sequence.run)
            sequence.run = None
        if not keep_ahead:
            self.cache.truncate(sequence.cache, sequence.delivered)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        self.settle(sequence)
        sequence.tokens += tokens
        sequence.prompt_length = sequence.delivered = len(sequence.tokens)

    def fork(self, parent: Sequence) -> Sequence:
        self.loop.drain()
        child = self.new(parent.tokens[: parent.delivered])
        child.prompt_length = parent.prompt_length
        if not (parent.run and parent.run.options.edit):
            self.cache.fork(parent.cache, child.cache)
        return child

    def free(self, sequence: Sequence) -> None:
        self.settle(sequence, keep_ahead=True)
        self.cache.drop(sequence.cache)
