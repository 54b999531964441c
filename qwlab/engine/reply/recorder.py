"""A run's readings, gathered as its steps return."""

from bisect import bisect_left
from collections.abc import Container, Iterable
from typing import Any

from qwlab.engine.request.inspection import has_ids, shape_of
from qwlab.engine.request.places import first_from
from qwlab.probes import Reading, Readings
from qwlab.spec import ModelSpec
from qwlab.step import ProbePositions, ProbeSpec


class Recorder:
    """One run's readings. A position that is computed again after a preemption is not recorded again."""

    def __init__(self, probed: ProbePositions, spec: ModelSpec, model: str) -> None:
        self._probed, self._spec, self._model = probed, spec, model
        self._pieces: dict[str, list[tuple[Any, ...]]] = {probe.name: [] for probe in probed}
        self._done = 0  # every position before this has come back

    def next_position(self, start: int = 0, kinds: Container[str] | None = None) -> int | None:
        """The first from `start` on that is still to be recorded."""
        lists = (positions for probe, positions in self._probed.items() if kinds is None or probe.kind in kinds)
        return first_from(max(start, self._done), lists)

    def within(self, start: int, end: int) -> ProbePositions:
        found = {}
        for probe, positions in self._probed.items():
            cut = slice(bisect_left(positions, max(start, self._done)), bisect_left(positions, end))
            if cut.start < cut.stop:
                found[probe._replace(ids=probe.ids[cut]) if probe.kind == "scores" else probe] = positions[cut]
        return found

    def add(self, pieces: Iterable[tuple[str, tuple[Any, ...]]], end: int) -> None:
        self._done = max(self._done, end)
        for name, arrays in pieces:
            self._pieces[name].append(arrays)

    def readings(self, tokens: list[int]) -> Readings:
        return Readings(self._reading(probe, tokens) for probe in self._probed)

    def _reading(self, probe: ProbeSpec, tokens: list[int]) -> Reading:
        import numpy

        pieces = self._pieces[probe.name]
        if not pieces:
            nothing = numpy.empty((0, *shape_of(probe, self._spec)), numpy.float32)
            pieces.append((nothing, nothing.astype(numpy.int32)) if has_ids(probe) else (nothing,))
        if len(pieces) > 1:
            pieces[:] = [tuple(map(numpy.concatenate, zip(*pieces, strict=True)))]
        values, ids = pieces[0][0], pieces[0][1] if has_ids(probe) else None
        positions = list(self._probed[probe][: len(values)])
        edges = [*probe.bins, probe.bins.stop] if probe.bins else None
        seen = [tokens[position] for position in positions]
        return Reading(probe.kind, list(probe.layers), positions, seen, values, ids, edges, probe.name, self._model)
