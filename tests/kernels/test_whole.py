"""All the kernels together: in an engine, far into their buffers, and compiled for cards that are not here."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.support.engines import EXACT, MINIATURE, open_engine
from tests.support.paths import ROOT

from .cases import GPU

interpreted = pytest.mark.skipif(GPU, reason="needs Triton's interpreter, which the tests use only without a GPU")


def run_module(*arguments, **environment):
    environment = {name: value for name, value in (os.environ | environment).items() if value}
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-3000:]
    return done.stdout.splitlines()


@interpreted
def test_the_miniature_speculates_on_the_kernels_as_it_decodes_on_torch():
    replies = []
    for settings in ({"kernels": "torch"}, {"kernels": "triton", "speculation": "mtp"}):
        with open_engine(MINIATURE, **settings) as engine:
            replies.append(engine.complete("def __init__", max_new_tokens=4, **EXACT))
    assert engine.trace.steps[1].drafts and engine.trace.count("step") < 4
    assert replies[0].tokens == replies[1].tokens
    np.testing.assert_allclose(replies[0].logprobs, replies[1].logprobs, rtol=0, atol=1e-4)


@interpreted
def test_no_offset_wraps_at_two_to_the_31():
    assert run_module("tests.kernels.far")[-1] == "seats"


@pytest.mark.compiles
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (86, 101_376), (90, 232_448)])
def test_they_build_and_fit_in_shared_memory(capability, shared_bytes):
    """The compiler checks neither shared memory nor spills. sm_89 has the limits of sm_86, and runs its code."""
    built = [json.loads(line) for line in run_module("tests.kernels.build", str(capability), TRITON_INTERPRET="")]
    assert len({needs["kernel"] for needs in built}) >= 22
    assert (capability == 90) == ("int4_matmul" in {needs["kernel"] for needs in built})
    assert [needs for needs in built if needs["shared"] > shared_bytes or needs["stack"] > 256] == []


@pytest.mark.compiles
@pytest.mark.parametrize(("model", "card", "kernel"), [("35B", "100", "_matmul"), ("122B", "120", "_decode")])
def test_the_builds_nearest_their_limits_fit(model, card, kernel):
    arguments = "--models", model, "--cards", card, "--kernels", kernel
    (line,) = run_module("tests.kernels.warm_ups", *arguments, TRITON_INTERPRET="")
    assert line.startswith(f"{model} on sm_{card}: ")
