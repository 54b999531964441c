"""Random schedules on a tight pool never leak, hang or change a token."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from qwlab import BudgetError
from qwlab.engine.drafts import Drafter
from tests.support.engines import HYBRID, VOCAB, assert_idle, check_books, ids, loop_of, open_engine
from tests.support.fake import FakeWorker, expected

LONGEST = 48
STOPS = tuple(range(0, VOCAB, 16))
STOP_TEXTS = list("0123456789ABCDEF")

prompts = st.builds(
    lambda shared, own, n: ids(shared, n) + ids(own, own), st.integers(1, 24), st.integers(0, 9), st.integers(0, 2)
)
picks = st.integers(0, 99)


def bounded(engine):
    """Turns a hang into a failure."""
    loop, step, count = loop_of(engine), loop_of(engine).step, iter(range(5000))

    def counted():
        assert next(count, None) is not None, "no progress"
        step()

    loop.step = counted
    return engine


class Machine(RuleBasedStateMachine):
    def __init__(self, engine, hybrid, seen):
        super().__init__()
        self.engine, self.hybrid, self.seen = bounded(engine), hybrid, seen
        self.tokens = {}  # of each sequence, as its user knows them
        self.streams = {}  # sequence -> its iterator, and the tokens that are still to come

    def truth(self, tokens, count, **options):
        return expected(tokens, min(count, LONGEST - len(tokens)), hybrid=self.hybrid, vocab_size=VOCAB, **options)

    def pick(self, among, number):
        return list(among)[number % len(among)]

    @rule(prompt=prompts, number=picks)
    def create(self, prompt, number):
        self.tokens[self.engine.create_sequence(prompt)] = prompt
        if number % 3:
            self.generate(len(self.tokens) - 1, 30, 0, None)

    @precondition(lambda self: self.tokens)
    @rule(number=picks, count=st.integers(0, 30), noise=st.integers(0, 1), stop=st.sampled_from([None, "id", "text"]))
    def generate(self, number, count, noise, stop):
        seq_id = self.pick(self.tokens, number)
        options = {"temperature": noise, "seed": noise, "ignore_eos": True}
        options |= {None: {}, "id": {"stop_token_ids": STOPS}, "text": {"stop": STOP_TEXTS}}[stop]
        if count and len(self.tokens[seq_id]) == LONGEST:
            with pytest.raises(BudgetError):
                self.engine.generate(seq_id, count, **options)
            return
        stop_ids = {None: (), "id": STOPS, "text": [*map(ord, STOP_TEXTS)]}[stop]
        wanted = self.truth(self.tokens[seq_id], count, seed=noise, stop_ids=stop_ids)
        self.streams[seq_id] = self.engine.generate(seq_id, count, **options), wanted

    @precondition(lambda self: self.streams)
    @rule(number=picks, count=st.integers(1, 12))
    def pull(self, number, count):
        seq_id = self.pick(self.streams, number)
        stream, wanted = self.streams[seq_id]
        for _ in range(count):
            if not wanted:
                assert list(self.streams.pop(seq_id)[0]) == []
                return
            assert next(stream) == wanted[0]
            self.tokens[seq_id].append(wanted.pop(0))

    @precondition(lambda self: self.streams)
    @rule(number=picks)
    def abandon(self, number):
        del self.streams[self.pick(self.streams, number)]

    @precondition(lambda self: self.tokens)
    @rule(number=picks)
    def fork(self, number):
        seq_id = self.pick(self.tokens, number)
        self.tokens[self.engine.fork(seq_id)] = list(self.tokens[seq_id])
        self.seen["copy"] += bool(loop_of(self.engine).scheduler.cache.page_copies)
        if number % 2:
            self.generate(len(self.tokens) - 1, 30, 1, None)

    @precondition(lambda self: self.tokens)
    @rule(number=picks, count=st.integers(0, 6))
    def extend(self, number, count):
        seq_id = self.pick(self.tokens, number)
        if len(self.tokens[seq_id]) + count >= LONGEST:
            with pytest.raises(BudgetError):
                self.engine.extend(seq_id, ids(count))
            return
        self.engine.extend(seq_id, ids(count))
        self.tokens[seq_id] += ids(count)
        assert list(self.streams.pop(seq_id, [[]])[0]) == []

    @precondition(lambda self: len(self.tokens) > 2)
    @rule(number=picks)
    def free(self, number):
        seq_id = self.pick(self.tokens, number)
        self.engine.free(seq_id)
        del self.tokens[seq_id]
        assert list(self.streams.pop(seq_id, [[]])[0]) == []

    @rule(batch=st.lists(prompts, min_size=1, max_size=3), count=st.integers(1, 12))
    def complete(self, batch, count):
        replies = self.engine.batch(batch, max_new_tokens=count, ignore_eos=True, progress=False)
        assert [reply.tokens for reply in replies] == [self.truth(prompt, count) for prompt in batch]
        self.seen["hit"] += any(reply.cached_tokens for reply in replies)

    @invariant()
    def books_balance(self):
        check_books(self.engine)

    def teardown(self):
        for seq_id, (stream, wanted) in self.streams.items():
            assert list(stream) == wanted
            self.tokens[seq_id] += wanted
        for seq_id, tokens in self.tokens.items():
            wanted = self.truth(tokens, 2)
            assert list(self.engine.generate(seq_id, len(wanted), ignore_eos=True)) == wanted
            self.engine.free(seq_id)
        assert_idle(self.engine)
        self.seen.update({kind: self.engine.trace.count(kind) for kind in ("preempt", "evict", "high_watermark")})
        self.engine.close()


@pytest.mark.parametrize(("pages", "snapshots", "speculation"), [(12, 0, "off"), (24, 3, "off"), (14, 2, "ngram")])
def test_random_schedules(tiny, family, overlap, monkeypatch, pages, snapshots, speculation):
    seen = Counter()

    def propose(self, tokens, position):
        """Right for greedy runs, but for every fifth position."""
        seen["drafts"] += 1
        ahead = tokens + expected(tokens, 8, hybrid=family == HYBRID, vocab_size=VOCAB)
        return [ahead[at] if at % 5 else 0 for at in range(position + 1, position + 4)]

    monkeypatch.setattr(Drafter, "propose", propose)
    sizes = {"block_size": 4, "num_gpu_blocks": pages, "max_sequence_length": LONGEST, "max_snapshots": snapshots}
    sizes |= {"max_num_seqs": 4, "max_num_batched_tokens": 13, "speculation": speculation}

    @seed(1)
    def machine():
        return Machine(open_engine(tiny(family), worker=FakeWorker, overlap=overlap, **sizes), family == HYBRID, seen)

    quick = settings(max_examples=20, stateful_step_count=50, deadline=None, database=None)
    run_state_machine_as_test(machine, settings=settings(quick, suppress_health_check=list(HealthCheck)))
    assert all(seen[kind] for kind in ("hit", "copy", "preempt", "evict", "high_watermark")), seen
    assert bool(seen["drafts"]) == (speculation == "ngram")
