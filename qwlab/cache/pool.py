"""The pool of pages: counted references, and an LRU of published pages that nobody refers to."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.free = list(range(size - 1, -1, -1))
        self.references = [0] * size
        self.idle: OrderedDict[int, int] = OrderedDict()  # page -> when it was last used; the first goes first
        self.by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._pins = [0] * size  # references from running sequences
        self.pinned = 0  # pages with any

    def take(self) -> int:
        """A free page, or else the oldest idle one."""
        if self.free:
            page = self.free.pop()
        else:
            page = self.idle.popitem(last=False)[0]
            del self.by_digest[self._digests.pop(page)]
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.idle.pop(page, None)
            self.references[page] += 1

    def release(self, pages: list[int], when: int, *, stale: bool = False) -> None:
        """The end of a sequence is evicted before its start, which others may share. Stale pages go before all."""
        for page in pages if stale else reversed(pages):
            self.references[page] -= 1
            if self.references[page]:
                continue
            if page in self._digests:
                self.idle[page] = when
                self.idle.move_to_end(page, last=not stale)
            else:
                self.free.append(page)

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self.by_digest:
            self.by_digest[digest], self._digests[page] = page, digest

    def withdraw(self, digest: bytes) -> None:
        if (page := self.by_digest.pop(digest, None)) is not None:
            del self._digests[page]
            if self.idle.pop(page, None) is not None:
                self.free.append(page)

    def pin(self, pages: Iterable[int], change: int) -> None:
        pins = self._pins
        for page in pages:
            was = pins[page] > 0
            pins[page] += change
            self.pinned += (pins[page] > 0) - was

    def survey(self, stride: int) -> list[int]:
        """For every `stride`-th page: 2 if a running sequence holds it, 1 if it is evictable, 0 if it is free."""
        pages = range(0, self.size, stride)
        return [2 if self._pins[page] else int(bool(self.references[page]) or page in self.idle) for page in pages]

    def unpinned(self, pages: Iterable[int]) -> int:
        return sum(not self._pins[page] for page in pages)
