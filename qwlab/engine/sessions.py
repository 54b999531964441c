"""Chat sessions: a parked sequence for each id, which the next turn extends if it can."""

from collections import OrderedDict
from collections.abc import Hashable

from qwlab.cache.manager import CacheManager
from qwlab.engine.sequence import Sequence

MOST_SESSIONS = 1024  # forgetting one loses only its cache, since every turn brings the whole conversation


class Sessions:
    def __init__(self) -> None:
        self._parked: OrderedDict[Hashable, Sequence] = OrderedDict()

    def __len__(self) -> int:
        return len(self._parked)

    def resume(self, session_id: Hashable, sequence: Sequence, cache: CacheManager) -> None:
        """Hand the session's cache to a new turn's sequence, if that begins with the same tokens."""
        if (old := self._parked.pop(session_id, None)) is None:
            return
        entry = old.cache
        if entry.length < len(sequence.tokens) and sequence.tokens[: entry.length] == old.tokens[: entry.length]:
            del entry.digests[entry.length // cache.page_size :]
            entry.tokens, sequence.cache = sequence.tokens, entry
        else:
            cache.drop(entry)

    def keep(self, session_id: Hashable, sequence: Sequence, cache: CacheManager) -> None:
        if old := self._parked.pop(session_id, None):
            cache.drop(old.cache)
        for other in [other for other, kept in self._parked.items() if not kept.cache.length]:
            del self._parked[other]  # its cache has been evicted, and its tokens can take megabytes
        self._parked[session_id] = sequence
        if len(self._parked) > MOST_SESSIONS:
            cache.drop(self._parked.popitem(last=False)[1].cache)
