"""The step loop. It submits a step before it collects the one before, so the device never waits for Python."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

from qwlab.config import Config
from qwlab.engine.guard import Guard
from qwlab.engine.pump import Pump
from qwlab.engine.scheduler import Scheduler
from qwlab.engine.sequence import Run
from qwlab.engine.trace import StepRecord, Trace
from qwlab.errors import EngineError, RequestError
from qwlab.step import Row, RowResult

if TYPE_CHECKING:
    from qwlab.worker.worker import Worker

# A longer step is collected at once. Overlap would gain it little, and Ctrl-C would have two of them to wait for.
OVERLAP_TOKENS = 2048


class Flight(NamedTuple):
    pending: Any
    rows: list[Row]
    runs: list[tuple[Run, int]]  # with the stay that each row belongs to


class Loop:
    """Every method needs `guard` to be held."""

    def __init__(self, worker: "Worker", config: Config, trace: Trace, guard: Guard) -> None:
        self.worker, self.trace, self.guard, self.config = worker, trace, guard, config
        self.scheduler = Scheduler(worker.plan, config, trace.note)
        self.overlap = worker.on_gpu
        self.eager: list[Any] = []  # the ops that each open `eager()` block asked for; the latest counts
        self.pump = Pump(guard)
        self._flight: Flight | None = None
        self._closed = False

    def start(self, run: Run) -> None:
        if self._closed:
            raise EngineError("The engine was closed during this request.")
        run.sequence.run = run
        tokens, stop_ids = run.sequence.tokens, run.options.sampling.stop_ids
        for index in range(run.start, min(len(tokens), run.limit)):  # computed before, but never delivered
            if tokens[index] in stop_ids or (run.ends_at and run.ends_at(tokens[index])):
                run.limit = index + 1
                return self.finish(run, "stop")
        if len(tokens) >= run.limit and not (run.scoring or run.recorder):
            return self.finish(run, "length")
        self.scheduler.waiting[run] = None

    def step(self) -> None:
        eager = self.eager[-1] if self.eager else None
        self.scheduler.private = eager is not None
        step, runs = self.scheduler.schedule()
        previous, self._flight = self._flight, None
        assert step.rows or previous, "nothing can run, yet somebody is waiting"
        try:
            if step.rows:
                self._flight = Flight(self.worker.submit(step, eager), step.rows, [(r, r.stay) for r in runs])
        except BaseException as error:
            self._start_over(error)
            raise
        if previous:
            self._collect(previous)
        # Running ahead would show hooks a step of padding after each stop id.
        ahead = self.overlap and eager is None and self.scheduler.step_size <= OVERLAP_TOKENS
        if not ahead or any(guide.watching for guide in self.scheduler.guides):
            self.drain()

    def drain(self) -> None:
        flight, self._flight = self._flight, None
        if flight:
            self._collect(flight)

    def abort(self, run: Run) -> None:
        """The step in flight is let finish, since a recurrent state cannot be taken back."""
        if run.finish_reason is None and run.seat is not None:
            self.drain()
        if run.finish_reason is None:
            self.finish(run, "abort")

    def finish(self, run: Run, reason: str, *, keep: bool = True) -> None:
        run.finish_reason, run.finished_at = reason, time.perf_counter()
        self.scheduler.remove(run, keep=keep)
        on_finish, run.on_finish, run.ends_at, run.guide = run.on_finish, None, None, None
        if on_finish:
            on_finish(run)

    def close(self) -> None:
        self._flight, self._closed = None, True
        for run in [*self.scheduler.running, *self.scheduler.waiting]:
            run.error = EngineError("The engine was closed during this request.")
            self.finish(run, "abort")
        self.worker.close()

    def _start_over(self, error: BaseException) -> None:
        """A step that raised may have written anything, so forget the cache. The tokens are enough to go on from."""
        self.trace.note("error", f"{type(error).__name__}: {error}")
        old = self.scheduler
        for run in reversed(list(old.running)):
            old.requeue(run)
        for entry in list(old.cache.parked):
            old.cache.drop(entry)
        self.scheduler = Scheduler(self.worker.plan, self.config, self.trace.note)
        self.scheduler.waiting, self._flight = old.waiting, None

    def _collect(self, flight: Flight) -> None:
        try:
            result = self.worker.collect(flight.pending)
        except BaseException as error:
            self._start_over(error)
            raise
        scheduler, now = self.scheduler, time.perf_counter()
        cache, running, waiting = scheduler.cache, len(scheduler.running), len(scheduler.waiting)
        occupancy, read, generated, context, drafted = cache.occupancy, 0, 0, 0, 0
        for (run, stay), row, outcome in zip(flight.runs, flight.rows, result.rows, strict=True):
            if run.stay == stay:
                if row.tokens:
                    read += len(row.tokens)
                generated += len(outcome.tokens)
                if row.drafts:
                    drafted += len(row.drafts)
                    run.scheduled -= row.n - len(outcome.tokens)
                run.drafter.note(len(outcome.tokens) - 1 if row.drafts else None)
                ran = len(row.tokens) if row.tokens else len(outcome.tokens) + outcome.failed
                if (end := run.sequence.cache.length + ran) > context:
                    context = end
                self._apply(run, row, end, outcome, now)
        held = 1 - len(cache.pool.free) / cache.pool.size
        self.trace.add(
            StepRecord(now - self.trace.started, result.device_ms, len(flight.rows), read, generated, context,
                       result.graphed, occupancy, held, len(cache.snapshots), running, waiting, drafted)
        )  # fmt: skip

    def _apply(self, run: Run, row: Row, end: int, outcome: RowResult, now: float) -> None:
        sequence, cache = run.sequence, self.scheduler.cache
        if outcome.failed:
            run.error = EngineError(
                f"The logits after token {end:,} are not finite. With DTYPE=float16 the activations may "
                "have overflowed: use bfloat16. Otherwise run `qwlab check` on the checkpoint."
            )
            cache.distrust(sequence.cache)
            return self.finish(run, "abort", keep=False)
        if row.tokens:
            cache.advance(sequence.cache, end)
        if run.recorder:
            run.recorder.add(outcome.readings, end)
        if outcome.target_logprobs:
            run.prompt_logprobs[row.start :] = outcome.target_logprobs
            run.prompt_top_logprobs[row.start :] = outcome.target_top_logprobs or ()
        for index, token in enumerate(outcome.tokens):
            if not row.tokens:
                cache.advance(sequence.cache, len(sequence.tokens))
            if run.options.logprobs is not None:
                run.logprobs.append(outcome.logprobs[index])
                run.top_logprobs.append(outcome.top_logprobs[index] if outcome.top_logprobs else {})
            sequence.tokens.append(token)
            run.first_token_at = run.first_token_at or now
            if token in run.options.sampling.stop_ids:
                return self.finish(run, "stop")
            if run.ends_at and run.ends_at(token):
                # Only the host sees stop strings, so the seat may have carried a recurrent state past the end.
                overrun = cache.slot_count and run.scheduled > sequence.cache.length
                return self.finish(run, "stop", keep=not overrun)
            if run.guide:
                try:
                    run.guide.push(token)
                except RequestError as error:
                    run.error = error
                    return self.finish(run, "abort")
        if len(sequence.tokens) >= run.limit and sequence.cache.length >= run.prompt_end:
            self.finish(run, "length")
