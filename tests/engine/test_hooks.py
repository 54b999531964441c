"""Hooks and edits to the weights take effect at once, and leave nothing behind in the cache."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.server.helpers import client_of
from tests.support.engines import EXACT, GREEDY, assert_greedy, ids, pretend_graphs, run_exact


def scaling(engine, seen=None):
    def scale(module, inputs, h):
        if seen is not None:
            seen.append(len(h))
        return h * -3

    return engine.model.blocks[1].register_forward_hook(scale)


def edited(engine):
    weights = {name: tensor.clone() for name, tensor in engine.model.state_dict().items()}
    return weights | {"embedding": weights["embedding"].roll(1, 1)}


def test_a_hook_fires_at_every_step_with_no_eager_block_and_its_cache_is_not_reused(start, family, overlap, caplog):
    engine, prompt, seen = start(family), ids(200), []
    replayed = pretend_graphs(engine)
    plain = run_exact(engine, prompt)
    replayed.clear()
    with scaling(engine, seen):
        hooked = engine.complete(prompt, max_new_tokens=4, **EXACT)
        engine.complete(ids(200, 1), max_new_tokens=0)
        assert (seen, replayed, hooked.cached_tokens) == ([200, 1, 1, 1, 200], [], 0)
        with engine.eager():
            assert engine.complete(prompt, max_new_tokens=4, **EXACT).logprobs == hooked.logprobs != plain.logprobs
    assert caplog.text.count("The model has hooks") == 1
    assert run_exact(engine, ids(200, 1)).cached_tokens == 0
    assert run_exact(engine, prompt).cached_tokens > 0 and replayed


@pytest.mark.parametrize("block", [True, False], ids=["eager", "bare"])
@pytest.mark.parametrize("same_iterator", [True, False])
def test_a_sequence_goes_on_after_a_hook_as_a_fresh_one_would(start, family, overlap, block, same_iterator):
    engine, prompt = start(family), ids(70)
    sequence = engine.create_sequence(prompt)
    with scaling(engine), engine.eager() if block else nullcontext():
        stream = engine.generate(sequence, 7 if same_iterator else 1, **GREEDY)
        first = next(stream)
        fork = engine.fork(sequence)
    rest = stream if same_iterator else engine.generate(sequence, 6, **GREEDY)
    assert_greedy(engine, [*prompt, first], list(rest))
    assert_greedy(engine, [*prompt, first], list(engine.generate(fork, 6, **GREEDY)))


def test_hooks_fire_for_other_threads_and_async_loops_and_never_for_a_servers_clients(start):
    engine, prompt, seen = start(), ids(40), []
    options = {"max_new_tokens": 5, **EXACT}
    plain = run_exact(engine, prompt, 5)
    engine.clear_cache()

    async def streamed():
        return [token async for piece in engine.stream(prompt, **options) for token in piece.tokens]

    with engine.serve(port=0) as server, client_of(server.base_url) as client, scaling(engine, seen), engine.eager():
        ours = engine.stream(prompt, **options)
        next(ours)
        theirs = client.completions.create(
            model=server.model, prompt=prompt, max_tokens=5, temperature=0, logprobs=0, extra_body={"ignore_eos": True}
        )
        list(ours)
        assert seen == [40, 1, 1, 1, 1]
        with ThreadPoolExecutor(1) as pool:
            threaded = pool.submit(engine.complete, prompt, **options).result().tokens
        assert threaded == asyncio.run(streamed()) == ours.completion.tokens != plain.tokens
    np.testing.assert_allclose(theirs.choices[0].logprobs.token_logprobs, plain.logprobs, rtol=0, atol=1e-5)


EDITS = {
    "load_state_dict": lambda engine, weights: engine.model.load_state_dict(weights),
    "assign": lambda engine, weights: engine.model.load_state_dict(weights, assign=True),
    "attribute": lambda engine, weights: setattr(engine.model, "embedding", weights["embedding"]),
    "in place": lambda engine, weights: engine.model.embedding.copy_(weights["embedding"]),
    "data": lambda engine, weights: (engine.model.embedding.data.copy_(weights["embedding"]), engine.clear_cache()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_new_weights_give_what_a_fresh_engine_with_them_gives(start, family, edit):
    engine, fresh, prompt = start(family), start(family), ids(200)
    before, sequence = run_exact(engine, prompt), engine.create_sequence(prompt)
    first = list(engine.generate(sequence, 1, **GREEDY))
    weights = edited(engine)
    fresh.model.load_state_dict(weights)
    with torch.no_grad():
        EDITS[edit](engine, weights)
    after, wanted = (each.complete(prompt, max_new_tokens=4, **EXACT) for each in (engine, fresh))
    assert (after.cached_tokens, after.logprobs) == (0, wanted.logprobs) and after.logprobs != before.logprobs
    going_on = list(engine.generate(sequence, 4, **GREEDY))
    assert going_on == fresh.complete(prompt + first, max_new_tokens=4, **GREEDY).tokens


def test_clear_cache_frees_every_page_and_sequences_go_on_from_their_tokens(start, family, overlap):
    engine, prompt = start(family), ids(200)
    run_exact(engine, prompt)
    sequence = engine.create_sequence(ids(90, 1))
    first = list(engine.generate(sequence, 2, **GREEDY))
    engine.clear_cache()
    pool = engine.runtime.cache.pool
    assert len(pool.free) == pool.size and not engine.runtime.cache.snapshots
    assert run_exact(engine, prompt).cached_tokens == 0
    running = engine.generate(sequence, 6, **GREEDY)
    first.append(next(running))
    engine.clear_cache()
    assert_greedy(engine, ids(90, 1), first + list(running))
