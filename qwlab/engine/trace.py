"""The bounded log of steps, and of what the memory manager did between them."""

import time
from collections import Counter, deque
from typing import TYPE_CHECKING, Any, NamedTuple

from qwlab.report import Report

if TYPE_CHECKING:
    import pandas

KEPT = 20_000


class StepRecord(NamedTuple):
    time_s: float  # since the engine was made, when the result came back
    step_ms: float  # on the device
    rows: int
    prompt_tokens: int
    new_tokens: int
    context: int  # of the longest row
    graphed: bool
    occupancy: float  # share of the pages that running sequences hold
    filled: float  # the same, with parked sequences and cached prefixes
    snapshots: int
    running: int
    waiting: int
    drafts: int = 0  # one or three for each row that had not just ended
    experts_wanted: int = 0  # while offloading, summed over the blocks
    experts_fetched: int = 0  # from host memory


class Event(NamedTuple):
    time_s: float
    kind: str  # high_watermark, low_watermark, preempt, evict or error
    detail: str


class Trace(Report):
    """Keeps the latest 20,000 steps and events; `count` covers them all."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.steps: deque[StepRecord] = deque(maxlen=KEPT)
        self.events: deque[Event] = deque(maxlen=KEPT)
        self._counts: Counter[str] = Counter()
        self._wanted = self._fetched = 0

    def add(self, record: StepRecord) -> None:
        self.steps.append(record)
        self._counts["step"] += 1
        self._wanted += record.experts_wanted
        self._fetched += record.experts_fetched

    @property
    def expert_hit_rate(self) -> float | None:
        """While offloading, the share of the wanted experts that were on the card already."""
        return max(1 - self._fetched / self._wanted, 0) if self._wanted else None

    def note(self, kind: str, detail: str) -> None:
        self.events.append(Event(time.perf_counter() - self.started, kind, detail))
        self._counts[kind] += 1

    def count(self, kind: str) -> int:
        """How many events of a kind there have been, or how many of "step"."""
        return self._counts[kind]

    def clear(self) -> None:
        self.steps.clear()
        self.events.clear()
        self._counts.clear()
        self._wanted = self._fetched = 0

    def records(self) -> list[dict[str, Any]]:
        return [record._asdict() for record in list(self.steps)]

    def to_frame(self) -> "pandas.DataFrame":
        return super().to_frame().reindex(columns=StepRecord._fields)

    def events_frame(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(list(self.events), columns=Event._fields)

    def shown(self) -> list[dict[str, Any]]:
        columns = [name for name in StepRecord._fields if self._wanted or not name.startswith("experts")]
        return [{name: getattr(record, name) for name in columns} for record in list(self.steps)[-5:]]

    def headline(self) -> str:
        events = "".join(f", {n:,} {kind}" for kind, n in sorted(self._counts.items()) if kind != "step")
        counts = f"{self.count('step'):,} steps{events}."
        if self._wanted:
            counts += f" The expert cache's hit rate is {self.expert_hit_rate:.0%}."
        return f"{counts} The latest:" if self.steps else counts
