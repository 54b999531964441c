"""Whether a reply could have come from an engine, where rounding rules out comparing tokens."""

import numpy as np

SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "logprobs": 0}


def divergence(engine, prompt, reply):
    """An estimate of KL from the distributions that `reply` was drawn from, with SAMPLED, to those of `engine`."""
    log_ratio = engine.score(prompt + reply.tokens)[-len(reply.tokens) :] - np.array(reply.logprobs)
    return (np.expm1(log_ratio) - log_ratio).mean()
