"""Drafts change how many steps a reply takes, and nothing else."""

import itertools
import math
import random
import shutil
import statistics
from collections import Counter

import numpy as np
import pytest
import torch

import qwlab
from data.miniature import export
from qwlab import Config, ConfigError
from qwlab.engine import drafts
from qwlab.engine.drafts import Drafter
from qwlab.lab.tiny import read_tensors, write_tensors
from tests.support.engines import (
    EXACT,
    GREEDY,
    HYBRID,
    MINIATURE,
    PLAIN,
    VOCAB,
    assert_exact,
    assert_greedy,
    ids,
    loop_of,
    open_engine,
    pretend_graphs,
    run_exact,
)
from tests.support.fake import FakeWorker, expected

PROMPTS = ["def read(self", "class Queue:\n", "import os\nimport sys\n\n", "The return value is"]


def accepted(engine):
    """For each speculative step."""
    return [step.new_tokens - step.rows for step in engine.trace.steps if step.drafts]


@pytest.fixture
def script(monkeypatch):
    """Draft from a known continuation. `right` says, step by step, how many drafts are correct; None makes none."""

    def script(engine, tokens, right):
        turns, padded = iter(right), [*tokens, *[0] * 8]

        def propose(self, known, position):
            if (count := next(turns, None)) is None:
                return None
            return [(padded[position + 1 + index] + (index >= count)) % VOCAB for index in range(3)]

        monkeypatch.setattr(Drafter, "propose", propose)
        engine.runtime.drafting = "always"

    return script


def held(engine, seq_id):
    entry, pools = engine._sequences[seq_id].cache, loop_of(engine).worker.pools
    return pools.slots.states[:, entry.slot], pools.slots.rings[
        :, entry.slot, [(entry.length - back) % 4 for back in (1, 2, 3)]
    ]


def test_the_state_holds_the_accepted_drafts_and_no_others(start, script):
    plain, drafting, prompt = start(), start(speculation="ngram"), ids(9)
    first, second = plain.create_sequence(prompt), drafting.create_sequence(prompt)
    tokens = list(plain.generate(first, 15, **GREEDY))
    script(drafting, prompt + tokens, [0, None, 3, None, 1, None, 2, None])
    assert list(drafting.generate(second, 15, **GREEDY)) == tokens
    assert accepted(drafting) == [0, 3, 1, 2]
    assert [step.drafts for step in drafting.trace.steps] == [0, *[3, 0] * 4]
    torch.testing.assert_close(held(drafting, second), held(plain, first), rtol=0, atol=1e-5)


def test_drafts_across_a_page_boundary_leave_a_prefix_that_can_be_reused(start, script, family, overlap):
    engine, prompt = start(family, speculation="ngram"), ids(14)
    tokens = prompt + start(family).complete(prompt, max_new_tokens=26, **GREEDY).tokens
    script(engine, tokens, [3, 1, 3, 3, 0, 3, 2])  # positions 16 and 32 both fall inside a round
    assert_exact(engine, prompt, engine.complete(prompt, max_new_tokens=26, **EXACT))
    assert accepted(engine)[0] == 3
    # A hybrid model keeps no state in the middle of a reply, so there the first repeat is what takes a snapshot.
    hits = [run_exact(engine, [*tokens, 7], 2).cached_tokens for _ in range(2)]
    assert hits == ([0, 32] if family == HYBRID else [32, 32])


@pytest.mark.parametrize("end", ["id", "text", "limit"])
def test_nothing_leaks_from_an_accepted_run_after_its_end(start, script, family, overlap, end):
    engine, prompt = start(family, speculation="ngram"), ids(5)
    letters = {"logit_bias": dict.fromkeys(range(65, 91), 50), "frequency_penalty": 50, "logprobs": 2, **GREEDY}
    whole = engine.complete(prompt, max_new_tokens=8, **letters)
    script(engine, prompt + whole.tokens, [3, 3])
    engine.trace.clear()
    # The round is tokens 1 to 4. It holds both a stop and the limit, and the earlier of the two decides.
    ending = {
        "id": {"stop_token_ids": [whole.tokens[2]], "max_new_tokens": 4},
        "text": {"stop": whole.text[2], "max_new_tokens": 4},
        "limit": {"stop_token_ids": [whole.tokens[3]], "stop": whole.text[4], "max_new_tokens": 3},
    }[end]
    reply = engine.complete(prompt, **letters, **ending)
    assert accepted(engine) == [2 if end == "text" else 1]
    assert (reply.tokens, reply.finish_reason) == (whole.tokens[:3], "length" if end == "limit" else "stop")
    assert reply.text == whole.text[: 3 if end == "limit" else 2]
    assert len(reply.logprobs) == len(reply.top_logprobs) == 3
    run_exact(engine, prompt + reply.tokens)


def test_sampling_is_unbiased_whatever_is_drafted(start, monkeypatch):
    engine, target, draw = start(PLAIN, speculation="ngram"), (0.5, 0.3, 0.2), random.Random(0)
    engine.model.forward = lambda ops, batch, caches: torch.zeros(len(batch.tokens), engine.model.spec.hidden_size)
    bias = {token: 50 + math.log(p) for token, p in enumerate(target)}
    engine.runtime.drafting = "always"
    for seed, weights in enumerate([(0.1, 0.1, 0.8), (1, 0, 0)]):
        monkeypatch.setattr(Drafter, "propose", lambda *_, weights=weights: draw.choices(range(3), weights, k=3))
        engine.trace.clear()
        replies = []
        for first in range(0, 40, 8):
            items = [{"prompt": [5], "seed": 100 * seed + first + row} for row in range(8)]
            replies += engine.batch(items, max_new_tokens=250, temperature=1, logit_bias=bias, progress=False)
        counts = Counter(token for reply in replies for token in reply.tokens)
        assert [counts[token] / 10_000 for token in range(3)] == pytest.approx(target, abs=0.015)
        # A draft is kept as often as two independent draws agree, and the next only after it.
        agree, rounds = np.dot(target, weights), sum(step.rows for step in engine.trace.steps if step.drafts)
        assert sum(accepted(engine)) / rounds == pytest.approx(agree + agree**2 + agree**3, rel=0.1)


@pytest.fixture(scope="module")
def plain_batch():
    """Items for the miniature, and its replies with no drafts."""
    styles = [{"temperature": 0}, {"top_k": 20, "top_p": 0.95, "temperature": 0.5, "presence_penalty": 0.5}]
    items = [
        {"prompt": text * 3, "seed": row, "max_new_tokens": 44 - 3 * row, **styles[row % 2]}
        for row, text in enumerate(PROMPTS[:3])
    ]
    with open_engine(MINIATURE) as plain:
        return items, plain.batch(items, logprobs=2, progress=False)


@pytest.mark.parametrize("kind", ["mtp", "ngram"])
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "padded"])
def test_a_batch_on_the_miniature_gets_the_plain_tokens_in_fewer_steps(start, plain_batch, overlap, kind, graphs):
    (items, plain), engine = plain_batch, start(MINIATURE, speculation=kind, num_gpu_blocks=7, high_watermark=1)
    engine.runtime.drafting = "always"
    for pool in *(pools := loop_of(engine).worker.pools).pages, *pools.slots:
        pool.fill_(math.nan)
    replayed = pretend_graphs(engine) if graphs else []
    for wanted, got in zip(plain, engine.batch(items, logprobs=2, progress=False), strict=True):
        assert got.tokens == wanted.tokens
        assert [list(top) for top in got.top_logprobs] == [list(top) for top in wanted.top_logprobs]
        np.testing.assert_allclose(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
    assert sum(accepted(engine)) > 15 and engine.trace.count("preempt") > 0
    assert graphs == any(shape.width == 4 and shape.tokens == 16 for shape in replayed)


def test_draft_logits_equal_those_of_the_network_that_was_trained(start):
    engine, seen = start(MINIATURE, speculation="mtp"), []
    head, prompt = engine.model.draft_head, engine.tokenizer.encode(PROMPTS[2] * 3)
    engine.runtime.drafting, logits = "always", head.logits
    head.logits = lambda *args: seen.append(logits(*args)) or seen[-1]
    tokens = prompt + engine.complete(prompt, max_new_tokens=40, **GREEDY).tokens
    with torch.no_grad():
        wanted = export.load(MINIATURE)(torch.tensor([tokens + [0] * (64 + 3 - len(tokens))]))[0]
    position, counts = len(prompt) - 1, accepted(engine)[:-1]
    for turn, count in enumerate(counts):
        for draft in range(min(count + 1, 3)):  # later ones followed a wrong token
            torch.testing.assert_close(seen[3 * turn + draft][0], wanted[1 + draft][0, position], rtol=0, atol=2e-3)
        position += count + 1
    assert 3 in counts and min(counts) < 3


def test_a_trimmed_vocabulary_only_costs_drafts(start):
    whole, trimmed = (start(MINIATURE, speculation="mtp", draft_vocab_size=size) for size in (10**6, 400))
    replies = [engine.complete(PROMPTS[0], max_new_tokens=30, **GREEDY) for engine in (whole, trimmed)]
    assert replies[0].tokens == replies[1].tokens
    assert np.mean(accepted(whole)) > np.mean(accepted(trimmed)) > 0


@pytest.mark.parametrize("chunk", [4, 512])
def test_short_prompts_do_not_read_the_slot_of_the_last_owner(start, chunk):
    engine = start(MINIATURE, speculation="mtp", max_num_seqs=1, prefix_cache=False, max_num_batched_tokens=chunk)
    engine.runtime.drafting = "always"
    for length in (50, 1, 2, 3, 4):
        run_exact(engine, ids(length, length), 6)
    assert accepted(engine)


def test_a_reply_abandoned_among_drafts_leaves_the_engine_right(start, overlap):
    engine = start(MINIATURE, speculation="mtp")
    prompt = engine.tokenizer.encode(PROMPTS[0])
    wanted, seq_id = engine.complete(prompt, max_new_tokens=20, **GREEDY).tokens, engine.create_sequence(prompt)
    with engine.generate(seq_id, 1000, **GREEDY) as stream:
        head, steps = [next(stream) for _ in range(6)], engine.trace.count("step")
    assert engine.trace.steps[-1].drafts and engine.trace.count("step") <= steps + 1
    assert head + list(engine.generate(engine.fork(seq_id), 14, **GREEDY)) == wanted
    assert head + list(engine.generate(seq_id, 14, **GREEDY)) == wanted


def test_it_backs_off_when_drafts_fail_and_when_the_batch_is_large(start, monkeypatch):
    engine = start(PLAIN, worker=FakeWorker, speculation="ngram", max_num_seqs=9)
    monkeypatch.setattr(Drafter, "propose", lambda *_: [1, 1, 1])
    engine.complete(ids(4), max_new_tokens=400, **GREEDY)
    tried = [bool(step.drafts) for step in engine.trace.steps]
    assert all(tried[1:8]) and 3 <= sum(tried[20:]) <= 12
    engine.batch([ids(4, seed) for seed in range(9)], max_new_tokens=5, progress=False, **GREEDY)
    assert {step.drafts for step in engine.trace.steps if step.rows == 9} == {0}


def test_ngram_drafts_continue_the_latest_match_past_a_step_in_flight():
    tokens = [1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3]
    assert Drafter().propose(tokens, len(tokens) - 1) == [4, 5, 6]
    assert Drafter().propose(tokens, len(tokens) + 3) == [8, 1, 2]
    assert Drafter().propose([248_000] * 4, 3) == [248_000] * 3
    assert Drafter().propose(tokens[:-1], 9) is None is Drafter().propose([1], 0)


def test_steps_too_small_for_a_round_are_refused(start):
    with pytest.raises(qwlab.BudgetError, match="MAX_NUM_BATCHED_TOKENS of 4"):
        start(speculation="ngram", max_num_batched_tokens=3)


def test_a_checkpoint_that_lost_its_draft_head_says_so(start, tmp_path):
    folder = shutil.copytree(MINIATURE, tmp_path / "stripped")
    assert qwlab.plan(Config(model_path=str(folder), env_file=False)).speculation == "mtp"
    write_tensors(folder, {name: t for name, t in read_tensors(folder).items() if not name.startswith("mtp.")})
    assert qwlab.plan(Config(model_path=str(folder), env_file=False)).speculation == "ngram"
    with pytest.raises(ConfigError, match="no MTP head"):
        start(folder, speculation="mtp")
    assert start(folder).status().speculation == "off"


def test_every_tensor_of_the_draft_head_is_read_and_planned_for(start, tmp_path):
    engine = start(MINIATURE, speculation="mtp")
    assert qwlab.plan(engine.config).parts["weights"] == engine.model.nbytes > start(MINIATURE).model.nbytes
    folder = shutil.copytree(MINIATURE, tmp_path / "cut")
    for name in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.7.down_proj.weight"):
        write_tensors(folder, {key: t for key, t in read_tensors(MINIATURE).items() if key != name})
        with pytest.raises(qwlab.CheckpointError, match=f"lacks the tensor {name}. .*SPECULATION=ngram"):
            start(folder, speculation="mtp")
        assert start(folder, speculation="ngram").status().state == "ready"


def test_auto_gives_up_the_draft_head_before_any_length(real_configs):
    def plan(gib):
        folder = real_configs / "Qwen3.5-35B-A3B-GPTQ-Int4"
        return qwlab.plan(Config(model_path=str(folder), max_gpu_memory_gb=gib, env_file=False))

    assert [plan(gib).speculation for gib in (48, 24)] == ["mtp", "off"]


@pytest.mark.parametrize(("right", "usual"), [([3], 3), ([1, 0, 1, 0, 1, 0, 1, 0, 0], 1), ([0], 0)])
def test_the_number_of_drafts_follows_their_acceptance(start, script, right, usual):
    engine, prompt = start(speculation="ngram", worker=FakeWorker), ids(9)
    wanted = expected(prompt, 200, hybrid=True, vocab_size=VOCAB)
    script(engine, prompt + wanted, itertools.cycle(right))
    engine.runtime.drafting = "auto"
    assert engine.complete(prompt, max_new_tokens=200, **GREEDY).tokens == wanted
    assert statistics.mode(step.drafts for step in engine.trace.steps) == usual


@pytest.mark.parametrize("kind", ["mtp", "ngram"])
def test_rounds_of_one_draft_give_the_plain_tokens(start, monkeypatch, overlap, kind):
    monkeypatch.setitem(drafts.COSTS, 1, 0.1)
    engine = start(MINIATURE, speculation=kind)
    pretend_graphs(engine)
    prompts = [engine.tokenizer.encode(text * 2) for text in PROMPTS[:3]]
    for prompt, reply in zip(prompts, engine.batch(prompts, max_new_tokens=24, progress=False, **GREEDY), strict=True):
        assert_greedy(engine, prompt, reply.tokens)
    assert all(step.drafts <= step.rows for step in engine.trace.steps) and max(accepted(engine)) > 0


@pytest.mark.parametrize("budget", range(20, 25))
def test_drafts_go_on_under_a_thinking_budget_and_never_pass_it(start, script, overlap, budget):
    engine, options = start(speculation="ngram", worker=FakeWorker), {"max_new_tokens": 60, **GREEDY}
    prompt = engine.tokenizer.encode("Well <think>")
    engine.runtime.drafting = "never"
    unbounded = engine.complete(prompt, **options).tokens
    wanted = engine.complete(prompt, thinking_budget=budget, **options).tokens
    assert wanted[:budget] == unbounded[:budget] and "</think>" in engine.tokenizer.decode(wanted[budget:])
    script(engine, prompt + unbounded, itertools.repeat(3))
    engine.trace.clear()
    assert engine.complete(prompt, thinking_budget=budget, **options).tokens == wanted
    assert accepted(engine)[:2] == [3, 3] and engine.trace.steps[-2].drafts
