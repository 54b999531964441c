"""Two experiments with probes and edits: which experts a kind of text relies on, and steering by a found direction."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qwlab.engine.engine import InferenceEngine, Prompt
from qwlab.engine.options import real, whole
from qwlab.engine.replies import Completion
from qwlab.errors import RequestError
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import MaskExperts, Probe, Reading, Steer
from qwlab.report import Report

__all__ = ["Directions", "ExpertStudy", "Sweep", "compare_experts", "find_directions", "sweep_steering"]


def _run(engine: InferenceEngine, items: Iterable[Any], **options: Any) -> list[Completion]:
    replies = engine.batch(list(items), progress=False, **{"max_new_tokens": 0} | options)
    if error := next((reply.error for reply in replies if reply.error), None):
        raise RequestError(error)
    return replies


def _reading(reply: Completion, kind: str) -> Reading:
    assert reply.probes
    return reply.probes[kind]


def _loss(reply: Completion, last: int) -> float:
    assert reply.prompt_logprobs
    return -float(np.mean(reply.prompt_logprobs[-last:]))


def expert_use(reading: Reading, experts: int) -> np.ndarray:
    """[layers, experts]: the share of the positions that picked each."""
    assert reading.ids is not None
    counts = [np.bincount(ids.ravel(), minlength=experts) for ids in reading.ids.swapaxes(0, 1)]
    return np.array(counts) / len(reading.positions)


@dataclass(frozen=True, repr=False)
class ExpertStudy(Stored):
    target: str
    use: Table  # for each expert, the share of the target's tokens that picked it, less the other texts' mean share
    losses: Table

    def headline(self) -> str:
        return f"{self.conditions.line}.\nLoss in nats a token, without the experts that {self.target} favours."

    def records(self) -> Table:
        return self.losses


def compare_experts(
    engine: InferenceEngine,
    texts: Mapping[str, Prompt],
    target: str,
    shares: Iterable[float] = (0.125, 0.25, 0.5),
    *,
    seed: int = 0,
) -> ExpertStudy:
    """Mask these shares of each layer's experts: those that `texts[target]` favours most, and as many at random.

    Routing is counted on each text's first half, and the loss is taken on its second.
    """
    if not isinstance(texts, Mapping) or len(texts) < 2 or not isinstance(target, str) or target not in texts:
        raise RequestError("compare_experts needs a dict of at least two texts, and the name of one as its target.")
    tokens = {name: engine._ready().prompt_ids(text, reply=0) for name, text in texts.items()}
    if min(map(len, tokens.values())) < 2:
        raise RequestError("Each text needs at least two tokens.")
    halves = _run(engine, (ids[: len(ids) // 2] for ids in tokens.values()), probes="routing")
    experts, layers = engine.model.spec.experts, _reading(halves[0], "routing").layers
    uses = dict(zip(tokens, (expert_use(_reading(half, "routing"), experts.count) for half in halves), strict=True))
    excess = uses.pop(target) - np.mean(list(uses.values()), 0)

    draw = random.Random(seed)
    orders = {
        "favoured": (-excess).argsort(1, kind="stable"),
        "random": [draw.sample(range(experts.count), experts.count) for _ in layers],
    }
    losses = []
    for count in sorted({0, *(round(real("A share", share, 0, 1) * experts.count) for share in shares)}):
        for choice, order in orders.items():
            masks = [MaskExperts(layer, ranked[:count]) for layer, ranked in zip(layers, order, strict=True)]
            replies = _run(engine, tokens.values(), prompt_logprobs=True, steer=masks)
            losses += [
                {"text": name, "choice": choice, "masked": count, "loss": _loss(reply, len(ids) // 2)}
                for (name, ids), reply in zip(tokens.items(), replies, strict=True)
            ]
    use = [
        {"layer": layers[row], "expert": id_, "excess": float(value)} for (row, id_), value in np.ndenumerate(excess)
    ]
    return ExpertStudy(Conditions.of(engine), target, use, losses)


@dataclass(frozen=True, repr=False, eq=False)
class Directions(Report):
    conditions: Conditions
    vectors: np.ndarray  # [layers, hidden]: the positive prompts' mean state less the negative ones'
    origins: np.ndarray  # the negative ones' mean
    layers: Table

    def headline(self) -> str:
        return f"{self.conditions.line}."

    def records(self) -> Table:
        return self.layers


def find_directions(engine: InferenceEngine, positive: Iterable[Prompt], negative: Iterable[Prompt]) -> Directions:
    """For each layer, the difference between two groups' mean states at their last tokens.

    A layer's accuracy is how often a prompt is nearer to its own group's mean, taken without it, than to the other's.
    """
    groups = [[] if isinstance(group, str) else list(group) for group in (positive, negative)]
    if min(map(len, groups)) < 2:
        raise RequestError("find_directions needs two lists of at least two prompts each.")
    probe = Probe("hidden", positions=-1)
    states = [np.concatenate([_reading(r, "hidden").values for r in _run(engine, g, probes=probe)]) for g in groups]
    means, right = [group.mean(0) for group in states], []
    for group, own, other in zip(states, means, means[::-1], strict=True):
        held_out = np.linalg.norm(group - own, axis=-1) * len(group) / (len(group) - 1)
        right.append((held_out < np.linalg.norm(group - other, axis=-1)).mean(0))
    layers = [
        {"layer": layer, "kind": block.mixer, "accuracy": float(accuracy)}
        for layer, (block, accuracy) in enumerate(zip(engine.model.spec.blocks, np.mean(right, 0), strict=True))
    ]
    return Directions(Conditions.of(engine), means[0] - means[1], means[1], layers)


@dataclass(frozen=True, repr=False)
class Sweep(Stored):
    layer: int
    replies: Table

    def headline(self) -> str:
        return f"{self.conditions.line}.\nSteered after layer {self.layer}."

    def records(self) -> Table:
        return self.replies


def sweep_steering(
    engine: InferenceEngine,
    prompt: Prompt,
    directions: Directions,
    layer: int,
    strengths: Iterable[float] = (-1, 0, 1, 2, 4),
    *,
    samples: int = 4,
    new_tokens: int = 32,
) -> Sweep:
    """Sample replies at every strength in one batch. Then the unedited model reads them.

    It gives their perplexity, and their effect: where their mean state lies between negative (0) and positive (1).
    """
    layer, new_tokens = whole("layer", layer, 0, len(directions.vectors) - 1), whole("new_tokens", new_tokens, 1)
    tokens, vector = engine._ready().prompt_ids(prompt, reply=new_tokens), directions.vectors[layer]
    trials = [(strength, seed) for strength in strengths for seed in range(whole("samples", samples, 1))]
    if not trials or not vector.any():
        raise RequestError("sweep_steering needs a strength, and a direction that is not zero.")
    items = ({"prompt": tokens, "seed": seed, "steer": Steer(layer, vector, strength)} for strength, seed in trials)
    replies = _run(engine, items, max_new_tokens=new_tokens, temperature=0.7, ignore_eos=True)
    probe = Probe("hidden", layer, slice(-new_tokens, None))
    reread = _run(engine, (tokens + reply.tokens for reply in replies), prompt_logprobs=True, probes=probe)
    rows = []
    for (strength, _), reply, plain in zip(trials, replies, reread, strict=True):
        state = _reading(plain, "hidden").values[:, 0].mean(0) - directions.origins[layer]
        effect, perplexity = float(state @ vector / (vector @ vector)), float(np.exp(_loss(plain, new_tokens)))
        rows.append({"strength": float(strength), "effect": effect, "perplexity": perplexity, "text": reply.text})
    return Sweep(Conditions.of(engine), layer, rows)
