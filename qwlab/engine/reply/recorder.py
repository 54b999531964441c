"""A run's readings, gathered as its steps return."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from qwlab.probes import Reading, Readings
from qwlab.spec import ModelSpec
from qwlab.step import ProbePositions, ProbeSpec


class Recorder:
    """One run's readings. A position that is computed again after a preemption is not recorded again."""

    def __init__(self, probed: ProbePositions, spec: ModelSpec) -> None:
        self._probed, self._spec = probed, spec
        self._pieces: dict[str, list[tuple[Any, ...]]] = {probe.kind: [] for probe in probed}
        self._done = 0  # every position before this has come back

    def next_position(self, start: int = 0, kind: str | None = None) -> int | None:
        """The first from `start` on that is still to be recorded."""
        start = max(start, self._done)
        lists = (positions for probe, positions in self._probed.items() if kind in (None, probe.kind))
        return min((each[bisect_left(each, start)] for each in lists if each[-1] >= start), default=None)

    def within(self, start: int, end: int) -> ProbePositions:
        start = max(start, self._done)
        cut = ((probe, each[bisect_left(each, start) : bisect_left(each, end)]) for probe, each in self._probed.items())
        return {probe: positions for probe, positions in cut if positions}

    def add(self, pieces: Iterable[tuple[str, tuple[Any, ...]]], end: int) -> None:
        self._done = max(self._done, end)
        for kind, arrays in pieces:
            self._pieces[kind].append(arrays)

    def readings(self, tokens: list[int]) -> Readings:
        return Readings(self._reading(probe, tokens) for probe in self._probed)

    def _reading(self, probe: ProbeSpec, tokens: list[int]) -> Reading:
        import numpy

        pieces = self._pieces[probe.kind]
        if not pieces:
            nothing = numpy.empty((0, *shape_of(probe, self._spec)), numpy.float32)
            pieces.append((nothing, nothing.astype(numpy.int32)) if probe.kind in ("routing", "lens") else (nothing,))
        if len(pieces) > 1:
            pieces[:] = [tuple(map(numpy.concatenate, zip(*pieces, strict=True)))]
        values, *ids = pieces[0]
        positions = list(self._probed[probe][: len(values)])
        edges = [*probe.bins, probe.bins.stop] if probe.bins else None
        seen = [tokens[position] for position in positions]
        return Reading(probe.kind, list(probe.layers), positions, seen, values, ids[0] if ids else None, edges)


def shape_of(probe: ProbeSpec, spec: ModelSpec) -> tuple[int, ...]:
    """Of one position's values."""
    if probe.kind == "attention":
        return len(probe.layers), spec.attention.heads, len(probe.bins) + 1
    if probe.kind == "routing" and spec.experts:
        return len(probe.layers), spec.experts.picks
    if probe.kind in ("decay", "state") and spec.delta:
        return len(probe.layers), spec.delta.value_heads
    return len(probe.layers), probe.top or spec.hidden_size
