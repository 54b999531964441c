"""What must not grow: logits, snapshots, what a closed engine holds, and the host's work and memory per step."""

import asyncio
import gc
import json
import multiprocessing
import sys
import threading
import tracemalloc
import weakref
from contextlib import nullcontext

import pytest
import torch

from qwlab import Config, plan
from qwlab.engine import trace
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.lab.tiny import make_tiny
from qwlab.ops import TORCH
from qwlab.step import MAX_PROMPT_ROWS, MAX_ROW_SNAPSHOTS, SCORE_SLICE
from qwlab.worker.inputs import flatten
from tests.support.engines import GREEDY, HYBRID, MINIATURE, PLAIN, ids, loop_of, pretend_graphs, user
from tests.support.fake import FakeWorker, IdleWorker


def test_logits_exist_for_one_row_or_one_slice(start, tmp_path):
    folder = make_tiny(tmp_path, PLAIN, max_position_embeddings=4096, num_hidden_layers=1)
    engine, rows = start(folder, max_num_batched_tokens=2048), []
    logits = engine.model.logits
    engine.model.logits = lambda h, *rest: rows.append(len(h)) or logits(h, *rest)
    engine.complete(ids(2048), max_new_tokens=1)
    assert rows == [1]
    assert len(engine.score(ids(2048))) == 2047 == sum(rows[1:])
    assert max(rows) == SCORE_SLICE


@pytest.mark.kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU, through Triton's interpreter")
def test_warming_up_reaches_every_kernel_that_requests_do(start, monkeypatch):
    """Start-up measures its memory after the warm-up, so a kernel that came later would be outside the budget."""
    interpreter, launched = pytest.importorskip("triton.runtime.interpreter"), set()

    def note(kernel, *arguments, grid, warmup, **options):
        launched.add((kernel.fn.__name__, *sorted((name, value) for name, value in options.items() if name.isupper())))

    def with_the_twins_result(name, op, *arguments, **options):
        op(*arguments, **options)
        return getattr(TORCH, name)(*arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", note)
    engine = start(MINIATURE, kernels="triton", speculation="mtp", max_num_seqs=5, max_num_batched_tokens=96)
    worker = loop_of(engine).worker
    worker.ops = worker.ops.wrapped(with_the_twins_result)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "on_gpu", True)
        patch.setattr(worker.model.comm, "capturable", False)
        for context in ("_running", "_in_workspace"):
            patch.setattr(worker, context, lambda **_: nullcontext())
        worker.warm_up()
    warmed, replayed = launched.copy(), pretend_graphs(engine)

    launched.clear()
    engine.runtime.drafting = "always"
    items = [{"prompt": ids(length, length), "max_new_tokens": 2 + length % 7} for length in (1, 2, 17, 65, 130)]
    engine.batch(items, temperature=1, seed=0, top_k=5, presence_penalty=1, logprobs=3, progress=False)
    engine.complete(ids(17), max_new_tokens=6, prompt_logprobs=True, **GREEDY)
    assert any(shape.width > 1 for shape in replayed) and not all(step.graphed for step in engine.trace.steps)
    assert len({name for name, *_ in launched}) >= 15
    assert launched <= warmed


@pytest.mark.parametrize(("model", "steps"), [(PLAIN, 1), (HYBRID, 2)])
def test_short_prompts_start_together_within_the_chunks_that_are_planned_for(start, model, steps):
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "max_snapshots": 256, "num_gpu_blocks": 1024}
    engine, chunks = start(model, worker=FakeWorker, **sizes), []
    worker = loop_of(engine).worker
    worker.submit = lambda step, _: chunks.append(flatten(step.rows).shape.chunks) or FakeWorker.submit(worker, step)
    engine.batch([ids(20, seed) for seed in range(256)], max_new_tokens=1, progress=False)
    assert len(chunks) == steps and max(chunks) <= MAX_PROMPT_ROWS * (1 + MAX_ROW_SNAPSHOTS)


def test_snapshots_stay_within_their_bytes(start, overlap):
    engine = start(max_num_seqs=1, max_snapshots=3)
    pools, held = loop_of(engine).worker.pools, []
    each = pools.slots.states[:, 0].nbytes + pools.slots.rings[:, 0].nbytes
    for seed in range(50):
        engine.complete(ids(18, seed), max_new_tokens=1)
        held.append(engine.memory().devices[0].snapshot_bytes)
    assert held == [each, 2 * each] + [3 * each] * 48
    assert engine.memory().devices[0].parts["state"] == pools.slots.states.nbytes + pools.slots.rings.nbytes == 4 * each
    assert [engine.complete(ids(18, seed), max_new_tokens=1).cached_tokens for seed in (49, 0)] == [16, 0]


def test_a_tight_budget_gets_only_the_snapshots_that_it_has_bytes_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"]))
    config = Config(model_path=str(tmp_path), device="cuda", max_num_seqs=1, speculation="off", env_file=False)
    each, counts = 30 * (32 * 128 * 128 * 4 + 4 * 8192 * 2), set()  # 60 MiB of fp32 state, and the rings
    for half_gib in range(48, 72):
        planned = plan(config.replace(max_gpu_memory_gb=half_gib / 2))
        if planned.fits:
            assert planned.parts["state"] == planned.slots * each
            assert planned.total_bytes <= planned.budget_bytes
            counts.add(planned.slots - planned.seats)
    assert min(counts) < 3 < max(counts)


def test_loading_leaves_no_thread_behind(start, monkeypatch):
    engine = start()
    engine.close()
    monkeypatch.setattr("tqdm.tqdm.monitor", None)  # as in a process that has shown no bar yet
    threads = set(threading.enumerate())
    engine.initialize().close()
    assert set(threading.enumerate()) <= threads


def test_closing_frees_everything_while_results_are_kept(start, overlap):
    engine, kept = start(), []
    threads, children = set(threading.enumerate()), set(multiprocessing.active_children())

    async def pull(stream):
        return await anext(stream)

    gc.disable()  # a cycle would keep the memory until the collector happened to run
    try:
        for _ in range(3):
            worker = loop_of(engine.initialize()).worker
            alive = [*map(weakref.ref, [*engine.model.buffers(), *worker.pools.pages, *worker.pools.slots])]
            stream = engine.stream(ids(20), **GREEDY)
            kept += [stream, asyncio.run(pull(stream)), engine.chat([user("Hi")], session_id=1, max_new_tokens=2)]
            kept += [engine.score(ids(9)), engine.status(), engine.memory(), engine.trace]
            engine.close()
            assert not any(reference() is not None for reference in alive)
            assert set(threading.enumerate()) <= threads and set(multiprocessing.active_children()) <= children
    finally:
        gc.enable()


def cost(step, count):
    """Lines of Python run, and the most bytes allocated at once, which shows a copy that one line makes."""
    lines = 0

    def tracer(*_):
        nonlocal lines
        lines += 1
        return tracer

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(tracer)
    try:
        for _ in range(count):
            step()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(before)
        tracemalloc.stop()


def assert_flat(small, large):
    for few, many in zip(small, large, strict=True):
        assert many <= 1.2 * few


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("long"), HYBRID, max_position_embeddings=210_000)


@pytest.mark.parametrize("reading", [True, False])
def test_a_step_costs_the_same_at_20_000_and_200_000_tokens(start, long_model, overlap, reading):
    def cost_at(length):
        engine = start(long_model, worker=IdleWorker, max_num_batched_tokens=512)
        with engine.stream(ids(length + 4096 * reading), **GREEDY) as stream:
            loop, cache = loop_of(engine), stream._run.sequence.cache
            while cache.length < length + 2 * (not reading):
                loop.step()
            # Python's lists move as they grow, once in thousands of steps. The cheaper window has no such move.
            windows = [cost(loop.step, 2) if reading else cost(stream.__next__, 32) for _ in range(3)]
            return [min(each) for each in zip(*windows, strict=True)]

    assert_flat(cost_at(20_000), cost_at(200_000))


def test_a_step_costs_the_same_with_1_000_and_10_000_prompts_queued(start, overlap):
    def cost_with(queued):
        engine = start(worker=IdleWorker, max_num_seqs=16)
        loop, costs = loop_of(engine), []
        step = loop.step

        def measure():
            loop.step = step
            assert engine.status().waiting == queued
            costs.append(cost(step, 40))
            assert queued - 16 * 11 < engine.status().waiting < queued - 16 * 5  # runs ended, and others were admitted
            raise InterruptedError

        loop.step = measure
        with pytest.raises(InterruptedError):
            engine.batch([[n % 256, n // 256] for n in range(queued)], max_new_tokens=4, **GREEDY)
        return costs[0]

    assert_flat(cost_with(1000), cost_with(10_000))


def test_the_trace_is_bounded_and_reports_become_frames(start, monkeypatch):
    monkeypatch.setattr(trace, "KEPT", 10)
    engine = start(worker=IdleWorker)
    timings = engine.complete(ids(9), max_new_tokens=30, **GREEDY).timings
    assert (len(engine.trace.to_frame()), engine.trace.count("step")) == (10, 30)
    assert 0 <= timings.queued_s < timings.first_token_s < timings.total_s and timings.tokens_per_s > 0
    assert engine.status().to_frame()["state"].tolist() == ["ready"]
    assert engine.memory().to_frame()["bytes"].sum() == engine.memory().total_bytes
    assert all("<table" in report._repr_html_() for report in (engine.status(), engine.memory(), engine.trace))
