"""What a release stored opens whole in every later one. The files are in tests/fixtures/stored."""

import json

import numpy as np
import pytest

from qwlab.lab.bench import Benchmark
from qwlab.lab.context import ContextProfile
from qwlab.lab.conversation import Conversation
from qwlab.lab.drafting import DraftStudy
from qwlab.lab.inside.experts import ExpertStudy
from qwlab.lab.inside.steering import Sweep
from qwlab.lab.ranks import Agreement, Answers
from qwlab.lab.studies import BatchStudy, Recall
from qwlab.lab.thinking import ThinkingStudy
from qwlab.lab.twins import Twins
from qwlab.lab.watermarks import Footprint, Recording
from tests.support.engines import GREEDY, open_engine
from tests.support.paths import DATA, FIXTURES

FIRST, SECOND = FIXTURES / "stored" / "0.1", FIXTURES / "stored" / "0.2"
KINDS = [
    Agreement, Answers, BatchStudy, Benchmark, ContextProfile, DraftStudy, ExpertStudy, Footprint, Recall, Recording,
    Sweep, ThinkingStudy, Twins,
]  # fmt: skip


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_result_of_version_1_has_the_table_that_its_release_showed(kind, tmp_path):
    result = kind.load(FIRST / f"{kind.__name__}.json")
    shown = json.loads((FIRST / "records.json").read_bytes())[kind.__name__]
    assert [{name: row[name] for name in shown[0]} for row in result.records()] == shown
    assert result.conditions.model == "miniature" and "miniature" in repr(result)
    result.save(tmp_path / "upgraded.json")
    assert kind.load(tmp_path / "upgraded.json") == result


def test_a_conversation_has_its_branches():
    conversation = Conversation.load(SECOND / "Conversation.json")
    turns = [(turn.question, turn.parent, turn.chosen) for turn in conversation.turns]
    assert turns == [("One", None, None), ("One", None, 1), ("Two", conversation.turns[1].id, None)]
    assert conversation.path() == conversation.turns[1:]


def test_a_saved_cache_gives_a_cold_runs_answer():
    with open_engine(DATA / "miniature", speculation="off") as engine:
        prompt = [*engine.load_cache(SECOND / "prompt.cache"), 7]
        warm = engine.complete(prompt, max_new_tokens=4, logprobs=0, **GREEDY)
        engine.clear_cache()
        cold = engine.complete(prompt, max_new_tokens=4, logprobs=0, **GREEDY)
    assert (warm.cached_tokens, cold.cached_tokens, warm.tokens) == (32, 0, cold.tokens)
    np.testing.assert_allclose(warm.logprobs, cold.logprobs, rtol=0, atol=1e-4)
