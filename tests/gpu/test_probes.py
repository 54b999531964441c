"""Probes and edits in the full-size model's graphs."""

import random

import numpy as np
import pytest

from qwlab import Config, InferenceEngine, MaskExperts, Patch, Probe, Project, Steer

KINDS = ("hidden", "routing", "attention", "decay", "state", "lens")
NEW = 12
PROMPTS = [random.Random(seed).choices(range(1000), k=length) for seed, length in enumerate((150, 20, 33, 7))]


@pytest.fixture(scope="module")
def engine(full_size):
    settings = {"max_num_seqs": 4, "max_sequence_length": 4096, "max_num_batched_tokens": 2048, "prefix_cache": False}
    with InferenceEngine(Config(model_path=str(full_size), speculation="off", env_file=False, **settings)) as engine:
        yield engine


def decode(engine, steers, graphed=True):
    """Every kind at the reply's positions, for as many prompts as there are `steers`."""
    items = [{"prompt": prompt, "steer": steer} for prompt, steer in zip(PROMPTS, steers, strict=False)]
    probes = [Probe(kind, positions="reply") for kind in KINDS]
    replies = engine.batch(items, progress=False, max_new_tokens=NEW, temperature=0, ignore_eos=True, probes=probes)
    steps = list(engine.trace.steps)[1 - NEW :]
    assert [(step.graphed, step.rows, step.new_tokens) for step in steps] == [(graphed, *[len(items)] * 2)] * (NEW - 1)
    assert all(len(reply.probes[kind].values) == NEW for reply in replies for kind in KINDS)
    return replies


def spread(reading):
    """[positions, layers, any], with each value at its id's place, since near ties may swap picks."""
    if reading.ids is None:  # attention's first 50 bins are the same for a prompt of 150 tokens and one of 161
        values = reading.values[..., :50] if reading.edges else reading.values
        return values.reshape(*values.shape[:2], -1)
    table = np.zeros((*reading.ids.shape[:2], 4096), np.float32)
    weights = np.exp(reading.values) if reading.kind == "lens" else reading.values
    np.put_along_axis(table, reading.ids % 4096, weights, -1)
    return table


@pytest.mark.parametrize("rows", [1, 4])
def test_graphs_read_what_the_same_kernels_show_eagerly(engine, rows):
    graphed = decode(engine, [None] * rows)
    with engine.eager():
        eager = decode(engine, [None] * rows, graphed=False)
    for ours, theirs in zip(graphed, eager, strict=True):
        assert ours.tokens == theirs.tokens
        for kind in KINDS:
            # The lens takes all layers in one product or each in its own, so a tie for its last place may differ.
            pair = (
                each.probes[kind].values if kind == "lens" else spread(each.probes[kind]) for each in (ours, theirs)
            )
            np.testing.assert_allclose(*pair, 1e-2, 1e-5, err_msg=kind)


def test_decoding_agrees_with_a_prefill_of_the_same_tokens(engine):
    """Other kernels round otherwise, and a changed pick grows with depth. So the yardstick is an unrelated sequence.

    A wrong position or row gives about 1. In a narrow model of 40 layers, bf16 against fp32 gives up to 0.03 and 0.43.
    """
    replies, ratios = decode(engine, [None] * 4), {}
    tokens = PROMPTS[0] + replies[0].tokens[:-1]
    probes = [Probe(kind, positions=-1 if kind == "state" else slice(-NEW, None)) for kind in KINDS]
    prefill, unrelated = (engine.complete(each, max_new_tokens=0, probes=probes) for each in (tokens, tokens[::-1]))
    for kind in KINDS:
        ours, theirs, other = (spread(reply.probes[kind]) for reply in (replies[0], prefill, unrelated))
        ours = ours[-len(theirs) :]
        near, far = (np.abs(table - theirs).mean((0, 2)) for table in (ours, other))
        ratios[kind] = float(near[0] / far[0]), float(near.mean() / far.mean())
    print("Distance from the prefill, over an unrelated sequence's (first layer, all layers):", ratios)
    assert all(first < 0.25 and every < 0.75 for first, every in ratios.values()), ratios
    lens = replies[0].probes["lens"]
    assert (lens.ids[:, -1] == np.array(replies[0].tokens)[:, None]).any(1).all()


def test_masked_experts_are_never_chosen_and_an_edit_changes_only_its_own_row(engine):
    spec, plain = engine.model.spec, decode(engine, [None] * 4)
    hidden = plain[1].probes["hidden"].values
    vector = np.random.default_rng(0).normal(size=spec.hidden_size) * hidden[:, 20].std()
    masked = range(0, spec.experts.count, 2)
    edited = decode(engine, [None, Steer(20, vector), MaskExperts(None, masked), None])
    assert np.isin(plain[2].probes["routing"].ids, masked).any()
    assert not np.isin(edited[2].probes["routing"].ids, masked).any()
    steered = edited[1].probes["hidden"].values
    np.testing.assert_array_equal(steered[0, :20], hidden[0, :20])
    assert np.abs(steered[0, 20] - hidden[0, 20] - vector).mean() < 0.02 * np.abs(vector).mean()
    assert ((steered[1:, 20] - steered[1:, 19]) @ vector / (vector @ vector) > 0.8).all()
    for row in (0, 3):
        assert edited[row].tokens == plain[row].tokens
        np.testing.assert_array_equal(edited[row].probes["hidden"].values, plain[row].probes["hidden"].values)


def test_a_runs_own_readings_patch_to_the_same_bits_and_anothers_do_not(engine):
    def last_logits(prompt, steer=None):
        return engine.complete(prompt, max_new_tokens=0, probes="logits", steer=steer).probes["logits"].values

    prompt, other = PROMPTS[2], PROMPTS[2][::-1]
    probes = ["hidden", "mixer", "ffn", "heads", Probe("heads", "delta", name="delta")]
    own, foreign = (engine.complete(each, max_new_tokens=0, probes=probes).probes for each in (prompt, other))
    plain = last_logits(prompt)
    for name in own:
        np.testing.assert_array_equal(last_logits(prompt, Patch(own[name])), plain, err_msg=name)
        assert np.abs(last_logits(prompt, Patch(foreign[name])) - plain).max() > 0.1
    np.testing.assert_array_equal(last_logits(prompt, Patch(foreign["hidden"].at(-1), -1)), last_logits(other))


def test_a_state_that_is_written_while_decoding_is_read_back_and_carried_on(engine):
    at = len(PROMPTS[1]) + 5
    options = {"max_new_tokens": NEW, "temperature": 0, "ignore_eos": True}
    probes = [Probe("recurrent", positions=[at - 1, at, at + 1]), Probe("state", positions=at)]
    plain = engine.complete(PROMPTS[1], probes=probes, **options).probes
    states = plain["recurrent"].values
    np.testing.assert_allclose(np.linalg.norm(states[1], axis=(-2, -1)), plain["state"].values[0], rtol=1e-3)
    foreign = engine.complete(PROMPTS[0], max_new_tokens=0, probes="recurrent").probes["recurrent"]
    patched = engine.complete(PROMPTS[1], probes=probes, steer=Patch(foreign, positions=at), **options).probes
    before, written, after = patched["recurrent"].values
    np.testing.assert_array_equal(before, states[0])
    np.testing.assert_array_equal(written, foreign.values[0])
    assert np.abs(after - written).mean() < np.abs(after - states[1]).mean()


def test_a_projection_decodes_in_graphs_and_features_are_those_of_the_stream(engine):
    size, source = engine.model.spec.hidden_size, np.random.default_rng(0)
    direction, encoder = source.normal(size=size), source.normal(size=(32768, size)).astype(np.float32)
    hidden = decode(engine, [Project(20, direction), None])[0].probes["hidden"].values[:, 20]
    assert np.abs(hidden @ direction / np.linalg.norm(hidden, axis=1) / np.linalg.norm(direction)).max() < 2e-3
    probes = [Probe("features", 20, encoder=encoder, top=50), Probe("hidden", 20)]
    readings = engine.complete(PROMPTS[0], max_new_tokens=3, ignore_eos=True, probes=probes).probes
    wanted = np.sort(readings["hidden"].values @ encoder.T)[..., :-51:-1]
    np.testing.assert_allclose(readings["features"].values, wanted, rtol=0.02)
