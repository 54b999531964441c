"""Which encoders of features probes the worker holds. One stays until another, or an adapter, is loaded."""

from weakref import WeakSet

from qwlab.engine.adapters import Adapters
from qwlab.engine.loop import Loop
from qwlab.engine.sequence import Run
from qwlab.errors import BudgetError
from qwlab.step import Encoder


class Encoders:
    """Every method needs the guard."""

    def __init__(self, loop: Loop, adapters: Adapters) -> None:
        self.nbytes = 0  # on a device
        self._loop, self._adapters = loop, adapters
        self._users: dict[bytes, WeakSet[Run]] = {}  # by the digest of each that is loaded

    def load(self, run: Run) -> None:
        """Those that a run needs, before it is queued."""
        wanted = {each.probe.encoder: each.encoder for each in run.options.probes if each.encoder}
        for digest in wanted.keys() & self._users.keys():
            self._users[digest].add(run)
        if new := {digest: encoder for digest, encoder in wanted.items() if digest not in self._users}:
            try:
                self._install(new)
            except BudgetError:
                self._install({})
                raise
            self._users |= {digest: WeakSet([run]) for digest in new}

    def drop_idle(self) -> None:
        if self._users:
            self._install({})

    def _install(self, new: dict[bytes, Encoder]) -> None:
        if self._loop.closed:
            return
        self._loop.drain()
        self._users = {key: runs for key, runs in self._users.items() if any(not run.finish_reason for run in runs)}
        self.nbytes = self._loop.worker.set_encoders({**dict.fromkeys(self._users), **new}, self._adapters.nbytes)
