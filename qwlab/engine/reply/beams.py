"""Beam search, written on forks and log-probabilities. It ranks and stops as transformers does by default."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from qwlab.checks import real, whole
from qwlab.engine.reply.completion import Completion, Reply, Timings
from qwlab.engine.runtime import Runtime
from qwlab.engine.sequence import Run, Sequence
from qwlab.step import MAX_TOP_LOGPROBS


class Beam(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    total: float
    parent: int  # the index, among the beams before, of the one that this extends


def run_beams(runtime: Runtime, prompt: Any, width: int, steps: int, length_penalty: float) -> list[Completion]:
    started, stop_ids = time.perf_counter(), runtime.defaults.stop_ids
    each = max(2, 1 + len(stop_ids))
    width, steps = whole("width", width, 1, MAX_TOP_LOGPROBS // each), whole("max_new_tokens", steps, 1)
    length_penalty = real("length_penalty", length_penalty, -10, 10)
    request = runtime.parser.read(prompt, {"temperature": 0, "max_new_tokens": 1})
    options = replace(request.options, logprobs=min(width * each, runtime.defaults.vocab_size))
    live, length = [runtime.new_sequence(request.tokens)], len(request.tokens)
    first: list[Run] = []  # the run that read the prompt

    def advance(beams: list[Beam]) -> list[dict[int, float]]:
        with runtime.guard.hold():
            if beams[0].tokens:
                _branch(runtime, live, beams)
            runs = [runtime.new_run(sequence, options) for sequence in live]
            for run in runs:
                runtime.start(run)
        if not first:
            first.append(runs[0])
        runtime.driver.wait(lambda: all(run.finish_reason for run in runs))
        for run in runs:
            if run.error:
                raise run.error
        return [run.top_logprobs[0] for run in runs]

    try:
        steps = min(steps, runtime.plan.max_sequence_length - length)
        found = _search(advance, width=width, steps=steps, stop_ids=stop_ids, length_penalty=length_penalty)
    finally:
        with runtime.guard.hold():
            for sequence in live:
                runtime.free(sequence)
    opening = first[0]
    waited, first_token = ((at or started) - started for at in (opening.admitted_at, opening.first_token_at))
    timings = Timings(waited, first_token, time.perf_counter() - started, None)
    completions = []
    for best in found:
        sequence = Sequence(-1, opening.sequence.tokens[:length] + best.tokens)
        reason = "stop" if best.tokens[-1] in stop_ids else "length"
        run = Run(sequence, replace(options, logprobs=0), length, len(sequence.tokens), logprobs=best.logprobs)
        run.finish_reason, run.cached_tokens = reason, opening.cached_tokens
        run.top_logprobs = [{} for _ in best.tokens]
        reply = Reply(run, runtime.tokenizer, copy.deepcopy(request.reply_parser))
        completions.append(replace(reply.completion(), timings=timings))
    return completions


def _search(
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


def _branch(runtime: Runtime, live: list[Sequence], beams: list[Beam]) -> None:
    """Replace `live` by a sequence for each beam. A parent's first child takes it over; the others are forks."""
    parents, wanted = list(live), {each.parent for each in beams}
    for index, parent in enumerate(parents):
        if index in wanted:
            runtime.stop(parent)
        else:
            runtime.free(parent)
    live.clear()
    for each in beams:
        live.append(parents[each.parent] if each.parent in wanted else runtime.fork(parents[each.parent]))
        wanted.discard(each.parent)
    for sequence, each in zip(live, beams, strict=True):
        runtime.extend(sequence, each.tokens[-1:])
