"""With BATCH_INVARIANT, the full-size model gives a request the same bits whatever else runs."""

import random

from qwlab import Config, InferenceEngine
from qwlab.lab.bench import parse_case, time_case

OPTIONS = {"max_new_tokens": 12, "ignore_eos": True, "logprobs": 3, "temperature": 1.0, "top_k": 20, "seed": 1}


def bits(reply):
    return reply.tokens, reply.logprobs, reply.top_logprobs


def test_the_same_bits_in_batches_of_1_7_32_and_200_and_from_the_cache(full_size):
    draw = random.Random(0)
    lengths = [1, 64, 65, 129, 2500, 9000, *(draw.randrange(2, 400) for _ in range(194))]
    prompts = [draw.choices(range(1000, 100_000), k=length) for length in lengths]
    settings = {"max_num_seqs": 200, "max_sequence_length": 16_384, "max_gpu_memory_gb": 56, "batch_invariant": True}

    def run(order, size):
        replies = {}
        for first in range(0, len(order), size):
            some = order[first : first + size]
            replies |= zip(some, engine.batch([prompts[n] for n in some], progress=False, **OPTIONS), strict=True)
        return [replies[n] for n in range(64)]

    def differing(replies):
        return [n for n in range(64) if bits(replies[n]) != bits(alone[n])]

    with InferenceEngine(Config(model_path=str(full_size), env_file=False, **settings)) as engine:
        alone, wrong = run(list(range(64)), 1), {}
        for size in (7, 32, 200):
            engine.clear_cache()
            wrong[size] = differing(run(draw.sample(range(max(size, 64)), max(size, 64)), size))
        largest = max(step.rows for step in engine.trace.steps)
        cached = run(list(range(64)), 64)
        wrong["cached"] = differing(cached)
        for case in ("1x1024+256", "32x1024+256"):
            print(time_case(engine, parse_case(case), 1))
    assert wrong == {7: [], 32: [], 200: [], "cached": []}
    assert largest > 150 and sum(reply.cached_tokens for reply in cached) > 9000
