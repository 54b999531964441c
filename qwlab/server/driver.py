"""The one thread that steps the engine for async callers.

Whatever a step produced reaches the event loop in a single wake-up, and is sent while the device runs the next step.
The event loop never takes the engine's guard, so a long prompt or a notebook's own call cannot stall it.
"""

import asyncio
import logging
import threading
from collections import deque
from dataclasses import dataclass

from qwlab.engine.lifecycle import Request
from qwlab.engine.reply.completion import Reply, timings
from qwlab.engine.request.parser import Requests
from qwlab.errors import EngineError, QwlabError
from qwlab.server.metrics import Metrics
from qwlab.server.updates import Update, Updates, Usage


@dataclass(eq=False)
class _Job:
    index: int
    request: Request
    inbox: asyncio.Queue[Update | BaseException]
    leader: "_Job | None"  # a choice of the same prompt, which reads it into the prefix cache for us
    reply: Reply | None = None
    calls_sent: int = 0
    answered: bool = False


Mail = list[tuple[_Job, Update | BaseException]]


class Driver:
    """Make it on the event loop that will call `run`."""

    def __init__(self, requests: Requests, metrics: Metrics) -> None:
        self.failure: str | None = None  # of the latest step
        self._requests, self._metrics, self._events = requests, metrics, asyncio.get_running_loop()
        self._arrived: deque[list[_Job]] = deque()
        self._dropped: deque[list[_Job]] = deque()
        self._jobs: dict[_Job, None] = {}  # the thread's own
        self._work, self._ending = threading.Event(), False
        self._thread = threading.Thread(target=self._drive, name="qwlab-driver", daemon=True)
        self._thread.start()

    async def run(self, choices: list[Request], n: int = 1) -> Updates:
        """Updates as they come, until every choice has finished. Each `n` choices share a prompt. Close it to abort."""
        inbox: asyncio.Queue[Update | BaseException] = asyncio.Queue()
        jobs: list[_Job] = []
        for index, request in enumerate(choices):
            jobs.append(_Job(index, request, inbox, jobs[index - index % n] if index % n else None))
        unfinished = len(jobs)
        self._arrived.append(jobs)
        self._work.set()
        try:
            while unfinished:
                updates: list[Update] = []
                while not (updates and inbox.empty()):
                    if isinstance(update := await inbox.get(), BaseException):
                        raise update
                    updates.append(update)
                    unfinished -= update.finish_reason is not None
                yield updates
        finally:
            if unfinished:
                self._dropped.append(jobs)
                self._work.set()

    def close(self) -> None:
        """Waits for the step in flight, and frees whatever still runs."""
        self._ending = True
        self._work.set()
        self._thread.join()

    def _drive(self) -> None:
        ending = False
        while not ending:
            if not self._jobs:
                self._work.wait()
            self._work.clear()
            ending = self._ending
            mail: Mail = []
            try:
                with self._requests.loop.guard.hold():
                    self._turn(mail, ending)
            except Exception as error:
                logging.getLogger("qwlab").exception("A step failed.")
                self.failure = f"A step failed with {type(error).__name__}: {error}"
                mail += [(job, EngineError(self.failure)) for job in self._jobs]
                self._dropped.append(list(self._jobs))
                self._work.set()
            if mail:
                self._events.call_soon_threadsafe(_deliver, mail)

    def _turn(self, mail: Mail, ending: bool) -> None:
        # Counted first, so that a job is never dropped before it has arrived.
        dropped = len(self._dropped)
        while self._arrived:
            self._jobs.update(dict.fromkeys(self._arrived.popleft()))
        leaving = list(self._jobs) if ending else [job for _ in range(dropped) for job in self._dropped.popleft()]
        for job in leaving:
            self._end(job)
        unfinished = False
        for job in list(self._jobs):
            if job.reply is None and (job.leader is None or job.leader.answered):
                try:
                    job.reply = self._requests.sequences.submit(job.request._replace(tokens=list(job.request.tokens)))
                except QwlabError as error:  # such as an adapter that was removed meanwhile
                    mail.append((job, error))
                    job.answered = True
                    self._end(job)
            unfinished = unfinished or (job.reply is not None and job.reply.run.finish_reason is None)
        if unfinished:
            self._requests.loop.step()
            self.failure = None
        for job in list(self._jobs):
            if (reply := job.reply) is None:
                continue
            run = reply.run
            if run.finish_reason or len(run.sequence.tokens) > run.start + len(reply.tokens):
                mail.append((job, run.error or self._update(job, reply)))
                job.answered = True
                if run.finish_reason:
                    self._end(job)

    def _update(self, job: _Job, reply: Reply) -> Update:
        run, piece = reply.run, reply.piece()
        update = Update(job.index, piece.text, piece.reasoning, piece.tokens, finish_reason=piece.finish_reason)
        self._metrics.generated_tokens += len(piece.tokens)
        if piece.logprobs is not None:
            update.logprobs, update.top_logprobs = piece.logprobs, piece.top_logprobs or []
            if not job.answered:
                update.prompt_logprobs = run.prompt_logprobs
                update.prompt_top_logprobs = run.prompt_top_logprobs
        if (parser := job.request.parser) and len(parser.tool_calls) > job.calls_sent:
            update.tool_calls, job.calls_sent = parser.tool_calls[job.calls_sent :], len(parser.tool_calls)
        if piece.finish_reason:
            update.usage = Usage(run.start, run.cached_tokens, len(reply.tokens))
        return update

    def _end(self, job: _Job) -> None:
        if job not in self._jobs:
            return
        del self._jobs[job]
        if reply := job.reply:
            run = reply.run
            self._requests.loop.abort(run)
            self._metrics.finished(run, timings(run, len(reply.tokens)))


def _deliver(mail: Mail) -> None:
    for job, item in mail:
        job.inbox.put_nowait(item)
