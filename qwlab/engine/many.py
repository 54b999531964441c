"""Calls that run many sequences together: a batch of prompts, and beam search."""

import copy
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from qwlab.engine import beam
from qwlab.engine.options import whole
from qwlab.engine.replies import Completion, Reply, Timings
from qwlab.engine.requests import Request, Requests, is_chat
from qwlab.engine.sequence import Run, Sequence
from qwlab.errors import QwlabError, RequestError
from qwlab.step import MAX_TOP_LOGPROBS


def _read_item(requests: Requests, item: Any, options: Mapping[str, Any]) -> Request:
    if isinstance(item, Mapping):
        own = dict(item)
        keys = [key for key in ("prompt", "messages") if key in own]
        if len(keys) != 1:
            raise RequestError('An item with options is a dict with either "prompt" or "messages".')
        item, options = own.pop(keys[0]), {**options, **own}
    elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Mapping) and "role" not in item[1]:
        item, options = item[0], {**options, **item[1]}
    return requests.read(item, options, chat=is_chat(item))


def run_batch(requests: Requests, prompts: Any, options: Mapping[str, Any], progress: bool) -> list[Completion]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise RequestError("batch takes a list of prompts. For one, use complete or chat.")
    checked = []
    for index, item in enumerate(prompts):
        try:
            checked.append(_read_item(requests, item, options))
        except QwlabError as error:
            raise type(error)(f"Item {index} of the batch: {error}") from None
    loop = requests.loop
    finished: list[Run] = []
    replies: list[Reply] = []
    try:
        with loop.guard.hold():
            replies += (requests.submit(request, finished.append) for request in checked)
        with tqdm(desc="Generating", total=len(replies), unit="prompt", disable=not progress) as bar:
            while len(finished) < len(replies):
                with loop.guard.hold():
                    if len(finished) < len(replies):
                        loop.step()
                bar.update(len(finished) - bar.n)
            bar.update(len(finished) - bar.n)
    except BaseException as error:
        with loop.guard.hold():
            for reply in replies:
                loop.abort(reply.run)
        if isinstance(error, KeyboardInterrupt):
            error.completions = [reply.completion() for reply in replies]  # type: ignore[attr-defined]
        raise
    return [reply.completion() for reply in replies]


def run_beams(requests: Requests, prompt: Any, width: int, steps: int, length_penalty: float) -> list[Completion]:
    loop, started, stop_ids = requests.loop, time.perf_counter(), requests.defaults.stop_ids
    each = max(2, 1 + len(stop_ids))
    width, steps = whole("width", width, 1, MAX_TOP_LOGPROBS // each), whole("max_new_tokens", steps, 1)
    if not isinstance(length_penalty, int | float) or not abs(length_penalty) <= 10:
        raise RequestError(f"length_penalty must be a number from -10 to 10; got {length_penalty!r}.")
    request = requests.read(prompt, {"temperature": 0, "max_new_tokens": 1}, chat=is_chat(prompt))
    options = replace(request.options, logprobs=min(width * each, requests.defaults.vocab_size))
    live, length = [requests.new_sequence(request.tokens)], len(request.tokens)
    first: list[Run] = []

    def advance(beams: list[beam.Beam]) -> list[dict[int, float]]:
        with loop.guard.hold():
            if beams[0].tokens:
                _branch(requests, live, beams)
            runs = [requests.new_run(sequence, options) for sequence in live]
            for run in runs:
                loop.start(run)
        first.extend(runs[: 1 - len(first)])
        while any(run.finish_reason is None for run in runs):
            with loop.guard.hold():
                if any(run.finish_reason is None for run in runs):
                    loop.step()
        for run in runs:
            if run.error:
                raise run.error
        return [run.top_logprobs[0] for run in runs]

    try:
        steps = min(steps, requests.plan.max_sequence_length - length)
        found = beam.search(advance, width=width, steps=steps, stop_ids=stop_ids, length_penalty=length_penalty)
    finally:
        with loop.guard.hold():
            for sequence in live:
                requests.free(sequence)
    opening = first[0]
    waited, first_token = ((at or started) - started for at in (opening.admitted_at, opening.first_token_at))
    timings = Timings(waited, first_token, time.perf_counter() - started, None)
    completions = []
    for best in found:
        sequence = Sequence(-1, opening.sequence.tokens[:length] + best.tokens)
        reason = "stop" if best.tokens[-1] in stop_ids else "length"
        run = Run(sequence, replace(options, logprobs=0), length, len(sequence.tokens), logprobs=best.logprobs)
        run.finish_reason, run.cached_tokens = reason, opening.cached_tokens
        reply = Reply(run, requests.tokenizer, copy.deepcopy(request.parser))
        completions.append(replace(reply.completion(), timings=timings))
    return completions


def _branch(requests: Requests, live: list[Sequence], beams: list[beam.Beam]) -> None:
    """Replace `live` by a sequence for each beam. A parent's first child takes it over; the others are forks."""
    parents, wanted = list(live), {each.parent for each in beams}
    for index, parent in enumerate(parents):
        (requests.settle if index in wanted else requests.free)(parent)
    live.clear()
    for each in beams:
        live.append(parents[each.parent] if each.parent in wanted else requests.fork(parents[each.parent]))
        wanted.discard(each.parent)
    for sequence, each in zip(live, beams, strict=True):
        requests.extend(sequence, each.tokens[-1:])
