"""`save_cache` and `load_cache`: a prompt's part of the prefix cache, to a file and back."""

import os
from array import array
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from qwlab.cache import file as cache_file
from qwlab.cache.key import CacheKey
from qwlab.cache.layout import CacheLayout
from qwlab.cache.manager import CacheEntry
from qwlab.cache.snapshots import saved_lengths
from qwlab.checks import suggest
from qwlab.engine.request.parser import PROMPT_OPTIONS, Request
from qwlab.engine.runtime import Runtime
from qwlab.errors import BudgetError, EngineError, RequestError
from qwlab.step import Step

OPTIONS = ("adapter", *PROMPT_OPTIONS)
PIECE_TOKENS = 16_384  # of one layer, which are on their way to the file at once
ATTEMPTS = 3  # other callers' requests may evict what has just been read

Found = Callable[[list[int], int | None], None]  # is given the pages and the slot of a prefix, under the guard


class SavedCaches:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, plan = runtime, runtime.plan
        self._layout = CacheLayout.of(runtime.spec, plan.page_size, plan.dtype, plan.kv_dtype)

    def save(self, prompt: Any, path: Any, options: Mapping[str, Any]) -> None:
        from qwlab.worker.saved import read_pages, read_slot

        runtime, layout, path = self._runtime, self._layout, self._check(path)
        if unknown := options.keys() - set(OPTIONS):
            raise RequestError(f"save_cache takes no {min(unknown)}; {suggest(min(unknown), OPTIONS, 'options')}")
        request = runtime.parser.read(prompt, {**options, "max_new_tokens": 0})
        tokens, adapter = request.tokens, runtime.adapters.find(request.options.adapter)
        states = saved_lengths(len(tokens), request.marks, layout.page_size) if layout.slot_bytes else []
        length = max(states, default=0) if layout.slot_bytes else len(tokens) // layout.page_size * layout.page_size
        identity = runtime.identity.describe()
        identity |= {"adapter": adapter.identity.hex(), "adapter name": request.options.adapter or ""}
        contents = cache_file.Contents(identity, tokens, length * (length > 1), layout.pages["keys"].layers, states)
        contents = contents._replace(images=request.options.changes)
        held: list[Any] = [array("i", tokens)]

        def keep_state(pages: list[int], slot: int | None) -> None:
            held.extend([] if slot is None else [read_slot(runtime.worker, name, slot) for name in layout.slots])

        def pieces(pages: list[int]) -> Iterator[Any]:
            yield from held
            step = PIECE_TOKENS // layout.page_size
            for name in layout.pages:
                for layer in range(contents.layers):
                    for at in range(0, len(pages), step):
                        yield read_pages(runtime.worker, name, layer, pages[at : at + step])

        def write(file: BinaryIO, pages: list[int], slot: int | None) -> None:
            keep_state(pages, slot)
            cache_file.write(file, contents, layout, pieces(pages))

        with cache_file.replacing(path) as file:
            for earlier in sorted(states)[:-1]:
                self._with_prefix(request, earlier, adapter.identity, keep_state)
            if contents.length:
                self._with_prefix(request, length, adapter.identity, partial(write, file))
            else:
                write(file, [], None)

    def load(self, path: Any) -> list[int]:
        runtime, path = self._runtime, self._check(path)
        contents, well_shaped = cache_file.read(path, self._layout)
        theirs = contents.identity
        runtime.identity.check(path, theirs, has_images=bool(contents.images))
        adapters = {each.identity.hex(): each.identity for each in runtime.adapters.loaded.values()} | {"": b""}
        if (adapter := adapters.get(str(theirs.get("adapter")))) is None:
            raise RequestError(f"{path} was saved with the adapter {theirs.get('adapter name')!r:.80}. Add it first.")
        if not well_shaped or contents.layers < sum(block.mixer == "attention" for block in runtime.spec.blocks):
            raise RequestError(f"{path} is damaged: its tensors do not have this model's shapes.")
        tokens = runtime.defaults.token_ids(contents.tokens, f"The prompt in {path}")
        try:
            runtime.parser.check_length(len(tokens), 0)
        except BudgetError as error:
            raise BudgetError(f"{path} is too large: {error}") from None
        runtime.driver.call(partial(self._restore, path, contents, adapter))
        return tokens

    def _restore(self, path: Path, contents: cache_file.Contents, adapter: bytes) -> None:
        from qwlab.worker.saved import fill

        runtime, cache, plan = self._runtime, self._runtime.cache, self._runtime.plan
        key = self._key(adapter, contents.images)
        states = [length for length in contents.states if length > 0 and length % plan.page_size == 0]
        states = states[: plan.slots - plan.seats]
        length = max(states, default=0) if plan.slots else contents.length // plan.page_size * plan.page_size
        entry = CacheEntry(contents.tokens[:length], key=key)
        if not cache.make_room(entry):
            raise BudgetError(f"{path} is too large for the pages that running requests leave. Let them finish.")
        slots: dict[int, int] = {}
        try:
            slots = cache.reserve_states(entry, states)
            copies, cache.page_copies, cache.slot_copies = Step([], cache.page_copies, cache.slot_copies), [], []
            runtime.worker.each(fill, copies, path, entry.length, entry.pages[entry.published :], slots)
            cache.advance(entry, length)
            while slots:  # the most useful last, so that it stays longest
                at, slot = slots.popitem()
                cache.add_snapshot(entry.digests[at // plan.page_size - 1], slot, at)
        finally:
            cache.free_slots += slots.values()
            cache.park(entry)
            cache.drop(entry)

    def _with_prefix(self, request: Request, length: int, adapter: bytes, found: Found) -> None:
        """From the prefix cache, or else from a sequence that reads just that much."""
        runtime = self._runtime
        sequence, done = runtime.new_sequence(request.tokens[:length]), []
        entry = sequence.cache
        entry.awaited = True

        def look() -> None:
            key = self._key(adapter, request.options.changes)
            own = (
                (entry.pages, entry.slot) if (entry.length, entry.key, entry.private) == (length, key, False) else None
            )
            if where := own or runtime.cache.find(CacheEntry(entry.tokens, key=key)):
                found(*where)
                done.append(True)

        try:
            runtime.driver.call(look)
            for _ in range(ATTEMPTS):
                if not done:
                    with runtime.guard.hold():
                        runtime.start(run := runtime.new_run(sequence, request.options))
                    runtime.driver.wait(lambda: run.finish_reason is not None)
                    if run.error:
                        raise run.error
                    runtime.driver.call(look)
        finally:
            runtime.guard.soon(partial(runtime.free, sequence))
        if not done:
            raise BudgetError("Other requests kept evicting the prompt before it could be saved. Let them finish.")

    def _key(self, adapter: bytes, images: tuple[tuple[int, bytes], ...]) -> CacheKey:
        """Needs the guard. Afterwards no step is in flight."""
        loop = self._runtime.loop
        if loop.closed:
            raise EngineError("The engine was closed during this request.")
        if loop.hooks() or loop.worker.weight_edits() != self._runtime.identity.weight_edits:
            raise RequestError("Saved caches belong to the checkpoint, and this model has hooks or edited weights.")
        loop.drain()
        return CacheKey(loop.scheduler.weights_version, adapter, images)

    def _check(self, path: Any) -> Path:
        plan = self._runtime.plan
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise RequestError(f"A saved cache's path must be a file's name; got {path!r:.80}.")
        if not self._runtime.cache.reuse:
            raise RequestError("Saved caches go through the prefix cache. Set PREFIX_CACHE=on.")
        if 0 < plan.slots <= plan.seats:
            raise BudgetError("A hybrid model's saved cache needs a snapshot. Set MAX_SNAPSHOTS to 1 or more.")
        return Path(os.path.abspath(os.path.expanduser(os.fsdecode(path))))
