"""Batching, cache hits, preemption and forks change nothing. Each test also shows that they happened."""

import shutil

import pytest

from qwlab import BudgetError
from qwlab.text.chat import render_chat
from tests.support.engines import (
    EXACT,
    GREEDY,
    HYBRID,
    MINIATURE,
    assert_exact,
    assert_greedy,
    ids,
    loop_of,
    run_exact,
    true_logprobs,
    user,
)
from tests.support.fake import FakeWorker

pytestmark = pytest.mark.usefixtures("overlap")


def tokens_read(engine):
    return sum(step.prompt_tokens for step in engine.trace.steps)


def test_company_changes_nothing(start, family):
    engine = start(family, max_num_batched_tokens=40, max_num_seqs=4)
    prompts = [ids(length, length) for length in (1, 15, 17, 63, 65, 2)]
    items = [{"prompt": prompt, "max_new_tokens": 9 - n} for n, prompt in enumerate(prompts)]
    for n, (prompt, reply) in enumerate(zip(prompts, engine.batch(items, **EXACT), strict=True)):
        assert len(reply.tokens) == 9 - n
        assert_exact(engine, prompt, reply)
    assert max(step.running for step in engine.trace.steps) == 4
    assert any(step.prompt_tokens and step.new_tokens > 1 for step in engine.trace.steps)


def test_no_hit_passes_the_last_snapshot(start, family):
    engine, a = start(family), ids(64)
    b = a[:40] + ids(24, 1)
    hybrid = family == HYBRID
    assert [run_exact(engine, prompt).cached_tokens for prompt in (a, b, a)] == [0, 0 if hybrid else 32, 48]
    assert run_exact(engine, a[:40] + ids(24, 2)).cached_tokens == 32  # b left a snapshot where its pages matched
    cache = loop_of(engine).scheduler.cache
    for slot in list(cache.snapshots.values()):
        cache._evict_slot(slot)
    assert run_exact(engine, b).cached_tokens == (0 if hybrid else 48)


@pytest.fixture(params=["published", "miniature"])
def thinking_template(request):
    """Qwen3.5's own where it is at hand, and one in the repository that also drops the thinking of earlier turns."""
    if request.param == "miniature":
        return MINIATURE / "chat_template.jinja"
    return request.getfixturevalue("real_configs") / "Qwen3.5-35B-A3B-GPTQ-Int4" / "chat_template.jinja"


@pytest.mark.parametrize("session_id", [None, "s"])
def test_later_turns_hit_though_the_template_drops_thinking(start, copy_of, thinking_template, session_id):
    folder = copy_of()
    shutil.copy(thinking_template, folder)
    engine, chat, hit = start(folder), [user("word " * 20 + "Why not?")], 0
    # The first prompt's own last snapshot takes in "<think>", so only the one at the end of its message can serve.
    assert len(render_chat(engine.tokenizer, chat, thinking=True).tokens) == 8 * 16 + 1
    for turn in range(3):
        prompt = render_chat(engine.tokenizer, chat, thinking=True).tokens
        reply = engine.chat(chat, thinking=True, session_id=session_id, max_new_tokens=20, **EXACT)
        assert_exact(engine, prompt, reply)
        assert reply.cached_tokens == hit and (hit >= 96 or turn == 0)
        # The next turn drops "<think>\n", and all before it is shared. Snapshots are at the last page boundaries of
        # the final message and of the prompt.
        ends = len(prompt) - len(engine.tokenizer.encode("<|im_start|>assistant\n<think>\n")), len(prompt) - 1
        hit = max(end // 16 * 16 for end in ends if end // 16 * 16 <= len(prompt) - 2)
        chat += [{"role": "assistant", "content": "Yes.", "reasoning": reply.reasoning}, user("And then? " * 3)]


def test_a_session_resumes_after_its_last_reply(start, family):
    engine, chat = start(family, prefix_cache=False), [user("Hello there")]
    letters = dict.fromkeys(range(97, 123), 50.0)
    first = engine.chat(chat, session_id=1, max_new_tokens=9, logit_bias=letters)
    chat += [{"role": "assistant", "content": first.text}, user("Go on")]
    for history, cached in ((chat, first.prompt_tokens + 8), ([user("Something else " * 9)], 0)):
        reply = engine.chat(history, session_id=1, max_new_tokens=4, **EXACT)
        assert_exact(engine, render_chat(engine.tokenizer, history).tokens, reply)
        assert (reply.cached_tokens, engine.status().sessions) == (cached, 1)


@pytest.mark.parametrize("length", [15, 16, 17, 32])
def test_a_repeated_prompt_leaves_a_token_to_run(start, family, length):
    engine = start(family)
    hits = [run_exact(engine, ids(length), 2, prompt_logprobs=scored).cached_tokens for scored in (0, 0, 1, 1)]
    assert hits == [0, (length - 1) // 16 * 16, 0, 0]


def test_a_second_question_on_a_document_reads_little_of_it(start, family):
    engine = start(family, worker=FakeWorker)
    engine.complete(ids(1900) + ids(30, 1), max_new_tokens=1)
    assert engine.complete(ids(1900) + ids(30, 2), max_new_tokens=1).cached_tokens >= 1930 - 256 - 16


def test_a_request_that_can_never_fit_is_refused_and_the_others_go_on(start, family):
    engine = start(family, num_gpu_blocks=4)
    with pytest.raises(BudgetError, match="65 tokens.*64.*NUM_GPU_BLOCKS"):
        engine.complete(ids(65))
    assert engine.trace.count("step") == 0
    run_exact(engine, ids(8))
    reply = engine.complete(ids(60), max_new_tokens=20, **EXACT)
    assert (len(reply.tokens), reply.finish_reason) == (4, "length")
    assert_exact(engine, ids(60), reply)
    assert len(engine.score(ids(64))) == 63


def test_a_length_limit_above_the_pool_is_refused_at_the_start(start):
    """Or a request between the two would pass the door and wait for ever."""
    with pytest.raises(BudgetError, match="MAX_SEQUENCE_LENGTH is 128.*only 64 tokens"):
        start(num_gpu_blocks=4, max_sequence_length=128)


def test_a_preempted_sequence_resumes_with_the_same_tokens(start, family):
    engine, prompts = start(family, num_gpu_blocks=6), [ids(20, seed) for seed in range(4)]
    for prompt, reply in zip(prompts, engine.batch(prompts, max_new_tokens=30, **EXACT), strict=True):
        assert len(reply.tokens) == 30
        assert_exact(engine, prompt, reply)
    assert engine.trace.count("preempt") > 0


def test_sampling_with_penalties_does_not_depend_on_the_schedule(start):
    options = {"max_new_tokens": 24, "temperature": 1.0, "top_k": 4, "presence_penalty": 2.0, "repetition_penalty": 1.3}
    items = [{"prompt": ids(20, seed), "seed": seed, "ignore_eos": True} for seed in range(3)]
    tight, alone = start(num_gpu_blocks=6, max_num_batched_tokens=16), start(max_num_seqs=1)
    assert [r.tokens for r in tight.batch(items, **options)] == [r.tokens for r in alone.batch(items, **options)]
    assert tight.trace.count("preempt") > 0 == alone.trace.count("preempt")


def test_admission_stops_at_the_high_watermark_until_the_low_one(start):
    engine = start(worker=FakeWorker, num_gpu_blocks=20, high_watermark=0.5, low_watermark=0.2)
    engine.batch([{"prompt": ids(20, n), "max_new_tokens": 2 + 2 * (n % 5)} for n in range(10)], **GREEDY)
    kinds = [event.kind for event in engine.trace.events if event.kind.endswith("watermark")]
    assert kinds[:3] == ["high_watermark", "low_watermark", "high_watermark"]
    steps = list(engine.trace.steps)
    assert max(step.occupancy for step in steps) == 0.5
    assert [step.prompt_tokens for step in steps if step.prompt_tokens] == [100, 60, 40]


def test_forks_share_the_cache_and_then_go_their_own_ways(start, family):
    engine, prompt = start(family, prefix_cache=False), ids(37)
    parent = engine.create_sequence(prompt)
    prompt += engine.generate(parent, 3, **GREEDY)
    child = engine.fork(parent)
    grandchild = engine.fork(child)
    assert engine.memory().devices[0].evictable_pages == 2 + 3
    engine.trace.clear()
    endings = {parent: [1], child: [2, 3], grandchild: []}
    for seq_id, ending in endings.items():
        engine.extend(seq_id, ending)
    streams = {seq_id: engine.generate(seq_id, 12, **GREEDY) for seq_id in endings}
    for seq_id, ending in endings.items():
        assert_greedy(engine, prompt + ending, list(streams[seq_id]))
        engine.free(seq_id)
    assert tokens_read(engine) == 3 + 3
    assert engine.memory().devices[0].evictable_pages == 0


def test_a_fork_of_a_running_sequence_starts_from_what_was_yielded(start, family):
    engine = start(family)
    parent = engine.create_sequence(ids(30))
    stream = engine.generate(parent, 20, **GREEDY)
    seen = [next(stream) for _ in range(5)]
    run_exact(engine, ids(5, 1), 6)  # the parent runs ahead meanwhile
    rest = list(engine.generate(engine.fork(parent), 15, **GREEDY))
    assert rest == list(stream)
    assert_greedy(engine, ids(30), seen + rest)


def test_a_fork_has_a_seed_of_its_own(start):
    engine = start(worker=FakeWorker)
    parent = engine.create_sequence(ids(5))
    sequences = [parent, engine.fork(parent), engine.fork(parent)]
    assert len({tuple(engine.generate(seq_id, 9, temperature=1, ignore_eos=True)) for seq_id in sequences}) == 3


def test_an_evicted_sequence_is_computed_again(start, family):
    engine = start(family, num_gpu_blocks=4)
    seq_id = engine.create_sequence(ids(30))
    tokens = list(engine.generate(seq_id, 3, **GREEDY))
    run_exact(engine, ids(59, 1))
    assert engine.trace.count("evict") > 0
    assert_greedy(engine, ids(30), tokens + list(engine.generate(seq_id, 5, **GREEDY)))


@pytest.mark.parametrize("by_string", [False, True])
def test_a_sequence_goes_on_rightly_after_a_stop(start, family, by_string):
    """With a step in flight, the device is already past the stop when the host sees it."""
    engine = start(family)
    plain = engine.complete(ids(20), max_new_tokens=12, **GREEDY).tokens
    end = next(n for n in range(2, 10) if plain[n] < 128 and plain[n] not in plain[:n])
    stop = {"stop": chr(plain[end])} if by_string else {"stop_token_ids": [plain[end]]}
    seq_id = engine.create_sequence(ids(20))
    stream = engine.generate(seq_id, 12, **GREEDY, **stop)
    assert (list(stream), stream.finish_reason) == (plain[: end + 1], "stop")
    engine.extend(seq_id, [5])
    assert_greedy(engine, [*ids(20), *plain[: end + 1], 5], list(engine.generate(seq_id, 8, **GREEDY)))


def test_a_run_edited_by_hooks_neither_reads_nor_feeds_the_cache(start, family):
    engine, calls = start(family), []
    known, fresh = ids(40), ids(40, 1)
    run_exact(engine, known)
    with engine.model.blocks[0].register_forward_hook(lambda module, args, h: calls.append(len(h)) or -h):
        with engine.eager():
            edited = engine.batch([known, fresh], max_new_tokens=3, **GREEDY)
            engine.complete([1], stop_token_ids=[9], logit_bias={9: 99})
    assert calls == [80, 2, 2, 1] and [reply.cached_tokens for reply in edited] == [0, 0]
    assert edited[0].tokens[0] != true_logprobs(engine.folder, known)[-1].argmax()
    assert [run_exact(engine, prompt).cached_tokens for prompt in (fresh, known)] == [0, 32]


def test_eager_blocks_may_end_in_any_order(start):
    engine = start(worker=FakeWorker)
    first, second = engine.eager(), engine.eager()
    for block in (first, second):
        block.__enter__()
    for block, hit in ((first, 0), (second, 32)):
        block.__exit__(None, None, None)
        assert [engine.complete(ids(40), max_new_tokens=1).cached_tokens for _ in range(2)] == [0, hit]
