"""A profile's tables in Chrome's trace event format, which Perfetto opens."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from qwlab.lab.stored import Table


def trace_events(title: str, chunks: Table, ops: Table) -> Table:
    """A track for each prompt's prefill steps, and one for the ops. A profile has durations, so they lie end to end.

    An op's slice is the total of its calls in all layers of one kind. Times are whole microseconds, so slices nest.
    """
    events: Table = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]

    def track(number: int, name: str) -> None:
        events.append({"ph": "M", "pid": 1, "tid": number, "name": "thread_name", "args": {"name": name}})

    def add(number: int, name: str, start: int, rows: Table, **details: Any) -> int:
        duration = sum(max(round(1000 * row["ms"]), 1) for row in rows)
        events.append({"ph": "X", "pid": 1, "tid": number, "name": name, "ts": start, "dur": duration, "args": details})
        return start + duration

    number = 1
    for length, steps in groupby(chunks, itemgetter("length")):
        number, clock = number + 1, 0
        track(number, f"Prefill of {length:,} tokens")
        for step in steps:
            clock = add(number, "step", clock, [step], context=step["context"], tokens=step["tokens"])

    number, clock = number + 1, 0
    if ops:
        track(number, f"Ops over {ops[-1]['context']:,} tokens")
    for context, group in groupby(ops, itemgetter("context")):
        rows = sorted(group, key=itemgetter("layer"))
        add(number, "step", clock, rows, context=context, tokens=rows[0]["tokens"])
        for layer, alike in groupby(rows, itemgetter("layer")):
            mine = list(alike)
            add(number, layer, clock, mine)
            for row in mine:
                clock = add(number, row["op"], clock, [row], calls=row["calls"], limit_ms=row["limit_ms"])
    return events
