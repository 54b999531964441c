"""The live memory view: `engine.memory()` and `engine.trace`, five times a second while they change."""

import html
from bisect import bisect_right
from collections import deque
from operator import attrgetter
from typing import Any

import traitlets

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import EngineError
from qwlab.lab.plots.canvas import memory_parts
from qwlab.lab.widgets.base import AS_TEXT, EngineWidget, static
from qwlab.report import GIB

FRAME_S = 0.2
POINTS, POINT_S = 300, 0.1  # the plot keeps this many, and joins steps until they have taken this long
MAP_CELLS = 512


class MemoryView(EngineWidget):
    """It takes no lock, so it never holds a step up, and it moves while a cell blocks."""

    _esm = static("dom.js", "chart.js", "memory.js")
    frame: Any = traitlets.Dict().tag(**AS_TEXT)

    def __init__(self, engine: InferenceEngine) -> None:
        super().__init__(engine)
        self._engine_changed()
        self.frame = self._read()
        self._start(self._watch)

    def _engine_changed(self) -> None:
        self._points: deque[list[float]] = deque([[0, 0, 0, 0, 0]], POINTS)  # seconds, two shares, and two counts
        self._step_s = self._event_s = 0.0

    def _watch(self) -> None:
        last = False
        while not last:
            last, engine = self._stopping.wait(FRAME_S), self.engine
            try:
                self.frame = self._read()  # sent only if it differs
            except (EngineError, AttributeError):  # the second, if the worker is emptied in the middle of a reading
                if engine.status().state == "ready" and not self.frame.get("closed"):
                    raise
                self.frame = self.frame | {"closed": True}

    def _read(self) -> dict[str, Any]:
        engine = self.engine
        memory, status, pool = engine.memory(), engine.status(), engine.runtime.cache.pool
        self._memory, stride = memory, -(-pool.size // MAP_CELLS)
        self._follow_trace()
        devices = [
            vars(device) | {"parts": memory_parts(device.parts), "margin_bytes": engine.config.safety_margin_gb * GIB}
            for device in memory.devices
        ]
        return {
            "devices": devices,
            "watermarks": [memory.high_watermark, memory.low_watermark],
            "points": list(self._points),
            "map": "".join(map(str, pool.survey(stride))),
            "stride": stride,
            **{name: getattr(status, name) for name in ("running", "waiting", "admitting")},
            # Of the stretch that is drawn. The trace's own counts start again when it is cleared.
            "preempt": sum(point[3] for point in list(self._points)[1:]),
            "evict": sum(point[4] for point in list(self._points)[1:]),
        }

    def _follow_trace(self) -> None:
        """Time here is the steps' own, so the plot stands still while the engine is idle."""
        steps, events = list(self.engine.trace.steps), list(self.engine.trace.events)
        points, when = self._points, attrgetter("time_s")
        fresh = deque(events[bisect_right(events, self._event_s, key=when) :])
        for step in steps[bisect_right(steps, self._step_s, key=when) :]:
            if len(points) == 1 or points[-1][0] - points[-2][0] >= POINT_S:
                points.append([points[-1][0], 0, 0, 0, 0])
            seconds, running, filled, preempted, evicted = points[-1]
            while fresh and fresh[0].time_s <= step.time_s:
                self._event_s, kind, _ = fresh.popleft()
                if kind == "preempt":
                    preempted += 1
                elif kind == "evict":
                    evicted += 1
            shares = max(running, step.occupancy), max(filled, step.filled)
            points[-1] = [seconds + step.step_ms / 1000, *shares, preempted, evicted]
            self._step_s = step.time_s

    def _static(self) -> tuple[str, str]:
        events = f"Preemptions: {self.frame['preempt']:,}. Evictions: {self.frame['evict']:,}."
        text = f"{self.source}\n{self._memory.headline()}\n{events}"
        return text, f'<p style="white-space: pre-wrap">{html.escape(text)}</p>'
