"""What is refused, how readings show themselves, and the experiments made with them."""

import math
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from qwlab import Ablate, MaskExperts, Patch, Probe, Project, RequestError, Steer
from qwlab.engine.request.inspection import place_probes, read_probes
from qwlab.lab import plots
from qwlab.lab.inside import compare_experts, find_directions, sweep_steering
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.loader.metadata import parse_metadata
from qwlab.probes import KINDS
from tests.support.engines import GREEDY, MINIATURE, PLAIN, ids, open_engine
from tests.support.paths import ROOT
from tests.worker.inspect.hooks import ENCODER, MOE, hooked

ONES = [1.0] * 128


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(tiny(MOE)) as engine:
        yield engine
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": "hiden"}, "the kinds are hidden, routing"),
        ({"probes": {"kind": "hidden"}}, "takes Probe objects"),
        ({"probes": ["lens", Probe("lens", 1)]}, "two lens probes"),
        ({"probes": Probe("hidden", 4)}, "A layer must be a whole number, from -4 to 3"),
        ({"probes": Probe("hidden", [])}, "can take the layers 0, 1, 2, 3"),
        ({"probes": Probe("hidden", iter([1]))}, "rather than an iterator"),
        ({"probes": Probe("attention", 0)}, "can take the layers 3;"),
        ({"probes": Probe("hidden", positions="end")}, "must be all, prompt, reply"),
        ({"probes": Probe("hidden", positions=12)}, "from 0 to 11"),
        ({"probes": Probe("hidden", positions=-11)}, "from -10 to -1"),
        ({"probes": Probe("hidden", positions=1.5)}, "A position must be a whole number"),
        ({"probes": Probe("hidden", positions=range(10**12))}, "too many"),
        ({"probes": Probe("hidden", positions=slice(None, None, -1))}, "step between positions"),
        ({"probes": Probe("lens", top=0)}, "top must be"),
        ({"probes": Probe("attention", bins=5000)}, "bins must be"),
        ({"steer": ONES}, "takes Steer, Project, MaskExperts, Patch and Ablate"),
        ({"steer": Steer(0, np.ones((1, 128)))}, "flat, with 128 numbers"),
        ({"steer": Steer(0, [math.nan] * 128)}, "not finite"),
        ({"steer": Steer(0, ONES, math.inf)}, "strength must be"),
        ({"steer": MaskExperts(0, [8])}, "An expert must be a whole number, from 0 to 7"),
        ({"steer": MaskExperts(0, range(10**12))}, "too many"),
        ({"steer": [MaskExperts(None, range(4)), MaskExperts(2, [4, 5, 6])]}, "leave 1 of the experts in layer 2"),
        ({"steer": [MaskExperts(1, range(4), [2, 5]), MaskExperts(1, [4, 5, 6], slice(5, None))]}, "leave 1 of"),
        ({"steer": Steer(0, ONES, positions=12)}, "Steer's positions must lie from 0 to 11"),
        ({"steer": Project(0, ONES, slice(12, None))}, "Project's positions must lie from 0 to 11"),
        ({"steer": Project(0, [0] * 128)}, "no direction"),
        ({"steer": Steer(0, "up")}, "must be an array of numbers"),
        ({"steer": Steer("deltas", ONES)}, "or as attention or delta or experts"),
        ({"steer": Ablate("lens", 0)}, "can write the kinds hidden, mixer"),
        ({"steer": Ablate("heads", None)}, "one kind of layer"),
        ({"steer": Ablate("heads", 0, 4)}, "A head must be a whole number, from -4 to 3"),
        ({"steer": Ablate("ffn", 0, heads=1)}, "heads= is for the kinds"),
        ({"steer": Ablate("recurrent", 3)}, "can take the layers 0, 1, 2;"),
        ({"steer": Ablate("mixer", 0, value=[1, 2])}, r"the shape \(128,\)"),
        ({"steer": Ablate("heads", 0, value=np.ones((2, 2, 4, 32)))}, r"the shape \(4, 32\)"),
        ({"steer": Patch(np.ones(3))}, "takes a Reading"),
        ({"probes": Probe("heads", [0, 3])}, "one kind of layer"),
        ({"probes": Probe("logits", 0)}, "can take the layers 3;"),
        ({"probes": Probe("logits", ids=[320])}, "An id must be"),
        ({"probes": Probe("lens", ids=[3])}, "ids is for a logits probe"),
        ({"probes": Probe("hidden", name=3)}, "name must be a string"),
        ({"probes": "features"}, "needs encoder="),
        ({"probes": Probe("features", encoder=ENCODER.T)}, "Transpose it"),
        ({"probes": Probe("features", encoder=ENCODER, bias=ONES)}, "one for each of the 50 features"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(engine, options, message):
    with pytest.raises(RequestError, match=message):
        engine.complete(ids(10), max_new_tokens=3, **options)


def test_what_a_model_or_a_call_lacks_is_refused(start, engine):
    plain = start(PLAIN)
    for options in ({"probes": "routing"}, {"probes": "state"}, {"steer": MaskExperts(0, 0)}):
        with pytest.raises(RequestError, match="this model has none"):
            plain.complete("Hi", **options)
    with pytest.raises(RequestError, match="use complete or stream"):
        plain.generate(plain.create_sequence([1]), probes="hidden")
    good, bad = engine.batch([ids(9), ids(2)], progress=False, max_new_tokens=0, probes=Probe("hidden", 0, 8))
    assert good.probes["hidden"].positions == [8] and "from 0 to 1," in bad.error
    with pytest.raises(RequestError, match="This reply has: hidden"):
        good.probes["lens"]
    assert "lens" not in good.probes


def test_limits_for_the_large_model():
    spec = parse_metadata(PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"], {}, {}).spec

    def place(probe):
        return place_probes(read_probes(probe, spec), 200_000, 200_000, spec)

    assert [len(positions) for positions in place("routing").values()] == [200_000]
    with pytest.raises(RequestError, match=r"61\.04 GiB, and the limit for a request is 1 GiB"):
        place("hidden")
    with pytest.raises(RequestError, match=r"the limit is 1,024.*slice\(0, None, 196\)"):
        place("state")
    with pytest.raises(RequestError, match="the limit for a request is 1 GiB"):
        place(Probe("recurrent", positions=slice(-18, None)))
    assert place("logits") and place("recurrent")
    assert place(Probe("state", positions=slice(0, None, 196)))


def test_a_vector_may_be_a_tensor_and_one_that_overflows_fails_alone(start):
    engine, vector = start(MOE, dtype="float16"), torch.ones(128, dtype=torch.bfloat16)
    items = [(ids(9), {"steer": steer}) for steer in (Steer(0, vector), Steer(0, ONES), Steer(0, ONES, 1e9), None)]
    tensor, plain, huge, other = engine.batch(items, progress=False, max_new_tokens=3, probes="lens", **GREEDY)
    assert tensor.tokens == plain.tokens != other.tokens == engine.complete(ids(9), max_new_tokens=3, **GREEDY).tokens
    assert "not finite" in huge.error and huge.probes["lens"].positions == []


@pytest.mark.parametrize("length", [3, 40])
def test_readings_become_frames_and_figures(engine, length):
    special = {"heads": {"layers": "delta"}, "features": {"encoder": ENCODER}}
    probes = [
        Probe(kind, positions=slice(1, None), **{"layers": slice(1, None)} | special.get(kind, {})) for kind in KINDS
    ]
    readings = engine.complete(ids(length), max_new_tokens=2, probes=probes, **GREEDY).probes
    row = readings["routing"].to_frame().query("position == 2 and layer == 3 and pick == 1").iloc[0]
    at = 1, 2, 1
    assert [row.token, row.expert, row.share] == [
        ids(3)[2],
        readings["routing"].ids[at],
        readings["routing"].values[at],
    ]
    assert readings.to_frame().kind.value_counts().to_dict() == {kind: r.values.size for kind, r in readings.items()}
    assert f"({length}, 3, 128)" in repr(readings) and "1 layer x 4 heads" in repr(readings["attention"])
    drawn = {}
    for kind, reading in readings.items():
        ax = plots.plot_reading(engine, reading)
        ax.figure.canvas.draw()
        drawn[kind] = ax.images[0].get_array()
        plt.close(ax.figure)
    np.testing.assert_allclose(drawn["routing"].sum(1), 200)
    np.testing.assert_allclose(drawn["attention"].sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(drawn["hidden"].T, np.linalg.norm(readings["hidden"].values, axis=-1))


def test_the_experts_that_are_masked_are_those_that_hooks_find_favoured(engine):
    texts = {"a": ids(40), "b": ids(30, 1)}
    study, seen = compare_experts(engine, texts, "a", [0.125]), [hooked(engine.folder, t)[0] for t in texts.values()]
    masks = {}
    for layer in range(4):
        a, b = (
            np.bincount(s["experts"][layer][:n].ravel(), minlength=8) / n for s, n in zip(seen, (20, 15), strict=True)
        )
        assert [row["excess"] for row in study.use if row["layer"] == layer] == pytest.approx(a - b)
        masks[layer] = [int((a - b).argmax())]
    loss = -hooked(engine.folder, texts["a"], masks=masks)[1][range(19, 39), texts["a"][20:]].mean()
    row = study.to_frame().query("text == 'a' and choice == 'favoured' and masked == 1")
    assert row.loss.item() == pytest.approx(loss, abs=1e-4)


def test_a_direction_is_tested_on_held_out_prompts(engine):
    groups = [[ids(3, seed) for seed in seeds] for seeds in (range(5), range(5, 9))]
    states = [np.stack([hooked(engine.folder, p)[0]["hidden"][2][-1] for p in group]) for group in groups]
    right = [
        [
            np.linalg.norm(x - np.delete(own, i, 0).mean(0)) < np.linalg.norm(x - other.mean(0))
            for i, x in enumerate(own)
        ]
        for own, other in (states, states[::-1])
    ]
    directions = find_directions(engine, *groups)
    np.testing.assert_allclose(directions.vectors[2], states[0].mean(0) - states[1].mean(0), atol=1e-4)
    assert directions.layers[2]["accuracy"] == pytest.approx(np.mean([np.mean(each) for each in right]))


def test_the_miniature_can_be_steered_and_the_manuals_example_runs(start):
    engine = start(MINIATURE)
    code = ["x = y[0]", "self.a = f(b)", "return (a, b)", "if n > 0:", "d[k] += 1"]
    prose = ["It is the", "When they are", "This is not", "There will be", "One of these"]
    sweep = sweep_steering(engine, "The", find_directions(engine, code, prose), 1, [-1, 1], new_tokens=16)
    away, towards = sweep.to_frame().groupby("strength").effect.mean()
    assert towards > away + 0.1
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "probes.md").read_text("utf-8"), re.DOTALL)[1]
    exec(example, names := {"engine": engine})
    assert names["vector"].shape == (128,)
