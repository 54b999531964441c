"""Time an eval and a patching sweep, on random ids and with nothing cached.

python data/benchmarks/experiments.py MODEL [MAX_NUM_SEQS ...]

Each is run once to warm up and then five times. With no number, the seats are what the memory plan chooses.
"""

import random
import statistics
import sys
import time
from functools import partial

from qwlab import Config, InferenceEngine
from qwlab.lab.inside import sweep_patching
from qwlab.lab.stored import Conditions

REPEATS = 5


def draw(engine, count):
    return random.choices(range(engine.runtime.spec.vocab_size), k=count)


def exam(engine, choice_tokens):
    """64 questions of 32 tokens, with 4 choices each, behind 2,000 shared tokens."""
    shared = draw(engine, 2000)
    questions = [draw(engine, 32) for _ in range(64)]
    pairs = [(shared + question, draw(engine, choice_tokens)) for question in questions for _ in range(4)]
    return partial(engine.loglikelihood, pairs, progress=False)


def sweep(engine, first):
    """Every layer at 16 positions, of two prompts of 32 tokens that differ throughout."""
    return partial(sweep_patching, engine, draw(engine, 32), draw(engine, 32), positions=slice(first, first + 16))


def measure(name, engine, make):
    seconds = []
    for _ in range(1 + REPEATS):
        work = make(engine)
        engine.clear_cache()
        before, started = engine.trace.count("step"), time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    steps = list(engine.trace.steps)[before - engine.trace.count("step") :]
    first, *others = seconds
    print(
        f"{name}: {statistics.median(others):.3f} s ({min(others):.3f} to {max(others):.3f}; the first {first:.3f}). "
        f"{len(steps)} steps read {sum(step.prompt_tokens for step in steps):,} tokens, "
        f"and took {sum(step.step_ms for step in steps) / 1000:.3f} s.",
        flush=True,
    )


def main(model, *seats):
    random.seed(0)
    for count in seats or ["auto"]:
        settings = {} if count == "auto" else {"max_num_seqs": int(count)}
        with InferenceEngine(Config(model_path=model, env_file=False, **settings)) as engine:
            plan, layers = engine.runtime.plan, len(engine.runtime.spec.blocks)
            print(f"{Conditions.of(engine).line}: {plan.seats} seats, {plan.slots} slots, {plan.step_tokens} a step.")
            measure("64 x 4 choices of 1 token", engine, partial(exam, choice_tokens=1))
            measure("64 x 4 choices of 4 tokens", engine, partial(exam, choice_tokens=4))
            measure(f"{layers} layers x the first 16 positions", engine, partial(sweep, first=0))
            measure(f"{layers} layers x the last 16 positions", engine, partial(sweep, first=16))


if __name__ == "__main__":
    main(*sys.argv[1:])
