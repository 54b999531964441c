"""Heads are split over the ranks, and readings have them all."""

from tests.support.engines import ids
from tests.worker.inspect.test_values import EDITS, EVERY, run_all


def test_readings_and_edits_equal_those_of_hooks(start, hybrid):
    items = [(ids(40), {"probes": EVERY, "steer": EDITS}), (ids(9, 1), {"probes": EVERY})]
    run_all(start(hybrid), items, new=3)
