"""Scores equal transformers', and what pairs share is read once, in few steps."""

import random

import numpy as np
import pytest
import torch

from qwlab import BudgetError, EngineError, RequestError, Steer
from tests.engine.test_adapters import logprobs, train
from tests.loader.formats.llama_cpp import FIXTURES
from tests.support.engines import HYBRID, MINIATURE, ids, loop_of, true_logprobs, user
from tests.worker.inspect.hooks import hooked

VECTOR = np.random.default_rng(0).normal(size=128).astype(np.float32)


def assert_scored(engine, pairs, results, truth=None):
    for (context, continuation), result in zip(pairs, results, strict=True):
        lines = (truth or true_logprobs)(engine.folder, context + continuation)[len(context) - 1 : -1]
        wanted = lines[range(len(lines)), continuation]
        np.testing.assert_allclose(result.logprobs, wanted, rtol=0, atol=1e-4)
        assert result.logprob == pytest.approx(wanted.sum(), abs=1e-4 * len(wanted))
        assert result.is_greedy == (lines.argmax(-1).tolist() == continuation) and result.tokens == continuation


def exam(shared, questions, lengths=(1, 2, 3, 5)):
    """Each question and each choice has a first token of its own."""
    return [
        (ids(shared) + [question, *ids(20, question + 1)], [choice, *ids(length - 1, question + choice)])
        for question in range(questions)
        for choice, length in enumerate(lengths)
    ]


def tokens_read(engine):
    return sum(step.prompt_tokens for step in engine.trace.steps)


def distinct(pairs):
    return len({tuple((a + b)[:n]) for a, b in pairs for n in range(1, len(a) + len(b))})


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 3, "max_num_batched_tokens": 23, "max_snapshots": 2}])
def test_a_cold_batch_reads_each_token_once(start, family, overlap, settings):
    engine, pairs = start(family, **settings), exam(70, 5)
    results = engine.loglikelihood(pairs, progress=False)
    assert_scored(engine, pairs, results)
    assert tokens_read(engine) == distinct(pairs)
    assert [result.cached_tokens for result in results[:6]] == [0, 91, 91, 91, 70, 91]
    assert engine.loglikelihood(pairs, progress=False)[0].cached_tokens == 64


@pytest.mark.parametrize("seed", range(4))
def test_random_trees_with_repeats_and_pairs_inside_pairs(start, family, seed):
    source = random.Random(seed)
    engine = start(family, max_num_seqs=source.choice([1, 2, 8]), prefix_cache=seed % 2 == 0, num_gpu_blocks=14)
    texts = [ids(2)]
    for _ in range(12):
        text = source.choice(texts)
        texts.append(text[: source.randint(1, len(text))] + source.choices(range(3), k=source.choice([1, 2, 20])))
    pairs = [(text[:cut], text[cut:]) for text in texts * 2 for cut in [source.randrange(1, len(text))]]
    assert_scored(engine, pairs, engine.loglikelihood(pairs, progress=False))


def test_short_contexts_are_shared_when_deep_snapshots_fill_the_slots(start):
    engine, pairs = start(HYBRID, max_num_seqs=8, max_snapshots=1), exam(3, 6)
    for seed in range(9):
        engine.complete(ids(1024) + ids(17, seed + 1), max_new_tokens=1)
    before = tokens_read(engine)
    assert_scored(engine, pairs, engine.loglikelihood(pairs, progress=False))
    assert tokens_read(engine) - before == distinct(pairs) + 5 * 3  # three tokens are not worth a fork


@pytest.mark.parametrize(("seats", "lengths", "steps"), [(256, (3,) * 4, 3), (48, (3,) * 4, 10), (48, (1,) * 4, 3)])
def test_an_eval_takes_few_steps(start, seats, lengths, steps):
    engine, pairs = start(MINIATURE, max_num_seqs=seats, max_num_batched_tokens=8192), exam(2000, 64, lengths)
    results = engine.loglikelihood(pairs, progress=False)
    assert engine.trace.count("step") <= steps and not engine.trace.count("preempt")
    assert tokens_read(engine) == 2000 + 64 * (21 + 4 * (lengths[0] - 1))
    assert results[-1].logprobs == pytest.approx(engine.score(sum(pairs[-1], []))[-lengths[0] :], abs=1e-3)


def test_the_likeliest_continuation_is_greedy(start):
    engine = start()
    best = engine.complete(ids(9), max_new_tokens=3, temperature=0, ignore_eos=True).tokens
    results = engine.loglikelihood([(ids(9), best), (ids(9), [*best[:2], best[2] ^ 1])], progress=False)
    assert results.to_frame().is_greedy.tolist() == [True, False] and "2 continuations" in repr(results)


def test_edits_are_placed_on_each_context_and_pairs_share_only_what_precedes_them(start, family):
    engine, text = start(family), ids(60)
    pairs = [(text[:40], text[40:]), (text[:40], [1, 2]), (text[:50], text[50:])]
    results = engine.loglikelihood(pairs, steer=Steer(1, VECTOR, positions="reply"), progress=False)
    for pair, result in zip(pairs, results, strict=True):
        edits = [("hidden", [1], range(len(pair[0]) - 1, 99), lambda x, *_: x.numpy() + VECTOR)]
        assert_scored(engine, [pair], [result], lambda folder, tokens, e=edits: hooked(folder, tokens, edits=e)[1])
    assert [result.cached_tokens for result in results] == [0, 40, 39]
    assert_scored(engine, pairs, engine.loglikelihood(pairs, progress=False))


def test_under_batch_invariance_a_pair_has_the_same_bits_alone(start, family):
    engine = start(family, batch_invariant=True, max_num_seqs=4)
    pairs = exam(130, 2) + [(ids(140, 9), [choice]) for choice in range(2)]
    together = engine.loglikelihood(pairs, progress=False)
    assert_scored(engine, pairs, together)
    assert min(result.cached_tokens for result in together[1:8]) >= 64 and together[-1].cached_tokens >= 128
    for pair, result in zip(pairs, together, strict=True):
        engine.clear_cache()
        assert engine.loglikelihood([pair], progress=False)[0].logprobs == result.logprobs


def test_with_an_adapter_and_with_a_hook(start, tmp_path):
    engine, pairs = start(), exam(20, 2)
    model = train(tmp_path, engine.folder).model
    engine.add_adapter("a", model)
    results = engine.loglikelihood(pairs, adapter="a", progress=False)
    assert_scored(engine, pairs, results, lambda folder, tokens: logprobs(model, tokens))
    with engine.model.blocks[1].register_forward_hook(lambda module, inputs, h: h + torch.from_numpy(VECTOR)):
        results = engine.loglikelihood(pairs, progress=False)
    assert_scored(engine, pairs, results, lambda folder, tokens: hooked(folder, tokens, {1: VECTOR})[1])
    assert_scored(engine, pairs, engine.loglikelihood(pairs, progress=False))


def test_text_and_messages(start):
    engine = start(MINIATURE)
    encode, chat = engine.tokenizer.encode, [user("What is it?")]
    pairs = [("def read(", "self):"), ("return s", "elf"), (chat, "It is")]
    prompt = engine.chat(chat, thinking=True, max_new_tokens=0).prompt_ids
    as_ids = [(encode(a) if isinstance(a, str) else prompt, encode(b)) for a, b in pairs]
    ours, theirs = (
        engine.loglikelihood(pairs, thinking=True, progress=False),
        engine.loglikelihood(as_ids, progress=False),
    )
    assert [each.tokens for each in ours] == [each.tokens for each in theirs]
    assert [each.logprob for each in ours] == pytest.approx([each.logprob for each in theirs], abs=1e-4)


@pytest.mark.parametrize("thinking", [True, False])
def test_an_iterator_of_messages_gets_the_templates_options(start, thinking):
    engine, chat = start(MINIATURE), [user("Why?")]
    results = engine.loglikelihood([(iter(chat), [5, 6])], thinking=thinking, progress=False)
    assert_scored(engine, [(engine.tokenizer.apply_chat_template(chat, thinking=thinking), [5, 6])], results)


def test_a_chat_that_grows_between_pairs_is_read_each_time(start):
    engine, chat, as_ids = start(), [user("")], []

    def pairs():
        for change in (lambda: None, lambda: chat[0].update(content="Why?"), lambda: chat.append(user("And?"))):
            change()
            as_ids.append((engine.tokenizer.apply_chat_template(chat), [5, 6]))
            yield chat, [5, 6]

    assert_scored(engine, as_ids, engine.loglikelihood(pairs(), progress=False))


def test_a_sentencepiece_continuation_gains_no_space(start):
    engine = start(FIXTURES / "llama-sentencepiece.gguf")
    for context, continuation in (("the cat", " is"), ("the cat", ", is")):
        (result,) = engine.loglikelihood([(context, continuation)], progress=False)
        assert engine.tokenizer.encode(context) + result.tokens == engine.tokenizer.encode(context + continuation)


def test_bad_pairs_are_refused_before_anything_runs(start):
    engine, good = start(max_sequence_length=64), ([1, 2], [3])
    for pairs, options, error, message in [
        ("ab", {}, RequestError, "a list of"),
        (good, {}, RequestError, "Pair 0: The prompt must be a list"),
        ([good, "ab"], {}, RequestError, r"Pair 1: It must be \(context, continuation\)"),
        ([good, ("", "a")], {}, RequestError, "Pair 1: The prompt is empty"),
        ([good, ("a", "")], {}, RequestError, "Pair 1: The continuation is empty"),
        ([good, ("a", [999])], {}, RequestError, "outside the vocabulary"),
        ([good, (ids(60), ids(6))], {}, BudgetError, "Pair 1: 65 tokens"),
        ([good], {"temperature": 0}, RequestError, "but not temperature"),
        ([good], {"adapter": "a"}, RequestError, "no adapter"),
        ([good], {"steer": Steer(0, VECTOR, positions=2)}, RequestError, "from 0 to 1"),
    ]:
        with pytest.raises(error, match=message):
            engine.loglikelihood(pairs, **options)
    assert not engine.trace.steps and not engine.loglikelihood([], progress=False)
    assert len(engine.loglikelihood([(ids(60), ids(5))], progress=False)[0].logprobs) == 5


def test_an_interrupt_or_an_overflow_leaves_nothing_behind(start, monkeypatch):
    engine = start(dtype="float16")
    with pytest.raises(EngineError, match="not finite"):
        engine.loglikelihood(exam(20, 2), steer=Steer(0, VECTOR, 1e9), progress=False)
    loop, calls = loop_of(engine), iter(range(2))

    def step(real=loop.step):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        real()

    monkeypatch.setattr(loop, "step", step)
    with pytest.raises(KeyboardInterrupt):
        engine.loglikelihood(exam(20, 9), progress=False)
