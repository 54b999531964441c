"""BATCH_INVARIANT on the host and in plain torch. tests/gpu/test_invariance.py holds the kernels to it."""

import random

import pytest

from qwlab import ConfigError, RequestError
from qwlab.step import CHUNK
from qwlab.worker.inputs import is_decode
from qwlab.worker.settle import _for_invariance
from tests.support.engines import EXACT, GREEDY, MINIATURE, assert_exact, ids, loop_of, user
from tests.support.fake import FakeWorker


def bits(reply):
    return reply.tokens, reply.logprobs, reply.top_logprobs


def test_a_reply_has_the_same_bits_alone_in_a_batch_and_from_the_cache(start, family):
    engine, options = start(family, batch_invariant=True), {"max_new_tokens": 70, **EXACT}
    prompts = [ids(65), ids(200), ids(1, 2)]
    prompts.append(prompts[0] + engine.complete(prompts[0], **options).tokens)  # decoding has been there
    together = engine.batch(prompts, progress=False, **options | {"max_new_tokens": 4})
    assert [reply.cached_tokens for reply in together] == [64, 64, 0, 64]
    for prompt, reply in zip(prompts, together, strict=True):
        engine.clear_cache()
        assert bits(engine.complete(prompt, **options | {"max_new_tokens": 4})) == bits(reply)
        assert_exact(engine, prompt, reply)


class Rounding(FakeWorker):
    """A token's key also depends on the kernel that made it, on its chunk, and on whether its step was mixed."""

    def submit(self, step, eager=None):
        assert len({is_decode(row) for row in step.rows}) == 1
        for row in step.rows:
            if row.tokens:
                assert not is_decode(row) and row.start % CHUNK == 0
                assert all(length % CHUNK == 0 for length, _ in row.snapshots)
                row.tokens = [~token for token in row.tokens]
        return super().submit(step, eager)


@pytest.mark.parametrize("seed", range(4))
def test_no_schedule_changes_which_kernel_makes_a_token(start, family, overlap, seed):
    draw = random.Random(seed)
    settings = {"batch_invariant": True, "block_size": 64, "max_num_batched_tokens": 200, "max_num_seqs": 6}
    alone = start(family, worker=Rounding, prefix_cache=False, **settings)
    crowded = start(family, worker=Rounding, num_gpu_blocks=14, max_sequence_length=700, **settings)
    prompts = [ids(draw.choice([1, 64, 65, 129, 300]), draw.randrange(2)) for _ in range(12)]
    for _ in range(2):
        items = [{"prompt": prompt, "max_new_tokens": draw.choice([2, 70, 140])} for prompt in prompts]
        replies = crowded.batch(items, progress=False, **GREEDY)
        for item, reply in zip(items, replies, strict=True):
            assert reply.tokens == alone.complete(**item, **GREEDY).tokens
        prompts = [prompt + reply.tokens for prompt, reply in zip(prompts, replies, strict=True)]
    steps = crowded.trace.steps
    assert not crowded.trace.count("preempt") and any(step.waiting and 1 < step.running < 6 for step in steps)
    assert any(reply.cached_tokens for reply in replies)


def test_a_session_and_a_sequence_go_on_as_a_new_request_would(start, overlap):
    engine = start(worker=Rounding, batch_invariant=True, block_size=64)
    sequence = engine.create_sequence(ids(70))
    first = [next(engine.generate(sequence, 9, **GREEDY)) for _ in range(3)]
    assert first == [engine.complete(ids(70) + first[:n], max_new_tokens=1, **GREEDY).tokens[0] for n in range(3)]
    engine.chat([user("one")], session_id=1, max_new_tokens=3)
    assert not loop_of(engine).scheduler.cache.parked.keys() - {engine._sequences[sequence].cache}


def test_what_cannot_be_invariant_is_refused_by_name(start):
    for settings in ({"speculation": "ngram"}, {"max_num_batched_tokens": 32}):
        with pytest.raises(ConfigError, match=f"BATCH_INVARIANT.*{next(iter(settings)).upper()}"):
            start(batch_invariant=True, **settings)
    engine = start(MINIATURE, batch_invariant=True)
    with pytest.raises(ConfigError, match="two ranks at most"):
        _for_invariance(engine.config, 4)
    with pytest.raises(RequestError, match="BATCH_INVARIANT takes no adapters"):
        engine.add_adapter("a", "anywhere")
