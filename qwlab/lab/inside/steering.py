"""Finding a direction between two groups of prompts, and steering replies along it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine, Prompt
from qwlab.errors import RequestError
from qwlab.lab.inside.runs import loss_of, reading_of, run_all
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import Probe, Steer
from qwlab.report import Report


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
    states = [
        np.concatenate([reading_of(r, "hidden").values for r in run_all(engine, g, probes=probe)]) for g in groups
    ]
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
    tokens, vector = engine.runtime.parser.prompt_ids(prompt, reply=new_tokens), directions.vectors[layer]
    trials = [(strength, seed) for strength in strengths for seed in range(whole("samples", samples, 1))]
    if not trials or not vector.any():
        raise RequestError("sweep_steering needs a strength, and a direction that is not zero.")
    items = ({"prompt": tokens, "seed": seed, "steer": Steer(layer, vector, strength)} for strength, seed in trials)
    replies = run_all(engine, items, max_new_tokens=new_tokens, temperature=0.7, ignore_eos=True)
    probe = Probe("hidden", layer, slice(-new_tokens, None))
    reread = run_all(engine, (tokens + reply.tokens for reply in replies), prompt_logprobs=True, probes=probe)
    rows = []
    for (strength, _), reply, plain in zip(trials, replies, reread, strict=True):
        state = reading_of(plain, "hidden").values[:, 0].mean(0) - directions.origins[layer]
        effect, perplexity = float(state @ vector / (vector @ vector)), float(np.exp(loss_of(plain, new_tokens)))
        rows.append({"strength": float(strength), "effect": effect, "perplexity": perplexity, "text": reply.text})
    return Sweep(Conditions.of(engine), layer, rows)
