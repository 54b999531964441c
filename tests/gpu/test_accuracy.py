"""The bf16 kernels against transformers in fp32, with transformers' own bf16 as the yardstick."""

import random

import numpy as np
import torch

from qwlab import Config, InferenceEngine
from qwlab.lab.tiny import reference_model
from qwlab.worker.device import release_memory

PROMPT, NEW = 1200, 400


def logprobs_of(model, tokens):
    ids = torch.tensor(tokens, device="cuda")
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):  # cuDNN would convolve fp32 in tf32
        logits = model(ids[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, ids[1:, None])[:, 0].cpu().numpy()


def test_eight_layers_are_no_further_from_fp32_than_twice_transformers_bf16(eight_layers):
    draw, paths = random.Random(0), {}
    options = {"max_new_tokens": NEW, "temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "logprobs": 0}
    with InferenceEngine(Config(model_path=str(eight_layers), prefix_cache=False, env_file=False)) as engine:
        assert engine.status().kernels == "triton"
        for rows in (1, 3, 8, 40):  # each takes different kernels
            prompts = [draw.choices(range(248_000), k=PROMPT if row == 0 else 90) for row in range(rows)]
            reply = engine.batch(prompts, progress=False, seed=rows, **options)[0]
            paths[f"decoding {rows}"] = prompts[0] + reply.tokens, np.array(reply.logprobs)
            assert engine.trace.steps[-1].graphed
        tokens = paths["decoding 1"][0]
        paths["prefill"] = tokens, engine.score(tokens)

    model = reference_model(eight_layers, torch.float32, "cuda")
    exact = {name: logprobs_of(model, tokens) for name, (tokens, _) in paths.items()}
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    distances = {}
    for name, (tokens, ours) in paths.items():
        truth, theirs = exact[name][-len(ours) :], logprobs_of(model, tokens)[-len(ours) :]
        distances[name] = tuple(float(np.abs(values - truth).mean()) for values in (ours, theirs))
    del model, parameter
    release_memory()
    print("Mean distance of log-probabilities from fp32 (qwlab, transformers in bf16):", distances)
    assert all(ours <= 2 * theirs for ours, theirs in distances.values())
