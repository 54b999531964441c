"""Which experts a kind of text relies on, and what it loses without them."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from qwlab.checks import real
from qwlab.engine.engine import InferenceEngine, Prompt
from qwlab.errors import RequestError
from qwlab.lab.inside.runs import loss_of, reading_of, run_all
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import MaskExperts, Reading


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
    tokens = {name: engine.runtime.parser.prompt_ids(text, reply=0) for name, text in texts.items()}
    if min(map(len, tokens.values())) < 2:
        raise RequestError("Each text needs at least two tokens.")
    halves = run_all(engine, (ids[: len(ids) // 2] for ids in tokens.values()), probes="routing")
    experts, layers = engine.model.spec.experts, reading_of(halves[0], "routing").layers
    uses = dict(zip(tokens, (expert_use(reading_of(half, "routing"), experts.count) for half in halves), strict=True))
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
            replies = run_all(engine, tokens.values(), prompt_logprobs=True, steer=masks)
            losses += [
                {"text": name, "choice": choice, "masked": count, "loss": loss_of(reply, len(ids) // 2)}
                for (name, ids), reply in zip(tokens.items(), replies, strict=True)
            ]
    use = [
        {"layer": layers[row], "expert": id_, "excess": float(value)} for (row, id_), value in np.ndenumerate(excess)
    ]
    return ExpertStudy(Conditions.of(engine), target, use, losses)
