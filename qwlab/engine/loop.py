"""The step loop. It submits a step before it collects the one before, so the device never waits for Python."""

import logging
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from qwlab.config import Config
from qwlab.engine.scheduler import Scheduler
from qwlab.engine.sequence import Run
from qwlab.engine.trace import StepRecord, Trace
from qwlab.errors import EngineError, RequestError
from qwlab.memory import MANY_GRAPHS
from qwlab.step import Result, Row, RowResult, Step

if TYPE_CHECKING:
    from qwlab.worker.protocol import Worker

# A longer step is collected at once. Overlap would gain it little, and Ctrl-C would have two of them to wait for.
OVERLAP_TOKENS = MANY_GRAPHS[-1]


class Flight(NamedTuple):
    """A step that has been submitted and not yet collected."""

    pending: Any
    rows: list[Row]
    runs: dict[Run, int]  # each with its `epoch` at the time


class Loop:
    """Every method needs the guard."""

    def __init__(self, worker: "Worker", config: Config, trace: Trace) -> None:
        self.worker, self.trace = worker, trace
        self.scheduler = Scheduler(worker.plan, config, trace.note)
        self.overlap = worker.on_gpu
        self.eager: list[Any] = []  # the ops that each open `eager()` block asked for; the latest counts
        self.closed = False
        self._flight: Flight | None = None
        self._weight_edits = worker.weight_edits()
        self._hooks: Hashable = ()  # as of the latest step
        self._servers_turn = self._warned_of_hooks = False
        self._suspects: list[Run] = []  # of the latest step that raised

    def start(self, run: Run, after: Run | None = None) -> None:
        if self.closed:
            return self.fail(run, EngineError("The engine was closed during this request."))
        sequence, stop_ids = run.sequence, run.options.sampling.stop_ids
        sequence.run, tokens = run, sequence.tokens
        for index in range(run.start, min(len(tokens), run.limit)):  # computed before, but never delivered
            if tokens[index] in stop_ids or (run.ends_at and run.ends_at(tokens[index])):
                run.limit = index + 1
                return self.finish(run, "stop")
        unread = len(tokens) == run.start and sequence.cache.length < len(tokens) - 1
        if len(tokens) >= run.limit and not (unread or run.scoring or run.recorder):
            return self.finish(run, "length")
        if after and not (after.finish_reason or after.first_token_at):
            after.followers.append(run)
        else:
            self.scheduler.waiting[run] = None

    def hooks(self) -> tuple[Hashable, ...]:
        """Identifies all that may change what a step computes, beyond the cache's keys. Empty if nothing can."""
        return () if self.closed else (*self.worker.hooks(), *self.eager[-1:])

    def notice_weight_edits(self) -> None:
        if (count := self.worker.weight_edits()) != self._weight_edits:
            self._weight_edits = count
            self.clear_cache()

    def clear_cache(self) -> None:
        """What running sequences go on to compute is filed under the old version, where nobody will look."""
        self.scheduler.weights_version += 1
        self.scheduler.cache.clear()

    def step(self) -> None:
        if self.scheduler.waiting or self.worker.plan.host:  # running sequences read copies of offloaded experts
            self.notice_weight_edits()
        step, runs, eager = self._schedule()
        previous, self._flight = self._flight, None
        assert step.rows or previous, "nothing can run, yet somebody is waiting"
        if step.rows:
            with self._recovering(runs):
                self._flight = Flight(self.worker.submit(step, eager), step.rows, {run: run.epoch for run in runs})
        self._collect(previous)
        # Running ahead would show hooks a step of padding after each stop id.
        ahead = self.overlap and eager is None and self.scheduler.step_size <= OVERLAP_TOKENS
        if not ahead or any(guide.watching for guide in self.scheduler.guides):
            self.drain()

    def drain(self) -> None:
        flight, self._flight = self._flight, None
        self._collect(flight)

    def abort(self, run: Run) -> None:
        """The step in flight is let finish, since a recurrent state cannot be taken back."""
        if run.finish_reason is None and run.seat is not None:
            try:
                self.drain()
            except Exception as error:  # whoever aborts may be the garbage collector, or another request's thread
                self.blame(error)
        if run.finish_reason is None:
            self.finish(run, "abort")

    def fail(self, run: Run, error: BaseException) -> None:
        run.error = error
        self.finish(run, "abort", keep=False)

    def blame(self, error: BaseException) -> None:
        """A step raised, and its thread has no caller to tell. Its newest run gets the error; the others go on."""
        candidates = [*self.scheduler.waiting, *self.scheduler.running, *self._suspects]
        if run := next((run for run in reversed(candidates) if run.finish_reason is None), None):
            self.fail(run, error)

    def finish(self, run: Run, reason: str, *, keep: bool = True) -> None:
        self.scheduler.remove(run, keep=keep)
        self._release_followers(run)
        on_finish, run.on_finish, run.ends_at, run.guide = run.on_finish, None, None, None
        run.finished_at = time.perf_counter()
        run.finish_reason = reason
        if on_finish:
            on_finish(run)

    def close(self) -> None:
        if self.closed:
            return
        self._flight, self.closed, scheduler = None, True, self.scheduler
        while run := next(iter(scheduler.running or scheduler.waiting), None):
            self.fail(run, EngineError("The engine was closed during this request."))
        self.worker.close()

    def _schedule(self) -> tuple[Step, list[Run], Any]:
        """The next step, its runs and, if hooks are to fire in it, its ops."""
        hooks, scheduler = self.hooks(), self.scheduler
        if hooks != self._hooks:
            self._hooks_changed(hooks)
        if not hooks:
            return *scheduler.schedule(), None
        # The server's clients never pass through hooks, so their steps and the others' take turns.
        for _ in range(2):
            self._servers_turn = remote = not self._servers_turn
            step, runs = scheduler.schedule(() if remote else hooks, remote)
            if runs:
                break
        ops = self.eager[-1] if self.eager else self.worker.ops
        return step, runs, None if remote else ops

    def _hooks_changed(self, hooks: Hashable) -> None:
        """What the former hooks may have touched is computed again. Their steps are never left in flight."""
        self._hooks = hooks
        for run in reversed(list(self.scheduler.running)):
            if run.sequence.cache.private:
                self.scheduler.requeue(run)
        if hooks and not (self.eager or self._warned_of_hooks):
            self._warned_of_hooks = True
            logging.getLogger("qwlab").warning(
                "The model has hooks. Until they are removed, steps run as inside engine.eager(): without CUDA graphs "
                "or the prefix cache."
            )

    def _release_followers(self, run: Run) -> None:
        for follower in run.followers:
            if follower.finish_reason is None:
                self.scheduler.waiting[follower] = None
        run.followers = []

    @contextmanager
    def _recovering(self, runs: list[Run]) -> Iterator[None]:
        """A step that raised may have written anything, so forget the cache. The tokens are enough to go on from."""
        try:
            yield
        except BaseException as error:
            self.trace.note("error", f"{type(error).__name__}: {error}")
            self._flight, self._suspects = None, runs
            for run in reversed(list(self.scheduler.running)):
                self.scheduler.requeue(run)
            self.clear_cache()
            raise

    def _collect(self, flight: Flight | None) -> None:
        if flight:
            with self._recovering(list(flight.runs)):
                self._record(flight, self.worker.collect(flight.pending))

    def _record(self, flight: Flight, result: Result) -> None:
        scheduler, now = self.scheduler, time.perf_counter()
        cache, running, waiting = scheduler.cache, len(scheduler.running), len(scheduler.waiting)
        occupancy, read, generated, context, drafted = cache.occupancy, 0, 0, 0, 0
        for (run, epoch), row, outcome in zip(flight.runs.items(), flight.rows, result.rows, strict=True):
            if run.epoch == epoch:
                if row.tokens:
                    read += len(row.tokens)
                generated += len(outcome.tokens)
                if row.drafts:
                    drafted += len(row.drafts)
                    run.scheduled -= row.n - len(outcome.tokens)
                run.drafter.note(len(row.drafts or ()), len(outcome.tokens) - 1)
                ran = len(row.tokens) if row.tokens else len(outcome.tokens) + outcome.failed
                if (end := run.sequence.cache.length + ran) > context:
                    context = end
                self._apply(run, row, end, outcome, now)
        held = 1 - len(cache.pool.free) / cache.pool.size
        self.trace.add(
            StepRecord(now - self.trace.started, result.device_ms, len(flight.rows), read, generated, context,
                       result.graphed, occupancy, held, len(cache.snapshots), running, waiting, drafted,
                       *result.experts)
        )  # fmt: skip

    def _apply(self, run: Run, row: Row, end: int, outcome: RowResult, now: float) -> None:
        sequence, cache = run.sequence, self.scheduler.cache
        if outcome.failed:
            error = EngineError(
                f"The logits after token {end:,} are not finite. With DTYPE=float16 the activations may "
                "have overflowed: use bfloat16. Otherwise run `qwlab check` on the checkpoint."
            )
            cache.distrust(sequence.cache)
            return self.fail(run, error)
        if row.tokens:
            cache.advance(sequence.cache, end)
            if end == run.prompt_end:
                self._release_followers(run)
                if row.sample and self.worker.plan.invariant:  # decoding gives other bits than a prefill
                    sequence.cache.private = True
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
                except RequestError as refusal:
                    return self.fail(run, refusal)
        if len(sequence.tokens) >= run.limit and sequence.cache.length >= run.prompt_end:
            self.finish(run, "length")
