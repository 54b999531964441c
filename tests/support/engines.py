import random
from collections import Counter
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from qwlab import Config, InferenceEngine
from qwlab.lab.tiny import reference_model
from qwlab.memory import plan_memory
from qwlab.worker import load
from qwlab.worker import start as starting
from qwlab.worker.graphs import Graphs
from tests.support.paths import DATA

MINIATURE = DATA / "miniature"
HYBRID, PLAIN = "qwen3_5", "qwen3"
VOCAB = 320
GREEDY = {"temperature": 0, "ignore_eos": True}
EXACT = GREEDY | {"logprobs": 8}

reference = cache(reference_model)


def ids(length, seed=0):
    """Random prompts. Those of one seed and different lengths start alike."""
    source = random.Random(seed)
    return [source.randrange(256) for _ in range(length)]


def user(text):
    return {"role": "user", "content": text}


def loop_of(engine):
    return engine.runtime.loop


def open_engine(folder, *, overlap=False, worker=None, **settings):
    """`overlap` keeps a step in flight, as on a GPU. `worker` is a class from `fake`."""
    config = Config(**{"model_path": str(folder), "device": "cpu", "dtype": "float32", "env_file": False} | settings)
    real = starting.start_worker

    def start_fake(config, folder, metadata):
        return worker(metadata.spec, plan_memory(metadata.spec, config, weight_bytes=0, dtype="float32", on_gpu=False))

    starting.start_worker = start_fake if worker else real
    try:
        engine = InferenceEngine(config).initialize()
    finally:
        starting.start_worker = real
    loop_of(engine).overlap = overlap
    return engine


@contextmanager
def planning_for_a_gpu():
    """Engines opened inside have a GPU's sizes of graphs and, with 32 seats or more, its deferred updates."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "plan_memory", lambda *args, **options: plan_memory(*args, **options | {"on_gpu": True}))
        yield


def pretend_graphs(engine):
    """Pad steps as a GPU's graphs do. Returns the list of the shapes that get replayed."""
    worker, replayed = loop_of(engine).worker, []
    graphs = worker.graphs = Graphs(worker.plan, worker.device, None, worker._rehearse)

    def replay(shape):
        replayed.append(shape)
        worker.forward(graphs._packed, shape, worker.ops)

    def capture(shapes):
        graphs._graphs |= {shape: SimpleNamespace(replay=partial(replay, shape)) for shape in shapes}

    graphs.capture = capture
    capture(graphs.shapes)
    return replayed


def check_books(engine):
    """Every page, slot and seat is accounted for exactly once."""
    scheduler = loop_of(engine).scheduler
    cache, pool, running = scheduler.cache, scheduler.cache.pool, [run.sequence.cache for run in scheduler.running]
    held = Counter(page for entry in (*running, *cache.parked) for page in entry.pages)
    assert held == {page: n for page, n in enumerate(pool.references) if n}
    assert sorted([*held, *pool.idle, *pool.free]) == list(range(pool.size))
    assert pool.pinned == len({page for entry in running for page in entry.pages})
    slots = [entry.slot for entry in (*running, *cache.parked) if entry.slot is not None]
    assert sorted([*slots, *cache.snapshots.values(), *cache.free_slots]) == list(range(cache.slot_count))
    evictable = len(cache.snapshots) + (len(cache.parked) if cache.slot_count else 0)
    assert len(cache._shallow) + len(cache._deep) == evictable
    assert sorted(scheduler._seats + [run.seat for run in scheduler.running]) == list(
        range(engine.status().max_num_seqs)
    )


def assert_idle(engine):
    """Nothing runs, and whatever holds a page or a slot is a sequence, a session or the prefix cache."""
    status = engine.status()
    assert (status.running, status.waiting, engine.memory().devices[0].running_pages) == (0, 0, 0)
    check_books(engine)
    assert len(loop_of(engine).scheduler.cache.parked) <= status.sequences + status.sessions


def true_logprobs(folder, tokens):
    """transformers' uncached pass: [tokens, vocabulary]."""
    with torch.no_grad():
        return reference(folder)(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_greedy(engine, prompt, tokens):
    assert tokens
    assert tokens == true_logprobs(engine.folder, prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist()


def assert_exact(engine, prompt, completion):
    """The greedy tokens, and every log-probability that was reported within 1e-4."""
    truth = true_logprobs(engine.folder, prompt + completion.tokens)
    lines = truth[len(prompt) - 1 : -1]
    assert completion.tokens == lines.argmax(-1).tolist() != []
    np.testing.assert_allclose(completion.logprobs, lines.max(-1), rtol=0, atol=1e-4)
    for line, top in zip(lines, completion.top_logprobs, strict=True):
        np.testing.assert_allclose(list(top.values()), line[list(top)], rtol=0, atol=1e-4)
        np.testing.assert_allclose(list(top.values()), np.sort(line)[::-1][: len(top)], rtol=0, atol=1e-4)
    if completion.prompt_logprobs is not None:
        wanted = truth[np.arange(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose(completion.prompt_logprobs, wanted, rtol=0, atol=1e-4)


def run_exact(engine, prompt, new=4, **options):
    completion = engine.complete(prompt, max_new_tokens=new, **EXACT | options)
    assert len(completion.tokens) == new
    assert_exact(engine, prompt, completion)
    return completion


def script(engine, position, tokens):
    """Make a FakeWorker prefer these tokens from that position on."""
    loop_of(engine).worker.script = dict(enumerate(tokens, position))
