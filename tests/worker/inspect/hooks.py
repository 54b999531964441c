"""What probes should read, from hooks on transformers' model."""

import math
import sys
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch

from qwlab.lab.tiny import reference_model

MOE = "qwen3_5_moe"


@cache
def model_of(folder):
    model = reference_model(folder)
    model.set_attn_implementation("eager")
    return model


def hooked(folder, tokens, vectors=None, masks=None):
    """One uncached pass: {kind: {layer: [tokens, ...]}}, and the log-probabilities."""
    model, seen = model_of(folder), {kind: {} for kind in ("hidden", "routing", "experts", "attention", "rule")}

    def block(layer, module, inputs, h):
        h = h + torch.tensor((vectors or {}).get(layer, 0.0))
        seen["hidden"][layer] = h[0]
        return h

    def router(layer, module, inputs, output):
        logits, shares, ids = output
        if layer in (masks or {}):
            shares, ids = logits.index_fill(1, torch.tensor(masks[layer]), -math.inf).softmax(-1).topk(ids.shape[1])
            shares = shares / shares.sum(-1, keepdim=True) if getattr(module, "norm_topk_prob", True) else shares
        seen["routing"][layer], seen["experts"][layer] = shares, ids
        return logits, shares, ids

    def attention(layer, module, inputs, output):
        seen["attention"][layer] = output[1][0].transpose(0, 1)

    source = sys.modules[type(model).__module__]
    rule = getattr(source, "torch_chunk_gated_delta_rule", None)

    def noting_rule(q, k, v, g, beta, **options):
        def state_after(position):
            pieces = (t[:, : position + 1] for t in (q, k, v, g, beta))
            return rule(*pieces, output_final_state=True, use_qk_l2norm_in_kernel=True)[1][0]

        seen["rule"][len(seen["hidden"])] = g[0], state_after
        return rule(q, k, v, g, beta, **options)

    with ExitStack() as stack, torch.no_grad():
        if rule:
            stack.enter_context(patch.object(source, "torch_chunk_gated_delta_rule", noting_rule))
        for layer, each in enumerate(model.model.layers):
            parts = (
                (each, block),
                (getattr(each.mlp, "gate", None), router),
                (getattr(each, "self_attn", None), attention),
            )
            for module, hook in parts:
                if module is not None:
                    stack.enter_context(module.register_forward_hook(partial(hook, layer)))
        return seen, model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1).numpy()


def expected(folder, seen, reading, layer):
    """Values and ids at the reading's positions."""
    at, model = reading.positions, model_of(folder)
    if reading.kind == "lens":
        logprobs = model.lm_head(model.model.norm(seen["hidden"][layer][at])).log_softmax(-1)
        return logprobs.topk(reading.values.shape[-1])
    if reading.kind == "attention":
        bins = seen["attention"][layer][at].tensor_split(reading.edges[1:], -1)
        return torch.stack([weights.sum(-1) for weights in bins], -1), None
    if reading.kind == "decay":
        return seen["rule"][layer][0][at].exp(), None
    if reading.kind == "state":
        return torch.stack([seen["rule"][layer][1](position).norm(dim=(1, 2)) for position in at]), None
    return seen[reading.kind][layer][at], seen["experts"][layer][at] if reading.kind == "routing" else None


def assert_true(engine, prompt, reply, **edits):
    """The greedy tokens, and every reading within 1e-4."""
    tokens = prompt + reply.tokens
    seen, logprobs = hooked(engine.folder, tokens, **edits)
    assert reply.tokens == logprobs[len(prompt) - 1 : -1].argmax(-1).tolist()
    for reading in (reply.probes or {}).values():
        assert reading.tokens == [tokens[position] for position in reading.positions] != []
        for index, layer in enumerate(reading.layers):
            values, ids = expected(engine.folder, seen, reading, layer)
            np.testing.assert_allclose(reading.values[:, index], values, rtol=1e-4, atol=1e-4, err_msg=reading.kind)
            if ids is not None:
                np.testing.assert_array_equal(reading.ids[:, index], ids)
