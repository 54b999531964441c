"""What probes should read, from hooks on transformers' model."""

import math
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import numpy as np
import torch

from qwlab.lab.tiny import reference_model

MOE = "qwen3_5_moe"
ENCODER, BIAS = (torch.randn(size, generator=torch.Generator().manual_seed(0)) / 10 for size in ((50, 128), (50,)))


@cache
def model_of(folder):
    model = reference_model(folder)
    model.set_attn_implementation("eager")
    return model


def hooked(folder, tokens, vectors=None, masks=None, edits=()):
    """One uncached pass: {kind: {layer: [tokens, ...]}}, and the log-probabilities.

    Each of `edits` is (kind, layers, positions, change). `change(x, layer, position)` gives the new value there.
    """
    model, seen = model_of(folder), defaultdict(dict)

    def changed(kind, layer, position, x):
        for site, layers, positions, change in edits:
            if site == kind and layer in layers and position in positions:
                x = torch.as_tensor(change(x.clone(), layer, position), dtype=torch.float32).expand_as(x)
        return x

    def tap(kind, layer, x):
        if edits:
            x = torch.stack([changed(kind, layer, position, line) for position, line in enumerate(x)])
        seen[kind][layer] = x
        return x

    def block(layer, module, inputs, h):
        return tap("hidden", layer, h[0] + torch.tensor((vectors or {}).get(layer, 0.0)))[None]

    def part(kind, layer, module, inputs, output):
        if isinstance(output, tuple):
            return tap(kind, layer, output[0][0])[None], *output[1:]
        return tap(kind, layer, output[0])[None]

    def heads(layer, size, module, inputs):
        return tap("heads", layer, inputs[0].view(len(tokens), -1, size)).view_as(inputs[0])

    def router(layer, module, inputs, output):
        logits, shares, ids = output
        masked = torch.tensor((masks or {}).get(layer, []), dtype=torch.long)
        if (logits := tap("router", layer, logits.index_fill(1, masked, -math.inf))).isinf().any():
            shares, ids = logits.softmax(-1).topk(ids.shape[1])
            shares = shares / shares.sum(-1, keepdim=True) if getattr(module, "norm_topk_prob", True) else shares
        seen["routing"][layer], seen["experts"][layer] = shares, ids
        return logits, shares, ids

    def attention(layer, module, inputs, output):
        seen["attention"][layer] = output[1][0].transpose(0, 1)

    source = sys.modules[type(model).__module__]
    rule = getattr(source, "torch_chunk_gated_delta_rule", None)

    def noting_rule(q, k, v, g, beta, **options):
        layer = len(seen["hidden"])
        written = {at for kind, layers, where, _ in edits if kind == "recurrent" and layer in layers for at in where}

        def up_to(last):
            """The rule is run in pieces, each from the edited state that the one before it left."""
            outputs, state, first = [], None, 0
            for at in sorted({last} | {at for at in written if at < last}):
                pieces = (t[:, first : at + 1] for t in (q, k, v, g, beta))
                out, state = rule(*pieces, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)
                outputs, state, first = [*outputs, out], changed("recurrent", layer, at, state[0])[None], at + 1
            return torch.cat(outputs, 1), state[0]

        seen["rule"][layer] = g[0], lambda position: up_to(position)[1]
        return up_to(len(tokens) - 1)[0], None

    with ExitStack() as stack, torch.no_grad():
        if rule:
            stack.enter_context(patch.object(source, "torch_chunk_gated_delta_rule", noting_rule))
        for layer, each in enumerate(model.model.layers):
            full, delta = getattr(each, "self_attn", None), getattr(each, "linear_attn", None)
            parts = (
                (each, block),
                (getattr(each.mlp, "gate", None), router),
                (full, attention),
                (getattr(each, "post_self_attn_layernorm", full or delta), partial(part, "mixer")),
                (getattr(each, "post_mlp_layernorm", each.mlp), partial(part, "ffn")),
            )
            for module, hook in parts:
                if module is not None:
                    stack.enter_context(module.register_forward_hook(partial(hook, layer)))
            out, size = (full.o_proj, full.head_dim) if full else (delta.out_proj, delta.head_v_dim)
            stack.enter_context(out.register_forward_pre_hook(partial(heads, layer, size)))
        logits = seen["logits"][layer] = model(torch.tensor([tokens]), use_cache=False).logits[0]
        return seen, logits.log_softmax(-1).numpy()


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
    if reading.kind == "recurrent":
        return torch.stack([seen["rule"][layer][1](position) for position in at]), None
    if reading.kind == "logits" and reading.ids is not None:
        return seen["logits"][layer][at][:, reading.ids[0, 0]], None
    if reading.kind == "features":
        every = seen["hidden"][layer][at] @ ENCODER.T + BIAS
        return every.topk(reading.values.shape[-1])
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
