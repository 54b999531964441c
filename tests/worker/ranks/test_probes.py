"""Heads are split over the ranks, and readings have them all."""

from tests.engine.test_loglikelihood import assert_scored, exam
from tests.support.engines import ids
from tests.worker.inspect.test_edits import cases, check_together
from tests.worker.inspect.test_values import EDITS, EVERY, run_all


def test_readings_and_edits_equal_those_of_hooks(start, hybrid):
    items = [(ids(40), {"probes": EVERY, "steer": EDITS}), (ids(9, 1), {"probes": EVERY})]
    run_all(start(hybrid), items, new=3)


def test_edits_at_positions_and_the_parts_that_they_read(start, hybrid):
    engine = start(hybrid, max_num_batched_tokens=23)
    check_together(engine, cases(engine), new=3)


def test_loglikelihoods(start, hybrid):
    engine, pairs = start(hybrid), exam(40, 2)
    assert_scored(engine, pairs, engine.loglikelihood(pairs, progress=False))
