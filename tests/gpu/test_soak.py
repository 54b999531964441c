"""Five minutes of mixed work from many threads under a tight limit, twice. QWLAB_TEST_SOAK_S sets another length."""

import ctypes
import gc
import itertools
import os
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from qwlab import Ablate, BudgetError, MaskExperts, Probe, Steer
from qwlab.lab.watermarks import crowd
from tests.support.engines import assert_idle
from tests.support.pictures import ask, picture

from .watch import ids, limited, used_bytes

SECONDS, LAPS, THREADS = float(os.environ.get("QWLAB_TEST_SOAK_S", 300)), 5, 12
LENGTHS = [1, 15, 17, 300, 300, 1000, 1025, 3000, 3000, 9000, 9000, 30_000]
TIGHT = {"max_sequence_length": 33_000, "num_gpu_blocks": 2304, "high_watermark": 0.98, "image_input": "on"}
ENGINES = {
    "drafts and deferred updates": {"gib": 33, "max_num_seqs": 32},
    "offloading and FP8 pages": {"gib": 23, "max_num_seqs": 12, "expert_offload": "on", "kv_cache_dtype": "fp8"},
}
MIB = 2**20


def prompt(draw):
    """Half begin with one of a few documents, so that the prefix cache has something to find."""
    return ids(draw.choice(LENGTHS), draw.choice([draw.randrange(3), draw.random()])) + ids(5, draw.random())


def style(draw):
    chosen = draw.choice([{"temperature": 0}, {"top_p": 0.9, "top_k": 0}, {"presence_penalty": 1.5}, {}])
    return chosen | {"ignore_eos": True}


def complete(engine, draw):
    new, extra = draw.choice([1, 30, 200, 600]), draw.choice([{}, {"logprobs": 5}])
    assert len(engine.complete(prompt(draw), max_new_tokens=new, **style(draw), **extra).tokens) == new


def cancel_in_the_reply(engine, draw):
    with engine.stream(prompt(draw), max_new_tokens=2000, **style(draw)) as stream:
        list(itertools.islice(stream, draw.randrange(1, 20)))
        assert stream.completion.finish_reason in ("abort", "length")


def cancel_in_the_prompt(engine, draw):
    with engine.stream(prompt(draw), max_new_tokens=1) as stream:
        engine.complete(ids(5, 0), max_new_tokens=2)
        assert len(stream.completion.tokens) <= 1


def fork_and_extend(engine, draw):
    parent = engine.create_sequence(prompt(draw))
    list(itertools.islice(engine.generate(parent, 100, **style(draw)), draw.randrange(1, 40)))
    family = [parent, *(engine.fork(parent) for _ in range(draw.randint(1, 4)))]
    engine.extend(family[-1], ids(draw.choice([1, 70, 2000]), draw.random()))
    streams = [engine.generate(member, 150, **style(draw)) for member in family]
    assert [len(list(stream)) for stream in streams] == [150] * len(family)
    for member in family:
        engine.free(member)


def score(engine, draw):
    assert (engine.score(ids(draw.choice([2, 200, 1500]), draw.random())) < 0).all()


def grade(engine, draw):
    context = ids(draw.choice([9, 300, 2000]), draw.randrange(3))
    pairs = [(context, ids(draw.choice([1, 4]), draw.random())) for _ in range(draw.choice([1, 20]))]
    assert len(engine.loglikelihood(pairs, progress=False)) == len(pairs)


def look(engine, draw):
    image = picture(*draw.choice([(64, 64), (640, 480), (1920, 1080)]), draw.randrange(3))
    assert len(engine.chat([ask(image, "?")], max_new_tokens=30, **style(draw)).tokens) == 30


def edit_and_probe(engine, draw):
    vector = [draw.gauss(0, 1) for _ in range(engine.model.spec.hidden_size)]
    edit = draw.choice([Steer(1, vector), MaskExperts(None, 0), Ablate("mixer", 2, positions=-1)])
    probe = Probe("hidden", -1, "reply")
    reply = engine.complete(ids(300, draw.randrange(3)), max_new_tokens=30, steer=edit, probes=probe, **style(draw))
    assert len(reply.probes["hidden"].values) == 30


def save_and_load(engine, draw):
    book = ids(draw.choice([300, 3000]), draw.random())
    with tempfile.TemporaryDirectory() as folder:
        try:
            engine.save_cache(book, f"{folder}/book")
            assert engine.load_cache(f"{folder}/book") == book
        except BudgetError as error:
            assert "Let them finish" in str(error)
            return "no room for a saved cache"
    assert len(engine.complete(book + ids(5, 0), max_new_tokens=8, **style(draw)).tokens) == 8


JOBS = [complete, complete, cancel_in_the_reply, cancel_in_the_prompt, fork_and_extend, score]
JOBS += [grade, look, edit_and_probe, save_and_load]


def work(engine, seed, seconds):
    draw, done, end = random.Random(seed), Counter(), time.monotonic() + seconds
    while time.monotonic() < end:
        job = draw.choice(JOBS)
        done[job(engine, draw) or job.__name__] += 1
    return done


def forget_variants(graphs):
    """Graphs for edits and images are captured as they are needed, so each lap has its own number of them."""
    print(len(graphs), "graphs.", end=" ")
    graphs.forget(lambda shape: shape not in graphs.shapes)


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # each thread's heap would keep its own high-water mark
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("settings", ENGINES.values(), ids=ENGINES)
def test_nothing_fails_grows_or_passes_the_limit(full_size, settings):
    with limited(full_size, launchers=3, **TIGHT, **settings) as engine:

        def canary():
            """Too short for the prefix cache, so it is computed in the same way each time."""
            return engine.complete(ids(8, 0), max_new_tokens=8, temperature=0, logprobs=0).logprobs

        first, done, laps = canary(), Counter(), []
        with ThreadPoolExecutor(THREADS) as pool:
            for lap in range(LAPS):
                jobs = [pool.submit(work, engine, lap * THREADS + index, SECONDS / LAPS) for index in range(THREADS)]
                done += sum((job.result() for job in jobs), Counter())
                assert not any(reply.error for reply in engine.batch(crowd(engine, seed=lap), progress=False))
                assert_idle(engine)
                assert canary() == first
                forget_variants(engine.runtime.worker.graphs)
                laps.append((used_bytes(), torch.cuda.memory_allocated(), resident_bytes()))
                print("MiB on the card, in tensors, on the host:", *(round(size / MIB, 1) for size in laps[-1]))
        print(f"{done.total():,} jobs {dict(done)}: {engine.trace.headline()}")
        assert engine.status().sequences == 0 and not engine.trace.count("error")
        assert all(done[job.__name__] for job in JOBS)
        assert all(engine.trace.count(kind) for kind in ("high_watermark", "evict", "preempt"))
    # The first lap loads kernels. On the host, the trace grows until it is full.
    (card, tensors, host), (last_card, last_tensors, last_host) = laps[1], laps[-1]
    assert last_card <= card + 16 * MIB and last_tensors <= tensors + MIB and last_host <= host + 64 * MIB
