"""A run's readings, gathered as its steps return."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from qwlab.probes import Reading, Readings
from qwlab.spec import ModelSpec
from qwlab.step import Tap, Watches


class Recorder:
    """One run's readings. A position that is computed again after a preemption is not recorded again."""

    def __init__(self, watches: Watches, spec: ModelSpec) -> None:
        self._watches, self._spec = watches, spec
        self._pieces: dict[str, list[tuple[Any, ...]]] = {tap.kind: [] for tap in watches}
        self._done = 0  # every position before this has come back

    def next_position(self, start: int = 0, kind: str | None = None) -> int | None:
        """The first from `start` on that is still to be recorded."""
        start = max(start, self._done)
        lists = (positions for tap, positions in self._watches.items() if kind in (None, tap.kind))
        return min((each[bisect_left(each, start)] for each in lists if each[-1] >= start), default=None)

    def within(self, start: int, end: int) -> Watches:
        start = max(start, self._done)
        cut = ((tap, each[bisect_left(each, start) : bisect_left(each, end)]) for tap, each in self._watches.items())
        return {tap: positions for tap, positions in cut if positions}

    def add(self, pieces: Iterable[tuple[str, tuple[Any, ...]]], end: int) -> None:
        self._done = max(self._done, end)
        for kind, arrays in pieces:
            self._pieces[kind].append(arrays)

    def readings(self, tokens: list[int]) -> Readings:
        return Readings(self._reading(tap, tokens) for tap in self._watches)

    def _reading(self, tap: Tap, tokens: list[int]) -> Reading:
        import numpy

        pieces = self._pieces[tap.kind]
        if not pieces:
            nothing = numpy.empty((0, *shape_of(tap, self._spec)), numpy.float32)
            pieces.append((nothing, nothing.astype(numpy.int32)) if tap.kind in ("routing", "lens") else (nothing,))
        if len(pieces) > 1:
            pieces[:] = [tuple(map(numpy.concatenate, zip(*pieces, strict=True)))]
        values, *ids = pieces[0]
        positions, edges = list(self._watches[tap][: len(values)]), [*tap.bins, tap.bins.stop] if tap.bins else None
        seen = [tokens[position] for position in positions]
        return Reading(tap.kind, list(tap.layers), positions, seen, values, ids[0] if ids else None, edges)


def shape_of(tap: Tap, spec: ModelSpec) -> tuple[int, ...]:
    """Of one position's values."""
    if tap.kind == "attention":
        return len(tap.layers), spec.attention.heads, len(tap.bins) + 1
    if tap.kind == "routing" and spec.experts:
        return len(tap.layers), spec.experts.picks
    if tap.kind in ("decay", "state") and spec.delta:
        return len(tap.layers), spec.delta.value_heads
    return len(tap.layers), tap.top or spec.hidden_size
