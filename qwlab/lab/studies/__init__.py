"""Small experiments that treat the model as a black box."""

from qwlab.lab.studies.batches import BatchStudy, compare_batches, first_changed
from qwlab.lab.studies.recall import Recall, find_fact
from qwlab.lab.texts import sample_text

__all__ = ["BatchStudy", "Recall", "compare_batches", "find_fact", "first_changed", "sample_text"]
