"""Which seats have updates that their recurrent state still lacks. `ops/delta_deferred.py` says why they would.

Only a seat that decodes in a deferring step may have any. All others are flushed before the step, so that prefills,
drafts, copies and probes find the true state in its slot, and need not know of this.
"""

from dataclasses import replace

import torch

from qwlab.memory import DEFERRED_STEPS, DEFERRING_ROWS
from qwlab.ops import Ops
from qwlab.ops.types import Batch
from qwlab.step import Step
from qwlab.worker.inputs import Shape, is_decode
from qwlab.worker.pools import Pools
from qwlab.worker.seats import upload


class DeferredUpdates:
    def __init__(self, pools: Pools, seats: int) -> None:
        self._pools = pools
        # By seat. Padding, whose seat is -1, has the spare last one.
        self._counts = torch.zeros(seats + 1, dtype=torch.int32, device=pools.slots.states.device)
        self._steps: dict[int, int] = {}  # what the host knows of those: a seat that has halted notes no more
        self._slots: dict[int, int] = {}

    def suits(self, shape: Shape) -> bool:
        assert self._pools.slots.updates is not None
        has_room = bool(self._pools.slots.updates.numel())
        return has_room and shape.decodes >= DEFERRING_ROWS and shape.width == 1 and not shape.inspected

    def prepare(self, step: Step, deferring: bool, ops: Ops) -> None:
        """Before anything else of the step touches a slot."""
        if self._steps:
            going_on = {row.seat for row in step.rows if deferring and not row.tokens}
            copied = {source for source, _ in step.slot_copies}
            self.flush(
                [
                    seat
                    for seat, steps in self._steps.items()
                    if seat not in going_on or steps == DEFERRED_STEPS or self._slots[seat] in copied
                ],
                ops,
            )
        for row in step.rows:
            if row.seating:
                self._slots[row.seat] = row.seating.slot
            if deferring and is_decode(row):
                self._steps[row.seat] = self._steps.get(row.seat, 0) + 1

    def flush(self, seats: list[int], ops: Ops) -> None:
        if seats:
            pairs = [number for seat in seats for number in (seat, self._slots.get(seat, 0))]
            due = upload(pairs, self._counts.device).view(-1, 2)
            ops.delta_flush(self._pools.slots, self._pools.delta, due, self._counts)
            self._counts.index_fill_(0, due[:, 0].long(), 0)
        for seat in seats:
            self._steps.pop(seat, None)

    def count(self, batch: Batch) -> Batch:
        """On the device: tell each decode row how many updates its seat has, and count the one that it will add."""
        seats = batch.seats[: batch.decodes]
        deferred = self._counts[seats] % DEFERRED_STEPS  # a graph that is only being timed gets no flush
        self._counts[seats] = deferred + (batch.decode_positions >= 0)
        return replace(batch, deferred=deferred)
