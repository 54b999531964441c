"""The prefix cache: match, reserve, publish, fork and release, across the pages and the slots.

Tokens are the truth, and anything here that no running sequence uses may be evicted. An id can be handed on while a
step in flight still writes to it, because the device runs steps, and the copies before them, in order.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from qwlab.cache.key import CacheKey
from qwlab.cache.pool import PagePool

CHEAP_TOKENS = 1024  # a state this shallow is quick to recompute, so it never displaces a deeper one


@dataclass(eq=False)
class CacheEntry:
    """One sequence's share of the cache."""

    tokens: list[int]  # the sequence's own list
    length: int = 0  # the pages and the slot cover this many of them
    pages: list[int] = field(default_factory=list)
    slot: int | None = None
    digests: list[bytes] = field(default_factory=list)
    published: int = 0  # pages that the prefix cache has been offered
    private: bool = False  # others would not have computed the same, as under hooks, so it is not shared
    key: CacheKey = CacheKey()
    awaited: bool = False  # it is about to go on or to be forked, so it counts as deep


class CacheManager:
    def __init__(self, pages: int, page_size: int, slots: int, reuse: bool, note: Callable[[str, str], None]) -> None:
        self.page_size, self.slot_count, self.reuse, self._note = page_size, slots, reuse, note
        self.pool = PagePool(pages)
        self.free_slots = list(range(slots - 1, -1, -1))
        self.snapshots: dict[bytes, int] = {}
        self.parked: OrderedDict[CacheEntry, int] = OrderedDict()  # entry -> when it was parked
        # The slots that may be evicted, oldest first: slot -> its snapshot's digest, or its parked entry.
        self._shallow: OrderedDict[int, bytes | CacheEntry] = OrderedDict()
        self._deep: OrderedDict[int, bytes | CacheEntry] = OrderedDict()
        self._clock = count()
        self.page_copies: list[tuple[int, int]] = []
        self.slot_copies: list[tuple[int, int]] = []

    @property
    def occupancy(self) -> float:
        """The share of pages that running sequences hold; the others can all be evicted."""
        return self.pool.pinned / self.pool.size

    def admit(self, entry: CacheEntry, *, reuse: bool, most: int | None = None, room: int = 0) -> int | None:
        """Give an entry a slot and pages for all its tokens, starting from the longest cached prefix, up to `most`.

        It gets pages for `room` tokens if that is more. Returns how many tokens' pages matched, which may lie beyond
        any snapshot; or None if there is no room.
        """
        most = len(entry.tokens) - 1 if most is None else min(most, len(entry.tokens) - 1)
        self._rewind(entry, most)
        hits: list[int] = []
        matched, snapshot = 0, None
        if reuse and self.reuse and not entry.length:
            hits = self._match(entry, len(entry.tokens) - 1)[: most // self.page_size]
            matched = len(hits) * self.page_size
            while self.slot_count and hits and (snapshot := self.snapshots.get(entry.digests[len(hits) - 1])) is None:
                hits.pop()
        missing = self._pages_for(max(len(entry.tokens), room)) - len(entry.pages) - len(hits)
        if self.pool.pinned + self.pool.unpinned(entry.pages + hits) + missing > self.pool.size:
            return None
        self._unpark(entry)
        if hits:
            self.pool.share(hits)
            entry.pages, entry.length, entry.published = hits, len(hits) * self.page_size, len(hits)
        self.pool.pin(entry.pages, 1)
        for _ in range(missing):
            self.grow(entry)
        if self.slot_count and entry.slot is None:
            if snapshot is not None:
                self._tier(entry.length).move_to_end(snapshot)
            entry.slot = self._take_slot(deep=True)
            assert entry.slot is not None, "there is a slot for every seat"
            if snapshot is not None and snapshot != entry.slot:
                self.slot_copies.append((snapshot, entry.slot))
        return matched

    def grow(self, entry: CacheEntry) -> bool:
        """One more page for a running entry, unless running sequences hold them all."""
        if self.pool.pinned == self.pool.size:
            return False
        page = self._take_page()
        assert page is not None
        entry.pages.append(page)
        self.pool.pin([page], 1)
        return True

    def advance(self, entry: CacheEntry, length: int) -> None:
        """A step's result is back: its full pages can now serve others."""
        entry.length, full = length, length // self.page_size
        if full > entry.published and self.reuse and not entry.private:
            entry.key.extend_chain(entry.digests, entry.tokens, full, self.page_size)
            for index in range(entry.published, full):
                self.pool.publish(entry.pages[index], entry.digests[index])
            entry.published = full

    def reserve_snapshot(self, entry: CacheEntry, length: int) -> tuple[bytes, int] | None:
        """A digest and a slot for the state after `length` tokens; None if it is known or no slot is spare."""
        entry.key.extend_chain(entry.digests, entry.tokens, length // self.page_size, self.page_size)
        digest = entry.digests[length // self.page_size - 1]
        slot = None if digest in self.snapshots else self._take_slot(deep=length >= CHEAP_TOKENS)
        return None if slot is None else (digest, slot)

    def add_snapshot(self, digest: bytes, slot: int, length: int) -> None:
        """Call once the step that writes it is complete on the host: only a later step may read or reuse the slot."""
        if digest in self.snapshots:
            self.free_slots.append(slot)
        else:
            self.snapshots[digest] = slot
            self._tier(length)[slot] = digest

    def refresh_snapshots(self, entry: CacheEntry, marks: tuple[int, ...]) -> None:
        """A long tool loop adds snapshots at every turn. They must not push out those that its edits go back to."""
        for pages in (mark // self.page_size for mark in reversed(marks)):
            if 0 < pages <= len(entry.digests) and (slot := self.snapshots.get(entry.digests[pages - 1])) is not None:
                self._tier(pages * self.page_size).move_to_end(slot)

    def find(self, entry: CacheEntry) -> tuple[list[int], int | None] | None:
        """The pages and any snapshot of a new entry's tokens, which fill whole pages, if all of that is cached."""
        pages = self._match(entry, len(entry.tokens))
        if len(pages) * self.page_size < len(entry.tokens):
            return None
        slot = self.snapshots.get(entry.digests[-1])
        return None if self.slot_count and slot is None else (pages, slot)

    def make_room(self, entry: CacheEntry) -> bool:
        """Pages for such an entry, as if it were running, for contents from elsewhere. It starts with those cached."""
        hits, count = self._match(entry, len(entry.tokens)), len(entry.tokens) // self.page_size
        if self.pool.pinned + self.pool.unpinned(hits) + count - len(hits) > self.pool.size:
            return False
        self.pool.share(hits)
        self.pool.pin(hits, 1)
        entry.pages, entry.length, entry.published = hits, len(hits) * self.page_size, len(hits)
        while len(entry.pages) < count:
            self.grow(entry)
        return True

    def reserve_states(self, entry: CacheEntry, lengths: list[int]) -> dict[int, int]:
        """A slot for each of these states that is not cached, even if it is shallow."""
        entry.key.extend_chain(entry.digests, entry.tokens, len(entry.pages), self.page_size)
        self.refresh_snapshots(entry, tuple(lengths))
        slots = {}
        for length in lengths:
            if entry.digests[length // self.page_size - 1] not in self.snapshots:
                if (slot := self._take_slot(deep=True)) is not None:
                    slots[length] = slot
        return slots

    def park(self, entry: CacheEntry) -> None:
        """A running entry stops. It keeps what it has for as long as nobody needs the room."""
        self.pool.pin(entry.pages, -1)
        self._trim(entry, self._pages_for(entry.length))
        if entry.length:
            self._set_aside(entry)
        else:
            self.drop(entry)

    def drop(self, entry: CacheEntry, *, stale: bool = False) -> None:
        """Release all that an entry holds. It must not be running."""
        when = self.parked.get(entry) if stale else None
        self._unpark(entry)
        if not stale:
            entry.published = 0  # a page that lost the race to be published may be the only copy by now
            self.advance(entry, entry.length)
        self.pool.release(entry.pages, next(self._clock) if when is None else when, stale=stale)
        if entry.slot is not None:
            self.free_slots.append(entry.slot)
        entry.pages, entry.slot, entry.length, entry.published, entry.private = [], None, 0, 0, False

    def rekey(self, entry: CacheEntry, key: CacheKey) -> None:
        """An entry that is not running goes on under this key. It keeps what both keys would have computed alike."""
        if key != entry.key:
            length = entry.key.agreement(key)
            self._rewind(entry, length)
            del entry.digests[length // self.page_size :]
            entry.key = key

    def clear(self) -> None:
        """Forget all that no running sequence holds."""
        for entry in list(self.parked):
            self.drop(entry)
        for digest in list(self.pool.by_digest):
            self.pool.withdraw(digest)
        self.free_slots += self.snapshots.values()
        for index in (self.snapshots, self._shallow, self._deep):
            index.clear()

    def distrust(self, entry: CacheEntry) -> None:
        """Withdraw all that is filed under an entry's prefixes. A NaN reaches the earlier tokens of its own chunk."""
        entry.private = True
        for digest in entry.digests:
            self.pool.withdraw(digest)
            if digest in self.snapshots:
                self._evict_slot(self.snapshots[digest])

    def truncate(self, entry: CacheEntry, length: int) -> None:
        """Forget a parked entry's tokens from `length` on."""
        self._rewind(entry, length)
        del entry.tokens[length:], entry.digests[length // self.page_size :]

    def _rewind(self, entry: CacheEntry, length: int) -> None:
        """Make a parked entry cover at most `length` tokens. A recurrent state cannot go back, so it is dropped."""
        if entry.length <= length:
            return
        if self.slot_count or length < self.page_size:
            self.drop(entry)
        else:
            full = length // self.page_size  # a full page may be shared, so it is never written again
            self._trim(entry, full)
            entry.length, entry.published = full * self.page_size, min(entry.published, full)

    def fork(self, parent: CacheEntry, child: CacheEntry) -> None:
        """Let a new entry share what it can of `parent`, for which no step may be in flight."""
        length, child.key, child.awaited = parent.length, parent.key, parent.awaited
        if length > len(child.tokens):
            length = 0 if self.slot_count else len(child.tokens) // self.page_size * self.page_size
        if not length:
            return
        full, slot, pages = length // self.page_size, parent.slot, parent.pages
        child.pages, child.length, child.private = pages[:full], length, parent.private
        child.digests, child.published = parent.digests[:full], min(parent.published, full)
        self.pool.share(child.pages)
        was_parked = parent in self.parked
        self._unpark(parent)  # so that the room for its copy is not found by evicting it
        page = self._take_page() if length % self.page_size else -1
        child.slot = self._take_slot(deep=True) if self.slot_count else None
        if was_parked:
            self._set_aside(parent)
        if page is not None and page >= 0:
            child.pages.append(page)
            self.page_copies.append((pages[full], page))
        if page is None or (self.slot_count and child.slot is None):
            child.length = full * self.page_size
            self.drop(child)
            return
        if slot is not None and child.slot is not None:
            self.slot_copies.append((slot, child.slot))
        self._set_aside(child)

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _match(self, entry: CacheEntry, length: int) -> list[int]:
        """The cached pages within this many tokens. A request's last token has to run, to give logits."""
        hits = []
        for index in range(length // self.page_size):
            entry.key.extend_chain(entry.digests, entry.tokens, index + 1, self.page_size)
            if (page := self.pool.by_digest.get(entry.digests[index])) is None:
                break
            hits.append(page)
        return hits

    def _trim(self, entry: CacheEntry, pages: int) -> None:
        self.pool.release(entry.pages[pages:], next(self._clock))
        del entry.pages[pages:]

    def _set_aside(self, entry: CacheEntry) -> None:
        self.parked[entry] = next(self._clock)
        if entry.slot is not None:
            (self._deep if entry.awaited else self._tier(entry.length))[entry.slot] = entry

    def _unpark(self, entry: CacheEntry) -> None:
        if self.parked.pop(entry, None) is not None and entry.slot is not None:
            self._shallow.pop(entry.slot, None)
            self._deep.pop(entry.slot, None)

    def _take_page(self) -> int | None:
        pool = self.pool
        while not pool.free and self.parked:
            entry, when = next(iter(self.parked.items()))
            if pool.idle and next(iter(pool.idle.values())) <= when:
                break
            self._note("evict", f"a parked sequence of {entry.length:,} tokens, for its pages")
            self.drop(entry, stale=True)
        return pool.take() if pool.free or pool.idle else None

    def _tier(self, length: int) -> OrderedDict[int, bytes | CacheEntry]:
        return self._deep if length >= CHEAP_TOKENS else self._shallow

    def _take_slot(self, *, deep: bool) -> int | None:
        tier = self._shallow or (self._deep if deep else None)
        if not self.free_slots and tier:
            self._evict_slot(next(iter(tier)))
        return self.free_slots.pop() if self.free_slots else None

    def _evict_slot(self, slot: int) -> None:
        tier = self._deep if slot in self._deep else self._shallow
        if isinstance(owner := tier[slot], CacheEntry):
            self._note("evict", f"a parked sequence of {owner.length:,} tokens, for its slot")
            self.drop(owner)
        else:
            self._note("evict", "a snapshot")
            del tier[slot], self.snapshots[owner]
            self.free_slots.append(slot)
