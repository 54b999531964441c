"""Beam search, written on forks and log-probabilities. It ranks and stops as transformers does by default."""

from collections.abc import Callable
from typing import NamedTuple


class Beam(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    total: float
    parent: int  # the index, among the beams before, of the one that this extends


def search(
    advance: Callable[[list[Beam]], list[dict[int, float]]],
    *,
    width: int,
    steps: int,
    stop_ids: tuple[int, ...],
    length_penalty: float,
) -> list[Beam]:
    """The best finished beams first. `advance` gives each beam's likeliest next tokens: enough to outlast stop ids."""

    def score(beam: Beam) -> float:
        return beam.total / len(beam.tokens) ** length_penalty

    beams, finished = [Beam([], [], 0.0, 0)], []
    for step in range(1, steps + 1):
        candidates = [
            Beam([*beam.tokens, token], [*beam.logprobs, logprob], beam.total + logprob, index)
            for index, (beam, choices) in enumerate(zip(beams, advance(beams), strict=True))
            for token, logprob in choices.items()
        ]
        candidates.sort(key=lambda beam: -beam.total)
        finished += [beam for beam in candidates[:width] if beam.tokens[-1] in stop_ids or step == steps]
        finished = sorted(finished, key=score, reverse=True)[:width]
        beams = [beam for beam in candidates if beam.tokens[-1] not in stop_ids][:width]
        if not beams or (len(finished) == width and score(beams[0]) <= score(finished[-1])):
            break
    return finished
