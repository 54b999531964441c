"""A GPU's ways with many requests, tried on a CPU: graphs for mixed steps, deferred updates, and fair steps."""

import random
import re

import pytest

from qwlab import Config, Probe, memory
from qwlab.engine import scheduler
from qwlab.lab.ranks import plan_preset
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.worker import deferred
from qwlab.worker.settle import plan_ahead
from tests.support.engines import (
    EXACT,
    GREEDY,
    HYBRID,
    MINIATURE,
    assert_exact,
    assert_greedy,
    ids,
    loop_of,
    planning_for_a_gpu,
    pretend_graphs,
)
from tests.support.fake import FakeWorker

HEADLINE = "Qwen3.5-35B-A3B-GPTQ-Int4"


@pytest.fixture
def start_roomy(start, monkeypatch):
    """Three rows are a large batch here. Returns the engine and the graphs that it replays."""
    monkeypatch.setattr(deferred, "DEFERRING_ROWS", 3)

    def start_roomy(model=HYBRID, **settings):
        with planning_for_a_gpu():
            engine = start(model, **{"max_num_seqs": 32, "num_gpu_blocks": 200, "max_sequence_length": 900} | settings)
        return engine, pretend_graphs(engine)

    return start_roomy


def test_requests_that_come_and_go_run_in_graphs_and_equal_transformers(start_roomy, family, overlap):
    (engine, replayed), draw, streams = start_roomy(family), random.Random(0), []
    for index, length in enumerate([9, 1, 70, 33, 1, 130, 17, 70]):
        prompt = ids(length, index % 5)  # the last shares the third's prefix
        streams.append((prompt, engine.stream(prompt, max_new_tokens=draw.choice([3, 21, 40]), **EXACT)))
        if index % 3:
            next(streams[-1][1])
    for prompt, stream in streams:
        list(stream)
        assert_exact(engine, prompt, stream.completion)
    assert all(step.graphed for step in engine.trace.steps)
    assert any(shape.decodes and shape.prefills for shape in replayed)
    assert engine.runtime.plan.defers == (family == HYBRID)


def test_forks_probes_sessions_and_preemption_see_the_true_state(start_roomy, overlap):
    (engine, _), prompts = start_roomy(num_gpu_blocks=14, max_sequence_length=100), [ids(20, n) for n in range(4)]
    sequences = [engine.create_sequence(prompt) for prompt in prompts]
    streams = [engine.generate(sequence, 45, **GREEDY) for sequence in sequences]
    early = list(zip(*(zip(range(5), stream, strict=False) for stream in streams), strict=True))
    heads = [[token for _, token in each] for each in zip(*early, strict=True)]
    assert loop_of(engine).worker._deferred._steps
    fork = engine.fork(sequences[0])
    assert_greedy(engine, prompts[0] + heads[0], list(engine.generate(fork, 4, **GREEDY)))
    streams[1].close()
    streams[1] = engine.generate(sequences[1], 40, **GREEDY)
    probe = {"max_new_tokens": 9, "probes": Probe("state", positions=[25, 27]), **GREEDY}
    among = engine.complete(ids(20, 9), **probe).probes["state"].values
    for prompt, head, stream in zip(prompts, heads, streams, strict=True):
        assert_greedy(engine, prompt, head + list(stream))
    assert engine.trace.count("preempt")
    assert among == pytest.approx(engine.complete(ids(20, 9), **probe).probes["state"].values, rel=1e-4)


def test_drafts_go_on_from_a_batch_that_deferred_and_from_mixed_steps(start_roomy, overlap):
    engine, _ = start_roomy(MINIATURE, speculation="mtp")
    engine.runtime.drafting = "always"
    items = [{"prompt": ids(5 + n, n), "max_new_tokens": 4 if n > 1 else 20} for n in range(10)]
    for item, reply in zip(items, engine.batch(items, progress=False, **GREEDY), strict=True):
        assert_greedy(engine, item["prompt"], reply.tokens)
    assert any(step.drafts for step in engine.trace.steps)


def test_a_long_prompt_has_large_steps_alone_and_leaves_room_for_others(start_roomy, monkeypatch):
    monkeypatch.setattr(scheduler, "MIXED_PREFILL_TOKENS", 64)
    engine, _ = start_roomy(max_num_batched_tokens=128, prefix_cache=False)
    engine.complete(ids(600), max_new_tokens=1)
    assert [step.prompt_tokens for step in engine.trace.steps] == [128] * 4 + [88]
    engine.trace.clear()
    items = [{"prompt": ids(600), "max_new_tokens": 2}, {"prompt": ids(9, 1), "max_new_tokens": 30}]
    book, chat = engine.batch(items, progress=False, **GREEDY)
    assert [step.prompt_tokens for step in engine.trace.steps][:6] == [128, 9, 64, 0, 64, 0]
    assert chat.timings.first_token_s < book.timings.first_token_s
    assert_greedy(engine, ids(600), book.tokens)


def test_the_plan_spends_on_speed_only_what_the_length_leaves():
    roomy = plan_preset(HEADLINE, max_gpu_memory_gb=56, max_num_seqs=256, max_sequence_length=252_000)
    assert roomy.defers and roomy.mixed_graphs[-1] == 2304
    for limit in (26, 28):
        tight = plan_preset(HEADLINE, max_gpu_memory_gb=limit)
        assert not tight.defers and not tight.mixed_graphs and tight.graph_tokens == 1024


@pytest.mark.parametrize("free_gib", [26, 32, 47, 79])
def test_the_advice_on_seats_fits_the_card_at_the_same_length(free_gib):
    config, metadata = Config(env_file=False, device="cuda", speculation="off"), preset_metadata(HEADLINE, None)
    plan = plan_ahead(config, metadata, 1, free_gib << 30)
    advice = memory.advice_on_seats(plan, config)
    assert bool(advice) == (free_gib > 26)
    if advice:
        seats = int(re.search(r"MAX_NUM_SEQS=(\d+)", advice)[1])
        more = plan_ahead(config.replace(max_num_seqs=seats), metadata, 1, free_gib << 30)
        assert more.fits and more.max_sequence_length == plan.max_sequence_length
        assert memory.advice_on_seats(more, config.replace(max_num_seqs=seats)) is None


def test_a_queue_for_seats_brings_that_advice_once(start, caplog):
    engine = start(max_num_seqs=2)
    loop_of(engine).scheduler._advice = "MAX_NUM_SEQS=9 would"
    engine.batch([ids(5, n) for n in range(2)], max_new_tokens=2, progress=False)
    assert "MAX_NUM_SEQS" not in caplog.text
    for _ in range(2):
        engine.batch([ids(5, n) for n in range(6)], max_new_tokens=2, progress=False)
    assert caplog.text.count("4 requests are waiting for a seat. MAX_NUM_SEQS=9 would") == 1


def test_a_short_prompt_passes_long_ones_which_still_share_their_book(start, family, overlap):
    engine, book = start(family, worker=FakeWorker, max_num_batched_tokens=128), ids(1500)
    first, second, short = engine.batch([[*book, 1], [*book, 2], ids(9, 1)], max_new_tokens=3, progress=False, **GREEDY)
    assert short.timings.total_s < first.timings.first_token_s and second.cached_tokens > 1200
