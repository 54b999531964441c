"""The parent's side of the rank processes. Whatever goes wrong with one of them stops them all."""

import logging
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

import psutil

from qwlab.errors import EngineError, QwlabError
from qwlab.progress import progress_stream
from qwlab.step import Problem

AFTER_ANSWER_S = 300.0  # how long the others may take once one rank has answered
AFTER_REFUSAL_S = 5.0  # or has refused, in which case they may be waiting for it in a collective
ABANDON_S = 2.0  # how long a call may take after `abandon`
POLL_S = 0.1
PIPE_BYTES = 2**15  # a longer message may not fit the pipe, and then waits for its reader
ENDED = "The ranks have stopped. Call close() and initialize() to start again."
SUSPENDED = "is suspended, as by SIGSTOP or a debugger."


class RankFailure(EngineError):
    """A rank raised, died or did not answer."""


class Processes:
    """One caller at a time, except for `problem` and `abandon`."""

    def __init__(self, count: int, environment: Mapping[str, str]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="qwlab-ranks-"))
        self.children: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._failure, self._abandoned_at = "", -math.inf
        self.stop = weakref.finalize(self, _stop, os.getpid(), self.children, self._pipes, self.folder)
        # A notebook may have found the package through sys.path.
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path if isinstance(path, str))
        for rank in range(count):  # -u also unbuffers C's output, which a killed rank would lose
            ours, theirs = Pipe()
            self._pipes.append(ours)
            arguments = map(str, (rank, theirs.fileno(), os.getpid(), self.folder))
            with theirs, open(self.folder / f"{rank}.log", "wb") as output:
                child = subprocess.Popen(
                    [sys.executable, "-P", "-u", "-m", "qwlab.worker.ranks.rank", *arguments],
                    stdin=subprocess.DEVNULL, stdout=output, stderr=output, pass_fds=[theirs.fileno()],
                    env={**environment, "PYTHONPATH": paths},
                    start_new_session=True,  # Ctrl-C and Jupyter's interrupt go to a whole process group
                )  # fmt: skip
            self.children.append(child)

    def call(self, function: Callable[..., Any], *args: Any, timeout_s: float | None = None) -> list[Any]:
        """Each rank's `function(rank, *args)`. A QwlabError that all of them raise leaves them running."""
        self.post(None, function, *args)
        try:
            answers = self._answers(timeout_s)
        except BaseException as error:
            self._give_up(error)
            raise
        if answers[0][0] == "refused":
            raise answers[0][1]
        return [value for _, value in answers]

    def post(self, keep_as: int | None, function: Callable[..., Any], *args: Any) -> None:
        """Start a call. Its result stays in `rank.kept`, and a failure shows at the next `call`."""
        if not self.stop.alive:
            raise RankFailure(f"{ENDED} {self._failure}")
        message, started = pickle.dumps((keep_as, function, args)), time.monotonic()
        try:
            while len(message) > PIPE_BYTES and (suspended := self._suspended()) is not None:
                if self._is_abandoned(started):
                    raise self._silence([suspended], started)
                time.sleep(POLL_S)
            for pipe in self._pipes:
                with suppress(OSError):  # a rank has died, and reading its pipe will say how
                    pipe.send_bytes(message)
        except BaseException as error:
            self._give_up(error)
            raise

    def problem(self) -> Problem | None:
        if not self.stop.alive:
            return Problem("failed", f"{ENDED} {self._failure}")
        if death := self._death():
            return Problem("failed", str(death))
        rank = self._suspended()
        return None if rank is None else Problem("stalled", f"Rank {rank} {SUSPENDED}")

    def abandon(self) -> None:
        """Give up the call in progress, or one that is about to start, unless it ends soon."""
        self._abandoned_at = time.monotonic()

    def _is_abandoned(self, started: float) -> bool:
        return (
            started < self._abandoned_at + ABANDON_S and time.monotonic() > max(started, self._abandoned_at) + ABANDON_S
        )

    def _give_up(self, error: BaseException) -> None:
        self._failure = f"The cause was {type(error).__name__}: {error}"
        self.stop()

    def _answers(self, timeout_s: float | None) -> list[tuple[str, Any]]:
        answers: dict[int, tuple[str, Any]] = {}
        started, refusal = time.monotonic(), None
        deadline = started + (timeout_s or 1e6)
        while waiting := {pipe: rank for rank, pipe in enumerate(self._pipes) if rank not in answers}:
            ready = wait(list(waiting), POLL_S)
            if not ready and (time.monotonic() > deadline or self._is_abandoned(started)):
                raise refusal or self._silence(list(waiting.values()), started)
            for rank in (rank for pipe, rank in waiting.items() if pipe in ready):
                kind, value = self._receive(rank)
                if kind == "log":
                    logging.getLogger("qwlab").log(value[0], "%s", value[1])
                elif kind == "text":
                    print(value, end="", file=progress_stream(), flush=True)
                else:
                    answers[rank], refusal = (kind, value), value if kind == "refused" else refusal
                    deadline = min(deadline, time.monotonic() + (AFTER_REFUSAL_S if refusal else AFTER_ANSWER_S))
        if isinstance(refusal, QwlabError) and any(kind == "done" for kind, _ in answers.values()):
            raise refusal
        return [answers[rank] for rank in sorted(answers)]

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            kind, value = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):
            kind, value = "failed", "its pipe closed"
        if kind != "failed":
            return kind, value
        time.sleep(0.2)  # a death makes the others' collectives raise, and is the better explanation
        raise self._death() or self._blame(rank, f"failed:\n{value}")

    def _death(self) -> RankFailure | None:
        for rank, child in enumerate(self.children):
            if (code := child.poll()) is not None:
                hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
                how = f"was ended by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
                return self._blame(rank, f"{how}.{hint}")
        return None

    def _suspended(self) -> int | None:
        for rank, child in enumerate(self.children):
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(child.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    return rank
        return None

    def _silence(self, ranks: list[int], started: float) -> RankFailure:
        """All ranks wait in a collective for one that is stuck, so silence alone does not say which that is."""
        if (rank := self._suspended()) is not None:
            return self._blame(rank, SUSPENDED)
        others = "".join(f" Nor did rank {other}." for other in ranks[1:])
        return self._blame(ranks[0], f"did not answer within {time.monotonic() - started:.0f} s.{others}")

    def _blame(self, rank: int, what: str) -> RankFailure:
        output = ""
        with suppress(OSError):
            output = (self.folder / f"{rank}.log").read_text(errors="replace")[-3000:].strip()
        return RankFailure(f"Rank {rank} {what}" + (f"\nIts last output:\n{output}" if output else ""))


def _stop(owner: int, children: list[subprocess.Popen[bytes]], pipes: list[Connection], folder: Path) -> None:
    """Ranks hold nothing to save, and an orderly end of NCCL would wait for a peer that may be stuck."""
    if os.getpid() != owner:
        return
    for child in children:
        child.kill()
    for child, pipe in zip(children, pipes, strict=False):
        with suppress(subprocess.TimeoutExpired):
            child.wait(30)
        pipe.close()
    shutil.rmtree(folder, ignore_errors=True)
