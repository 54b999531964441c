"""A rank-16 adapter on every module of the full-size model: graphs and kernels against plain torch."""

import random

import numpy as np

from qwlab import Config, InferenceEngine
from qwlab.lab import random_adapter
from qwlab.lab.inside.runs import run_all
from qwlab.lab.random_adapter import write_random_adapter

from . import agreement

PROMPT, NEW = 32, 160
SAMPLED = agreement.SAMPLED | {"max_new_tokens": NEW}
# Few shapes, so that there are few kernels to compile.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 768, "max_sequence_length": 1024, "speculation": "off"}


def small_engine(folder, **changes):
    return InferenceEngine(Config(model_path=str(folder), prefix_cache=False, env_file=False, **SMALL, **changes))


def scores(engine, items):
    """The log-probabilities of each prompt's last NEW tokens."""
    read = run_all(engine, items, prompt_logprobs=True)
    return np.array([each.prompt_logprobs[-NEW:] for each in read])


def compare(engine, folder):
    """Mean distances of log-probabilities from plain torch's. Returns the steps that the replies took."""
    prompt = random.Random(0).choices(range(engine.model.spec.vocab_size), k=PROMPT)
    engine.add_adapter("random", write_random_adapter(folder, engine.folder))
    engine.trace.clear()
    replies = {
        name: engine.complete(prompt, adapter=adapter, seed=1, **SAMPLED)
        for name, adapter in (("base", None), ("adapter", "random"))
    }
    steps = list(engine.trace.steps)
    items = [{"prompt": prompt, "adapter": adapter} for adapter in (None, "random")]
    replies["base, mixed"], replies["adapter, mixed"] = engine.batch(items, seed=2, progress=False, **SAMPLED)

    def distance(logprobs, reply):
        return float(np.abs(logprobs[-NEW:] - reply.logprobs).mean())

    items = [
        {"prompt": prompt + reply.tokens, "adapter": "random" if "adapter" in name else None}
        for name, reply in replies.items()
    ]
    with engine.eager(kernels=False):  # in one step, since each takes seconds
        plain = scores(engine, items)
    found = {name: distance(each, replies[name]) for name, each in zip(replies, plain, strict=True)}
    effect = distance(engine.score(prompt + replies["adapter"].tokens), replies["adapter"])
    size = engine.memory().devices[0].parts["adapters"] / 2**20
    print(f"\nFrom plain torch: {found}. The adapter from the base model: {effect:.3f}. Banks: {size:.0f} MiB.")
    assert max(found.values()) <= 2 * max(found["base"], found["base, mixed"])
    assert effect > 3 * max(found.values())
    return steps


def test_graphs_with_an_adapter_are_as_near_to_plain_torch_as_those_without(full_size, tmp_path):
    with small_engine(full_size) as engine:
        graphs = engine.status().graphs
        assert all(step.graphed for step in compare(engine, tmp_path))
        assert engine.status().kernels == "triton" and engine.status().graphs > graphs
        engine.remove_adapter("random")
        assert engine.status().graphs == graphs


def test_with_a_strong_adapter_the_kernels_are_as_near_to_fp32_as_plain_torch_is(full_size, tmp_path, monkeypatch):
    """Such an adapter makes the model amplify rounding, so the base model's distances are no yardstick."""
    monkeypatch.setattr(random_adapter, "shrinkage", lambda *_: 1)
    folder, draw = write_random_adapter(tmp_path, full_size), random.Random(1)
    with small_engine(full_size, dtype="bfloat16") as engine:
        engine.add_adapter("strong", folder)
        prompts = [draw.choices(range(engine.model.spec.vocab_size), k=PROMPT) for _ in range(4)]
        items = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
        replies = engine.batch(items, adapter="strong", progress=False, **SAMPLED)
        texts = [{"prompt": ids + each.tokens, "adapter": "strong"} for ids, each in zip(prompts, replies, strict=True)]
        found = {"decoding": np.array([reply.logprobs for reply in replies]), "prefill": scores(engine, texts)}
        with engine.eager(kernels=False):
            found["plain torch"] = scores(engine, texts)
    with small_engine(full_size, dtype="float32") as engine:
        engine.add_adapter("strong", folder)
        exact = scores(engine, texts)
    distances = {name: float(np.abs(values - exact).mean()) for name, values in found.items()}
    print(f"\nFrom fp32, with a strong adapter: {distances}")
    assert max(distances.values()) <= 1.25 * distances["plain torch"]
