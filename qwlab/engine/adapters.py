"""The loaded LoRA adapters: a name for the caller, a slot for the worker, and an identity for the cache."""

import itertools
import os
from typing import Any

from qwlab.engine.loop import Loop
from qwlab.engine.sequence import NO_ADAPTER, Adapter
from qwlab.errors import BudgetError, RequestError


class Adapters:
    """`add` and `remove` need the guard. `loaded` is replaced and never changed, so anyone may read it."""

    def __init__(self, loop: Loop, most: int) -> None:
        self.loaded: dict[str, Adapter] = {}
        self.nbytes = 0  # on a device
        self._loop, self._most = loop, most

    def find(self, name: Any) -> Adapter:
        loaded = self.loaded
        if name is None:
            return NO_ADAPTER
        if not isinstance(name, str) or name not in loaded:
            advice = f"Loaded: {', '.join(map(repr, loaded))}" if loaded else "Call add_adapter(name, path) first"
            raise RequestError(f"There is no adapter {name!r:.80}. {advice}.")
        return loaded[name]

    def read(self, name: Any, path: Any) -> Adapter:
        """The slow half of adding, during which the engine goes on stepping."""
        from qwlab.loader.lora import copy_adapter, identity, read_adapter

        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise RequestError(f"An adapter's name must be a line of text; got {name!r:.80}.")
        if not (on_disk := isinstance(path, str | os.PathLike)) and not hasattr(path, "active_peft_config"):
            raise RequestError(f"An adapter's path must be a folder, hub id or PeftModel, not {type(path).__name__}.")
        slot, worker = self._slot_for(name), self._loop.worker
        if worker.plan.invariant:
            raise RequestError("BATCH_INVARIANT takes no adapters, since their sums depend on each other. Merge it.")
        pairs = (read_adapter if on_disk else copy_adapter)(path, worker.spec, worker.plan.dtype)
        return Adapter(slot, identity(pairs), pairs)

    def add(self, name: str, adapter: Adapter) -> None:
        self._change(name, self.loaded | {name: adapter._replace(slot=self._slot_for(name))})

    def remove(self, name: str) -> None:
        self.find("" if name is None else name)
        self._change(name, {other: adapter for other, adapter in self.loaded.items() if other != name})

    def _slot_for(self, name: str) -> int:
        loaded, most = self.loaded, self._most
        if name in loaded:
            return loaded[name].slot
        if len(loaded) >= most:
            advice = f"Remove one of {', '.join(map(repr, loaded))}, or raise it" if loaded else "Raise it"
            raise BudgetError(f"No slot is free for the adapter {name!r}: MAX_ADAPTERS is {most}. {advice}.")
        taken = {adapter.slot for adapter in loaded.values()}
        return next(slot for slot in itertools.count(1) if slot not in taken)

    def _change(self, name: str, wanted: dict[str, Adapter]) -> None:
        self._loop.drain()
        scheduler = self._loop.scheduler
        if users := sum(run.options.adapter == name for run in (*scheduler.running, *scheduler.waiting)):
            raise RequestError(
                f"The adapter {name!r} is in use by {users} unfinished request{'s' if users > 1 else ''}. "
                "Let them finish, or close their iterators."
            )
        try:
            self._install(wanted)
        except BudgetError:
            self._install(self.loaded)  # the old banks may have gone already
            raise

    def _install(self, adapters: dict[str, Adapter]) -> None:
        self.nbytes = self._loop.worker.set_adapters({adapter.slot: adapter.pairs for adapter in adapters.values()})
        self.loaded = adapters
