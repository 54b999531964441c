"""Memory limits as the driver sees them, and very long sequences. Run with -s to see the figures."""

import os
import random
import signal
import threading
import time
from statistics import fmean

import pytest

import qwlab
from qwlab import Config

from .agreement import SAMPLED, divergence
from .watch import ids, limited

GREEDY = {"temperature": 0, "ignore_eos": True}


def test_249_000_tokens_and_an_overfull_pool_under_48_gib(full_size):
    with limited(full_size, 48, block_size=16, num_gpu_blocks=120_000, max_sequence_length=250_000) as engine:
        sequence = engine.create_sequence(ids(249_000, 0))
        assert len(list(engine.generate(sequence, 100, **GREEDY))) == 100
        engine.extend(sequence, ids(500, 1))
        assert len(list(engine.generate(sequence, 100, **GREEDY))) == 100

        pool, draw, items = engine.memory().devices[0].pages * 16, random.Random(2), []
        while sum(len(item["prompt"]) for item in items) < 1.15 * pool:
            prompt = ids(draw.choice([40, 700, 9000, 20_000, 30_000]), len(items) + 10)
            items.append({"prompt": prompt, "max_new_tokens": draw.choice([30, 700, 900, 900]), "logprobs": 5})
        items[3] |= {"prompt_logprobs": True, "presence_penalty": 1.5}
        replies = engine.batch(items, progress=False, ignore_eos=True)
        assert [len(reply.tokens) for reply in replies] == [item["max_new_tokens"] for item in items]
        print(f"{len(items)} prompts on a pool of {pool:,} tokens: {engine.trace.headline()}")
        assert engine.trace.count("high_watermark") and engine.trace.count("evict")


def test_a_full_step_of_short_prompts_under_48_gib(full_size):
    prompts = [ids(32, seed) for seed in range(256)]
    with limited(full_size, 48, max_sequence_length=4096, max_num_seqs=256, prefix_cache=False) as engine:
        items = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
        replies = engine.batch(items, max_new_tokens=8, progress=False, **SAMPLED)[::8]
        assert max(step.prompt_tokens for step in engine.trace.steps) == 256 * 32
        own, control = (
            fmean(divergence(engine, *pair) for pair in zip(each, replies, strict=True))
            for each in (prompts[::8], prompts[1::8])
        )
        print(f"KL of the crowd's replies from each alone: {own:.5f}; after another prompt: {control:.5f}")
    assert own < control / 10


def test_200_000_tokens_under_32_gib(full_size):
    document = ids(200_000, 3)
    with limited(full_size, 32, max_sequence_length=201_000) as engine:
        sent = []
        threading.Timer(2, lambda: (sent.append(time.perf_counter()), os.kill(os.getpid(), signal.SIGINT))).start()
        with pytest.raises(KeyboardInterrupt):
            engine.complete(ids(200_000, 4), max_new_tokens=1)
        print(f"Ctrl-C took {time.perf_counter() - sent[0]:.3f} s.")

        first = document + ids(30, 5)
        reply = engine.complete(first, max_new_tokens=512, seed=0, **SAMPLED)
        print(f"Its longest wait would be a step: {max(step.step_ms for step in engine.trace.steps):.0f} ms.")
        started = time.perf_counter()
        second = engine.complete(document + ids(30, 6), max_new_tokens=1)
        print(f"Second question: {time.perf_counter() - started:.3f} s, {second.cached_tokens:,} tokens reused.")
        assert second.cached_tokens > 195_000

        own, control = (divergence(engine, before, reply) for before in (first, ids(20_000, 8)))
        print(f"KL of decoding from a cold prefill: {own:.5f}; after another document: {control:.5f}")
    assert own < 0.002 < control


def test_the_longest_sequence_that_the_plan_promises_for_24_gib(full_size):
    longest = qwlab.plan(Config(model_path=str(full_size), max_gpu_memory_gb=24, env_file=False)).longest_possible
    print(f"Longest under 24 GiB: {longest:,}")
    with limited(full_size, 24, max_sequence_length=longest) as engine:
        assert len(engine.complete(ids(longest - 20, 7), max_new_tokens=20, **GREEDY).tokens) == 20
