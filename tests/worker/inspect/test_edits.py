"""Edits at chosen positions, and the readings of a block's parts, against hooks on transformers."""

import math
import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from qwlab import Ablate, BudgetError, MaskExperts, Patch, Probe, Project, RequestError, Steer
from qwlab.engine.request import places
from qwlab.lab.tiny import make_tiny
from qwlab.memory import ADAPTER_GRAPH_BYTES
from tests.support.engines import GREEDY, MINIATURE, PLAIN, ids, loop_of, pretend_graphs
from tests.support.paths import ROOT
from tests.worker.inspect.hooks import BIAS, ENCODER, MOE, assert_true, hooked

U, V = torch.randn(2, 128, generator=torch.Generator().manual_seed(1))
PROMPT, OTHER, ALL = ids(30), ids(33, 1), range(1000)
PARTS = [
    "hidden",
    "mixer",
    "ffn",
    "router",
    "heads",
    Probe("heads", "delta", name="delta heads"),
    Probe("logits", positions="all"),
    Probe("logits", positions="reply", ids=[7, 3], name="two"),
    Probe("recurrent", positions=[12, 29, 30]),
    Probe("features", [1, 3], encoder=ENCODER, bias=BIAS, top=4),
]


def read(engine, probe, prompt=OTHER):
    (reading,) = engine.complete(prompt, max_new_tokens=0, probes=probe).probes.values()
    return reading


def without(vector):
    return lambda x, *_: x - (x @ vector) / (vector @ vector) * vector


def masking(*experts):
    return lambda x, *_: x.index_fill(0, torch.tensor(experts), -math.inf)


def setting(heads, value):
    def change(x, layer, position):
        x[heads] = torch.as_tensor(value(layer, position)).expand_as(x)[heads]
        return x

    return change


def cases(engine):
    """Each is our edits for PROMPT, and the same for `hooked`. What that patches in comes from transformers too."""
    other = hooked(engine.folder, OTHER)[0]
    moved, means = {24: 3, 5: 8, 31: 20}, torch.stack([U, V])

    def theirs(kind):
        return lambda x, layer, position: other[kind][layer][position]

    def state(layer, position):
        return other["rule"][layer][1](position)

    return [
        (None, []),
        (
            [Steer([0, 2], U, 0.5, [3, 22, 23, 31]), MaskExperts(1, [0, 3, 5], "reply")],
            [("hidden", [0, 2], [3, 22, 23, 31], lambda x, *_: x + U / 2), ("router", [1], ALL[29:], masking(0, 3, 5))],
        ),
        (
            [Project(None, U), MaskExperts(None, [1, 2], slice(0, None, 2))],
            [("hidden", ALL, ALL, without(U)), ("router", ALL, ALL[::2], masking(1, 2))],
        ),
        (
            [Steer(1, V), Project(1, U + V), Steer(1, U, positions="prompt")],
            [("hidden", [1], ALL, lambda x, *_: without(U + V)(x + V)), ("hidden", [1], ALL[:30], lambda x, *_: x + U)],
        ),
        (
            [Patch(read(engine, Probe("hidden", positions=[3, 8, 20])), 1, positions=[24, 5, 31])],
            [("hidden", [1], moved, lambda x, layer, position: other["hidden"][1][moved[position]])],
        ),
        (
            [Patch(read(engine, Probe("mixer", [0, 3], slice(20, 32)))), Patch(read(engine, "ffn").at([2, 30]), 2)],
            [("mixer", [0, 3], ALL[20:32], theirs("mixer")), ("ffn", [2], [2, 30], theirs("ffn"))],
        ),
        (
            [Patch(read(engine, Probe("heads", kind, slice(10, 32))), heads=[0, -1]) for kind in ("delta", 3)],
            [("heads", ALL, ALL[10:32], setting([0, -1], lambda layer, position: other["heads"][layer][position]))],
        ),
        (
            [Patch(read(engine, Probe("recurrent", positions=[12, 15, 30])), [0, 2], heads=slice(1, None))],
            [("recurrent", [0, 2], [12, 15, 30], setting(slice(1, None), state))],
        ),
        (
            [
                Ablate("heads", 3, 1),
                Ablate("heads", "delta", [2, 3], "reply", U[:32]),
                Ablate("ffn", [0, 1], value=means),
            ],
            [
                ("heads", [3], ALL, setting(1, lambda *_: 0.0)),
                ("heads", [0, 1, 2], ALL[29:], setting([2, 3], lambda *_: U[:32])),
                ("ffn", [0, 1], ALL, lambda x, layer, position: means[layer]),
            ],
        ),
        (
            [
                Ablate("recurrent", 1, positions=[4, -1]),
                Ablate("mixer", 2, positions=-1),
                Ablate("hidden", 0, None, 7, 1),
            ],
            [
                ("recurrent", [1], [4, 29], lambda *_: 0),
                ("mixer", [2], [29], lambda *_: 0),
                ("hidden", [0], [7], lambda *_: 1),
            ],
        ),
    ]


def check_together(engine, cases, new, probes=PARTS):
    items = [{"prompt": PROMPT, "steer": steer} for steer, _ in cases]
    replies = engine.batch(items, progress=False, max_new_tokens=new, probes=probes, **GREEDY)
    for reply, (_, edits) in zip(replies, cases, strict=True):
        assert len(reply.tokens) == new and len(reply.probes) == len(probes), reply.error
        assert_true(engine, PROMPT, reply, edits=edits)
    return replies


@pytest.mark.parametrize("step_tokens", [512, 23])
def test_every_edit_and_reading_in_one_batch_whole_or_in_chunks(start, overlap, step_tokens):
    engine = start(MOE, max_num_batched_tokens=step_tokens)
    plain, *edited = (r.probes["logits"].values for r in check_together(engine, cases(engine), new=4))
    assert plain.shape == (33, 1, 320) and all(abs(each - plain).max() > 0.01 for each in edited)


def test_through_graphs_and_preemptions(start, overlap):
    engine = start(MOE, num_gpu_blocks=6, high_watermark=1.0, max_num_batched_tokens=32)
    every, replayed = cases(engine), pretend_graphs(engine)
    buffered = [Probe(kind, positions="reply") for kind in ("router", "logits", "recurrent")] + PARTS[-1:]
    check_together(engine, every, new=8, probes=buffered)
    assert engine.trace.count("preempt") > 1 and any(shape.probed for shape in replayed)
    assert not any(shape.edited for shape in replayed)


def test_a_reply_that_is_steered_projected_or_masked_decodes_in_graphs(start, overlap):
    engine = start(MOE)
    replayed = pretend_graphs(engine)
    every = [
        ([Steer(0, U, positions="reply")], [("hidden", [0], ALL[29:], lambda x, *_: x + U)]),
        (
            [Project([0, 1], V), Steer(2, U)],
            [("hidden", [0, 1], ALL, without(V)), ("hidden", [2], ALL, lambda x, *_: x + U)],
        ),
        ([MaskExperts(2, [1, 2, 4], [31])], [("router", [2], [31], masking(1, 2, 4))]),
        ([Ablate("ffn", 1, positions="prompt")], [("ffn", [1], ALL[:30], lambda *_: 0)]),
    ]
    check_together(engine, every, new=4, probes=[Probe("hidden", positions="reply")])
    assert [(shape.projected, shape.masked) for shape in replayed] == [(True, False), (True, True), (True, False)]


def test_a_branch_is_read_and_written_after_its_own_norm(start, tmp_path):
    engine = start(make_tiny(tmp_path, "glm4"))
    case = [Ablate("mixer", 1, positions=[4], value=U), Ablate("heads", 2, 0)]
    edits = [("mixer", [1], [4], lambda *_: U), ("heads", [2], ALL, setting(0, lambda *_: 0.0))]
    check_together(engine, [(case, edits)], new=2, probes=["mixer", "ffn", "heads", "logits"])


def test_the_state_has_transformers_order_when_its_sides_differ(start, tmp_path):
    engine = start(make_tiny(tmp_path, MOE, linear_key_head_dim=64))
    other, reading = hooked(engine.folder, OTHER)[0], read(engine, Probe("recurrent", positions=9))
    assert reading.values.shape == (1, 3, 4, 64, 32)
    edits = [("recurrent", ALL, [9], lambda x, layer, position: other["rule"][layer][1](9))]
    check_together(engine, [(Patch(reading), edits)], new=1, probes=["recurrent"])


def test_in_16_bits_a_neighbour_keeps_its_bits_and_a_runs_own_readings_change_nothing(start):
    engine = start(MOE, dtype="bfloat16", prefix_cache=False)

    def run(steer, probes=None):
        items = [{"prompt": PROMPT, "steer": steer, "probes": probes}, OTHER]
        return engine.batch(items, progress=False, max_new_tokens=1, logprobs=3, **GREEDY)

    plain = run(None, ["hidden", "mixer", "ffn", "heads", "recurrent"])
    for replies in (run(None), run([Patch(reading) for reading in plain[0].probes.values()])):
        assert [reply.top_logprobs for reply in replies] == [reply.top_logprobs for reply in plain]


@pytest.mark.parametrize(("family", "hits"), [(MOE, [0, 192, 192, 288, 288]), (PLAIN, [192, 192, 192, 288, 288])])
def test_the_cache_serves_up_to_the_first_edit_and_no_further(start, overlap, family, hits):
    engine, prompt = start(family), ids(300)
    engine.complete(prompt, max_new_tokens=1)
    for (strength, at), hit in zip([(1, 200), (2, 200), (2, 207), (2, 207), (0, None)], hits, strict=True):
        steer = Steer(1, U, strength, at) if at else None
        reply = engine.complete(prompt, max_new_tokens=2, steer=steer, probes=Probe("hidden", 3, -1), **GREEDY)
        assert reply.cached_tokens == hit
        assert_true(engine, prompt, reply, edits=[("hidden", [1], [at], lambda x, *_, s=strength: x + s * U)])


def test_no_request_gets_a_cache_that_other_edits_made(start, overlap):
    """One after another, so that each finds all that those before it left."""
    engine = start(MOE, block_size=16, max_snapshots=40)
    every, probes = cases(engine), [Probe("logits", positions="reply")]
    hits = [check_together(engine, [case], 3, probes)[0].cached_tokens for case in [*every[::-1], *every]]
    assert hits == [0] * len(every) + [16] * len(every)


def test_a_snapshot_taken_where_the_state_is_written_has_the_new_state(start):
    engine = start(MOE)
    case = Ablate("recurrent", None, positions=15), [("recurrent", ALL, [15], lambda *_: 0)]
    assert [check_together(engine, [case], 1, ["logits"])[0].cached_tokens for _ in range(2)] == [0, 16]


def test_a_step_sent_ahead_of_a_stop_does_not_write_to_the_state(start, overlap):
    engine = start(MOE)
    wanted = engine.complete(PROMPT, max_new_tokens=6, **GREEDY).tokens
    seq_id, steer = engine.create_sequence(PROMPT), Ablate("recurrent", None, positions=31, value=9)
    first = list(engine.generate(seq_id, 6, steer=steer, stop_token_ids=[wanted[1]], temperature=0))
    assert first + list(engine.generate(seq_id, 4, **GREEDY)) == wanted


def test_drafts_start_after_the_last_edit(start, overlap):
    engine, prompt = start(MOE, speculation="ngram"), ids(4) * 6
    engine.runtime.drafting = "always"
    options = {"max_new_tokens": 12, "logit_bias": {prompt[0]: 100}, "logprobs": 0, **GREEDY}
    reply = engine.complete(prompt, steer=Steer(0, U, positions=slice(0, 28)), **options)
    assert [bool(step.drafts) for step in engine.trace.steps][:6] == [False] * 5 + [True]
    truth = hooked(engine.folder, prompt + reply.tokens, edits=[("hidden", [0], ALL[:28], lambda x, *_: x + U)])[1]
    np.testing.assert_allclose(reply.logprobs, truth[23:-1, prompt[0]], atol=1e-4)


def test_a_patch_that_does_not_fit_is_refused_before_anything_runs(start):
    engine, other = start(MOE), start(PLAIN)
    reading, foreign = read(engine, Probe("hidden", [1, 2], [3, 32])), read(other, Probe("hidden", 1, 3))
    steps = engine.trace.count("step")
    for patch, message in [
        (Patch(foreign), "made by another model"),
        (Patch(replace(reading, values=reading.values[..., :64])), r"shape \(2, 2, 128\); got \(2, 2, 64\)"),
        (Patch(replace(reading, values=reading.values * np.nan)), "not finite"),
        (Patch(replace(reading, kind="lens")), "can write the kinds"),
        (Patch(reading), "Patch's positions must lie from 0 to 29"),
        (Patch(reading, positions=1), "for each of its reading's 2; got 1"),
        (Patch(reading, positions=[29, -1]), "a different position"),
        (Patch(reading, 0), "can take the layers 1, 2; got 0"),
        (Patch(reading.at([])), "The reading is empty"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.complete(PROMPT, max_new_tokens=1, steer=patch)
    assert engine.trace.count("step") == steps
    assert engine.complete(PROMPT, max_new_tokens=1, steer=Patch(replace(foreign, model=None))).tokens
    with pytest.raises(RequestError, match=r"has the positions \[3, 32\]"):
        reading.at(4)
    assert reading.at(-1).positions == [32]


def test_a_batchs_common_patch_is_copied_once_and_placed_on_each_prompt(start, monkeypatch):
    engine, copied = start(MOE), []
    reading, other = read(engine, Probe("hidden", 1, 4)), hooked(engine.folder, OTHER)[0]["hidden"][1][4]
    monkeypatch.setattr(
        places, "floats_of", lambda name, x, real=places.floats_of: copied.append(name) or real(name, x)
    )
    prompts, options = [ids(9), ids(12, 2)], {"max_new_tokens": 1, "probes": "logits", "progress": False, **GREEDY}
    for prompt, reply in zip(
        prompts, engine.batch(prompts, steer=Patch(reading, positions=-2), **options), strict=True
    ):
        assert_true(engine, prompt, reply, edits=[("hidden", [1], [len(prompt) - 2], lambda *_: other)])
    assert len(copied) == 1


def test_a_batch_whose_readings_outgrow_the_machine_is_refused(start, monkeypatch):
    engine = start(MOE)
    monkeypatch.setattr(os, "sysconf", lambda name: 2**15)
    with pytest.raises(RequestError, match=r"would take 1\.5 GiB, and this machine has 1\.0 GiB"):
        engine.batch([ids(1000)] * 32, max_new_tokens=0, probes=Probe("recurrent", positions="all"))
    assert not engine.trace.steps


def test_a_threshold_zeroes_features_and_a_vector_is_a_linear_probe(start):
    engine = start(MOE)
    hidden = hooked(engine.folder, OTHER)[0]["hidden"][2]
    every, threshold = hidden @ ENCODER.T, BIAS.abs() * 30
    reading = read(engine, Probe("features", 2, encoder=ENCODER, threshold=threshold, top=20))
    np.testing.assert_allclose(reading.values[:, 0], torch.where(every > threshold, every, 0).topk(20)[0], atol=1e-4)
    assert (reading.values == 0).any() and reading.values.any()
    reading = read(engine, Probe("features", 2, encoder=U.tolist(), bias=2))
    np.testing.assert_allclose(reading.values[:, 0, 0], hidden @ U + 2, rtol=1e-4, atol=1e-4)


def test_encoders_count_against_the_budget_while_they_are_in_use(start):
    engine, size = start(MOE), 50 * 130 * 4
    loop_of(engine).worker.spare_bytes = ADAPTER_GRAPH_BYTES + size
    first, second = (Probe("features", 1, encoder=ENCODER * scale) for scale in (1, 2))
    with engine.stream(PROMPT, probes=first, max_new_tokens=9, **GREEDY) as stream:
        next(stream)
        with pytest.raises(BudgetError, match="encoders of the features probes"):
            read(engine, second)
        once = read(engine, replace(first)).values
        assert len(list(stream)) > 0
    np.testing.assert_allclose(read(engine, second).values, 2 * once, rtol=1e-5)
    assert engine.memory().devices[0].parts["encoders"] == size


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton's interpreter is off")
def test_with_the_kernels(start, tmp_path):
    """In Triton's interpreter."""
    pytest.importorskip("triton")
    folder = make_tiny(tmp_path, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], head_dim=32)
    engine = start(folder, kernels="triton", max_num_seqs=1)
    steer = [Ablate("recurrent", 0, 1, 3), Ablate("heads", 1, 2), MaskExperts(0, [0, 3, 5], [1, 4])]
    edits = [
        ("recurrent", [0], [3], setting(1, lambda *_: 0.0)),
        ("heads", [1], ALL, setting(2, lambda *_: 0.0)),
        ("router", [0], [1, 4], masking(0, 3, 5)),
    ]
    probes = ["mixer", "ffn", "router", "recurrent", "logits"]
    reply = engine.complete(ids(5), max_new_tokens=1, probes=probes, steer=steer, **GREEDY)
    assert_true(engine, ids(5), reply, edits=edits)


def test_the_manuals_hook_is_right_for_a_prompt_of_several_chunks(start):
    engine, page = start(MINIATURE, max_num_batched_tokens=256), (ROOT / "docs" / "probes.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], names := {"engine": engine})
    assert engine.trace.count("step") > 2 and len(names["prompt"]) > 700
    seen = hooked(engine.folder, names["prompt"], edits=[("ffn", [1], range(600, 9999), lambda x, *_: x / 2)])[0]
    np.testing.assert_allclose(names["whole"], seen["ffn"][1], atol=1e-4)
