"""A rank's process: it calls the functions that its parent sends, in order, until the parent is gone.

torch is imported only by the first of those calls, so the watch on the parent starts at once.
"""

import faulthandler
import io
import logging
import os
import pickle
import shutil
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from qwlab.errors import QwlabError


@dataclass
class Rank:
    """What a process keeps between calls. Each function that is sent gets it as its first argument."""

    index: int
    device: Any = None
    comm: Any = None
    worker: Any = None
    kept: dict[int, Any] = field(default_factory=dict)  # results of calls that the parent did not wait for


class _Parent(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._sending = pipe, threading.Lock()

    def send(self, kind: str, value: Any) -> None:
        message = pickle.dumps((kind, value))  # not the pipe's own pickler, which would share tensors' memory
        with self._sending:
            self._pipe.send_bytes(message)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.levelno, record.getMessage()))


class _ParentsStderr(io.TextIOBase):
    """Brings the progress bar to the notebook's cell."""

    encoding = "utf-8"

    def __init__(self, parent: _Parent) -> None:
        self._parent = parent

    def write(self, text: str) -> int:
        self._parent.send("text", text)
        return len(text)


def _listen(pipe: Connection, calls: SimpleQueue[bytes], parent_pid: int, folder: str) -> None:
    """Ends the process even from inside a collective. A fork of the parent may hold the pipe open, hence the pid."""
    with suppress(EOFError, OSError):
        while os.getppid() == parent_pid:
            if pipe.poll(1):
                calls.put(pipe.recv_bytes())
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def main(index: int, descriptor: int, parent_pid: int, folder: str) -> None:
    pipe, rank = Connection(descriptor), Rank(index)
    calls: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, calls, parent_pid, folder)).start()
    faulthandler.enable()
    parent = _Parent(pipe)
    if index == 0:
        logging.getLogger("qwlab").addHandler(parent)
        sys.stderr = _ParentsStderr(parent)
    while True:
        keep_as = None
        try:
            keep_as, function, args = pickle.loads(calls.get())
            if keep_as is None:
                parent.send("done", function(rank, *args))
            else:
                rank.kept[keep_as] = function(rank, *args)
        except BaseException as error:
            if isinstance(error, QwlabError) and keep_as is None:
                parent.send("refused", error)
            else:
                parent.send("failed", traceback.format_exc())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
