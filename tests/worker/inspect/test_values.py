"""Readings and edits equal those of hooks on transformers, however the engine came to run the tokens."""

import numpy as np
import pytest
import torch

from qwlab import MaskExperts, Probe, Steer
from qwlab.lab.tiny import make_tiny
from qwlab.worker.inspect import reductions as readings
from tests.support.engines import GREEDY, MINIATURE, PLAIN, ids, loop_of, pretend_graphs, user
from tests.worker.inspect import hooks
from tests.worker.inspect.hooks import MOE, assert_true, hooked

EVERY = ["hidden", "routing", "decay", "lens", Probe("attention", bins=7), Probe("state", None, slice(5, None, 17))]
DECODING = [Probe(kind, positions="reply") for kind in ("hidden", "routing", "attention", "decay", "state", "lens")]
VECTOR = np.random.default_rng(0).normal(size=128).astype(np.float32)
EDITS = [Steer([0, 2], VECTOR, 0.5), Steer(2, VECTOR), MaskExperts([1, -1], [0, 3, 5])]
EDITED = {"vectors": {0: 0.5 * VECTOR, 2: 1.5 * VECTOR}, "masks": {1: [0, 3, 5], 3: [0, 3, 5]}}


def run_all(engine, items, new=5):
    requests = [{"prompt": prompt, **options} for prompt, options in items]
    replies = engine.batch(requests, progress=False, max_new_tokens=new, **GREEDY)
    for (prompt, options), reply in zip(items, replies, strict=True):
        assert len(reply.tokens) == new and len(reply.probes or ()) == len(options.get("probes", ()))
        assert_true(engine, prompt, reply, **EDITED if "steer" in options else {})
    return replies


@pytest.mark.parametrize("step_tokens", [512, 23])
def test_every_kind_in_a_mixed_batch_whole_or_in_chunks(start, overlap, step_tokens, monkeypatch):
    monkeypatch.setattr(readings, "KEYS_AT_ONCE", 32)
    engine = start(MOE, max_num_batched_tokens=step_tokens)
    few = [Probe("hidden", [-1, 1], [3, -1, 18]), Probe("lens", slice(2, None), "prompt", top=2), "routing"]
    items = [(ids(70), {"probes": EVERY}), (ids(9, 1), {}), (ids(17, 2), {"probes": few})]
    first, plain, third, _ = run_all(engine, [*items, (ids(33, 3), {"probes": EVERY, "steer": EDITS})])
    assert first.probes["hidden"].positions == list(range(74)) and first.probes["state"].positions == [
        5,
        22,
        39,
        56,
        73,
    ]
    assert first.probes["attention"].edges == list(range(0, 71, 10)) and plain.probes is None
    assert (third.probes["hidden"].layers, third.probes["hidden"].positions) == ([1, 3], [3, 16, 18])
    assert (third.probes["lens"].layers, third.probes["lens"].positions) == ([2, 3], list(range(17)))


@pytest.mark.parametrize(("family", "settings"), [("glm4", {}), ("qwen3_moe", {"norm_topk_prob": False})])
def test_other_families(start, tmp_path, family, settings):
    engine, experts = start(make_tiny(tmp_path, family, **settings)), family == "qwen3_moe"
    probes, steer = ["hidden", "attention", "lens", *["routing"] * experts], EDITS[: 2 + experts]
    reply = engine.complete(ids(20), max_new_tokens=3, probes=probes, steer=steer, **GREEDY)
    assert_true(engine, ids(20), reply, vectors=EDITED["vectors"], masks=EDITED["masks"] if experts else None)


def test_decoding_is_graphed_and_only_steps_that_need_a_variant_take_one(start, overlap):
    engine = start(MOE, max_num_seqs=4)
    replayed = pretend_graphs(engine)
    some = [Probe("routing", [3, 1], "reply"), Probe("state", 1, "reply"), Probe("decay", [2], "reply")]
    run_all(engine, [(ids(9), {"probes": some}), (ids(5, 1), {"steer": EDITS}), (ids(20, 2), {"probes": DECODING})])
    assert [(s.tokens, s.probed, s.steered, s.masked) for s in replayed] == [(4, True, True, True)] * 4
    replayed.clear()
    run_all(engine, [(ids(9, 3), {"probes": [Probe("hidden", positions=-1)]}), (ids(5, 4), {}), (ids(5, 5), {})])
    assert [(s.probed, s.steered, s.masked) for s in replayed] == [(False, False, False)] * 4
    replayed.clear()
    run_all(engine, [(ids(11, 6), {"steer": EDITS})])
    assert replayed[0].prefills == 1 and len(replayed) == 5


def test_a_probed_batch_too_large_for_the_buffers_runs_eagerly(start):
    engine = start(MOE, max_num_seqs=40)
    replayed = pretend_graphs(engine)
    prompts = [ids(2, seed) for seed in range(33)]
    replies = engine.batch(prompts, progress=False, max_new_tokens=2, probes="routing", **GREEDY)
    assert not replayed and engine.trace.steps[-1].rows == 33
    assert_true(engine, prompts[-1], replies[-1])


def test_a_seat_forgets_its_edit(start):
    engine = start(MOE, max_num_seqs=2)
    run_all(engine, [(ids(5), {"steer": EDITS}), (ids(5, 1), {"steer": EDITS})], new=2)
    run_all(engine, [(ids(5), {"steer": EDITS}), (ids(5, 1), {"probes": ["hidden", "routing"]})], new=2)


def test_preemption_loses_and_repeats_nothing(start, overlap):
    engine = start(MOE, num_gpu_blocks=6, high_watermark=1.0, max_num_batched_tokens=32)
    items = [(ids(20, seed), {"probes": EVERY} | ({"steer": EDITS} if seed % 2 else {})) for seed in (0, 2, 1)]
    replies = run_all(engine, items, new=30)
    assert engine.trace.count("preempt") > 1
    assert all(reply.probes["routing"].positions == list(range(49)) for reply in replies)


@pytest.mark.parametrize(("family", "hits"), [(MOE, [0, 288, 0]), (PLAIN, [96, 288, 0])])
def test_a_probe_takes_the_hits_that_end_before_its_first_position(start, family, hits):
    engine, prompt = start(family), ids(300)
    engine.complete(prompt, max_new_tokens=1)
    for positions, hit in zip(([100, -1], "reply", "all"), hits, strict=True):
        (reply,) = run_all(engine, [(prompt, {"probes": [Probe("hidden", 2, positions)]})], new=2)
        assert reply.cached_tokens == hit
    assert len(reply.probes["hidden"].positions) == 301


@pytest.mark.parametrize("family", [MOE, PLAIN])
def test_an_edited_run_shares_its_cache_only_with_the_same_edits(start, overlap, family):
    engine, prompt = start(family), ids(300)
    for steer, hit in ((EDITS[:2], 0), (None, 0), (EDITS[:2], 288), (None, 288)):
        reply = engine.complete(prompt, max_new_tokens=2, steer=steer, probes=Probe("hidden", 3, -1), **GREEDY)
        assert reply.cached_tokens == hit
        assert_true(engine, prompt, reply, vectors=steer and EDITED["vectors"])
    assert engine.complete(prompt, max_new_tokens=1, steer=EDITS[:1]).cached_tokens == 0


def test_an_edited_turn_does_not_use_its_sessions_cache_and_a_probed_one_rereads_it(start):
    engine, options = start(MOE), {"session_id": "a", "max_new_tokens": 1, **GREEDY}
    turns = [user("one"), {"role": "assistant", "content": "two"}, user("three")]
    first = engine.chat(turns[:1], **options)
    assert engine.chat(turns, steer=EDITS, **options).cached_tokens == 0
    assert engine.chat(turns, probes=Probe("hidden", 0, -1), **options).cached_tokens == first.prompt_tokens
    reply = engine.chat([*turns, *turns[1:]], probes="hidden", **options)
    assert reply.cached_tokens == 0
    assert_true(engine, reply.probes["hidden"].tokens, reply)


def test_an_edit_lasts_for_one_run_of_a_sequence_and_no_fork_inherits_it(start, overlap):
    engine, tokens = start(MOE), ids(20)

    def check(before, new, **edits):
        assert new == hooked(engine.folder, before + new, **edits)[1][len(before) - 1 : -1].argmax(-1).tolist() != []
        return before + new

    parent = engine.create_sequence(tokens)
    tokens = check(tokens, list(engine.generate(parent, 3, **GREEDY)))
    stream = engine.generate(parent, 9, steer=EDITS, **GREEDY)
    tokens = check(tokens, [next(stream) for _ in range(3)], **EDITED)
    for seq_id in (engine.fork(parent), parent):
        check(tokens, list(engine.generate(seq_id, 4, **GREEDY)))


def test_scores_and_readings_of_a_prompt_alone(start):
    engine, prompt = start(MOE), ids(30)
    truth = hooked(engine.folder, prompt, **EDITED)[1]
    np.testing.assert_allclose(engine.score(prompt, steer=EDITS), truth[range(29), prompt[1:]], atol=1e-4)
    reply = engine.complete(prompt, max_new_tokens=0, probes=EVERY)
    assert reply.probes["lens"].positions == list(range(30))
    assert_true(engine, prompt, reply)


def test_a_reply_that_stops_early_has_the_positions_that_ran(start, overlap):
    engine, prompt = start(MOE), ids(10)
    stop = engine.complete(prompt, max_new_tokens=3, **GREEDY).tokens[-1]
    probes = ["routing", "state", Probe("attention", positions="reply"), Probe("lens", positions=40)]
    reply = engine.complete(prompt, max_new_tokens=50, stop_token_ids=[stop], probes=probes, **GREEDY)
    assert reply.probes["routing"].positions == reply.probes["state"].positions == list(range(12))
    assert reply.probes["lens"].ids.shape == (0, 4, 5) and reply.probes["lens"].to_frame().empty


def test_speculation_waits_for_probes_and_edits(start, overlap):
    engine, prompt = start(MOE, speculation="ngram"), ids(4) * 6
    engine.runtime.drafting = "always"
    repeat = {"max_new_tokens": 12, "logit_bias": {prompt[0]: 100}, **GREEDY}
    for options, drafts in (({"probes": "routing"}, False), ({"steer": EDITS}, False), ({}, True)):
        before = len(engine.trace.steps)
        engine.complete(prompt, **repeat, **options)
        assert any(step.drafts for step in list(engine.trace.steps)[before:]) == drafts
    engine.complete(prompt, probes=Probe("routing", positions="prompt"), **repeat)
    assert any(step.drafts for step in list(engine.trace.steps)[-3:])


def test_a_probed_run_may_join_one_that_has_drafts_in_flight(start, overlap):
    engine = start(MINIATURE, speculation="mtp")
    engine.runtime.drafting = "always"
    prompt = engine.tokenizer.encode("def read(self")
    with engine.stream(prompt, max_new_tokens=30, probes=Probe("hidden", positions=-1), **GREEDY) as stream:
        while not any(step.drafts for step in engine.trace.steps):
            next(stream)
        run_all(engine, [(prompt, {"probes": DECODING, "steer": EDITS})])
        list(stream)
    assert_true(engine, prompt, stream.completion)


def test_with_an_adapter(start, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    from tests.engine.test_adapters import train

    engine = start(MOE)
    adapter = train(tmp_path, engine.folder)
    engine.add_adapter("a", adapter.path)
    (model := adapter.model.merge_and_unload()).set_attn_implementation("eager")
    monkeypatch.setattr(hooks, "model_of", lambda folder: model)
    pretend_graphs(engine)
    run_all(engine, [(ids(9), {"adapter": "a", "probes": DECODING, "steer": EDITS})], new=3)


def test_inside_eager_too(start):
    engine = start(MOE)
    pretend_graphs(engine)
    with engine.eager():
        run_all(engine, [(ids(9), {"probes": DECODING, "steer": EDITS})], new=3)


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
def test_the_kernels_route_by_the_masked_logits_and_leave_what_is_read_unchanged(start, tmp_path):
    """In Triton's interpreter, and through the graphs' buffers."""
    pytest.importorskip("triton")
    folder = make_tiny(tmp_path, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], head_dim=32)
    engine = start(folder, kernels="triton", max_num_seqs=1)
    replayed, masks = pretend_graphs(engine), [0, 3, 5]
    loop_of(engine).worker.graphs._rehearse = lambda shapes: None
    steer = [Steer(0, VECTOR), MaskExperts(None, masks)]
    reply = engine.complete(ids(5), max_new_tokens=2, probes=DECODING, steer=steer, **GREEDY)
    assert_true(engine, ids(5), reply, vectors={0: VECTOR}, masks={0: masks, 1: masks})
    assert [shape.probed for shape in replayed] == [True]
