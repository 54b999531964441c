"""From a layer's tensors to what a probe keeps of them, in bounded memory and without reading the device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.model.decoder import Decoder
from qwlab.ops import Ops
from qwlab.ops.weights import DeltaWeights
from qwlab.step import SCORE_SLICE

QUERIES_AT_ONCE, KEYS_AT_ONCE = 32, 8192  # with 16 heads, 16 MiB of scores
FEATURES_AT_ONCE = 2**23  # over all tokens: 32 MiB


def attention_mass(q: Tensor, positions: Tensor, length: int, keys: Tensor, pages: Tensor, bins: range) -> Tensor:
    """fp32 [queries, heads, bins + 1] for q [queries, heads, dim]: the weights summed over each bin, then the rest.

    The softmax is taken a slice of `pages` at a time, over the sequence's first `length` keys.
    """
    _, page_size, kv_heads, dim = keys.shape
    grouped = (q.float() * dim**-0.5).unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3).flatten(1, 2)
    reach = positions.repeat(q.shape[1] // kv_heads)[:, None]
    every = torch.arange(len(bins) + 1, device=q.device)
    mass = grouped.new_zeros(*grouped.shape[:2], len(every))
    top = grouped.new_full((*grouped.shape[:2], 1), -math.inf)
    step = max(KEYS_AT_ONCE // -(-len(bins) // 1024) // page_size, 1) * page_size  # fewer, with many bins
    for first in range(0, length, step):
        end = min(first + step, length)
        k = keys.index_select(0, pages[first // page_size : -(-end // page_size)]).flatten(0, 1)[: end - first]
        at = torch.arange(first, end, device=q.device)
        scores = (grouped @ k.float().permute(1, 2, 0)).masked_fill_(at > reach, -math.inf)
        inside = (at >= bins.start) & (at < bins.stop)
        members = torch.where(inside, (at - bins.start) // bins.step, len(bins))[:, None] == every
        before, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
        mass = mass * (before - top).exp() + scores.sub_(top).exp_() @ members.float()
    return (mass / mass.sum(-1, keepdim=True)).view(q.shape[1], len(q), -1).transpose(0, 1)


def decays(a: Tensor, weights: list[DeltaWeights]) -> Tensor:
    """The share of its state that each head keeps, from a [tokens, layers, heads] and those layers' weights."""
    rate, bias = torch.stack([each.decay_rate for each in weights]), torch.stack([each.dt_bias for each in weights])
    return (rate * F.softplus(a.float() + bias)).exp()


def lens(h: Tensor, top: int, model: Decoder, ops: Ops) -> list[Tensor]:
    """The `top` log-probabilities and ids [tokens, layers, top], were the model to end at h [tokens, layers, hidden].

    The slices are half those of scoring, since a step's tensors are still in the workspace.
    """
    best = [model.logits(x, ops).log_softmax(-1).topk(top) for x in h.flatten(0, 1).split(SCORE_SLICE // 2)]
    values, ids = (torch.cat(column).view(*h.shape[:2], top) for column in zip(*best, strict=True))
    return [values, ids.int()]


def logits(h: Tensor, ids: Tensor | None, model: Decoder, ops: Ops) -> list[Tensor]:
    """The logits after h [tokens, 1, hidden]; or only those of `ids`, and the ids."""
    values = model.logits(h[:, 0], ops)[:, None]
    return [values] if ids is None else [values.index_select(2, ids), ids.expand(len(h), 1, -1)]


def scores(h: Tensor, targets: Tensor, model: Decoder, ops: Ops) -> list[Tensor]:
    """After h [tokens, 1, hidden]: each target's log-probability, and the likeliest id, both [tokens, 1, 1]."""

    def score(x: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
        every = model.logits(x, ops)
        return every.log_softmax(-1).gather(1, wanted), every.argmax(-1, keepdim=True).int()

    pieces = map(score, h[:, 0].split(SCORE_SLICE), targets.long()[:, None].split(SCORE_SLICE))
    return [torch.cat(column)[:, None] for column in zip(*pieces, strict=True)]


def features(h: Tensor, top: int, weight: Tensor, bias: Tensor, threshold: Tensor) -> list[Tensor]:
    """The `top` activations and their ids [tokens, layers, top], for h [tokens, layers, hidden]."""

    def largest(x: Tensor) -> tuple[Tensor, Tensor]:
        every = F.linear(x, weight).float().add_(bias)
        values, ids = every.masked_fill_(every <= threshold, 0).topk(top)
        return values, ids.int()

    pieces = map(largest, h.flatten(0, 1).split(max(FEATURES_AT_ONCE // len(weight), 1)))
    return [torch.cat(column).view(*h.shape[:2], top) for column in zip(*pieces, strict=True)]
