"""Calls that run many sequences together: a batch of prompts, and beam search."""

import copy
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from qwlab.engine import beam
from qwlab.engine.options import real, whole
from qwlab.engine.replies import Completion, Reply, Timings
from qwlab.engine.requests import CHAT_OPTIONS, Request, Requests, is_chat
from qwlab.engine.sequence import Run, Sequence
from qwlab.errors import QwlabError, RequestError
from qwlab.progress import Bar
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


def _read_items(requests: Requests, prompts: Any, options: Mapping[str, Any]) -> list[Request | Completion]:
    """A refused item is finished already. Options that are wrong for all, or a batch with nothing to run, raise."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) or getattr(prompts, "ndim", 1) == 0:
        raise RequestError("batch takes a list of prompts. For one, use complete or chat.")
    requests.options({name: value for name, value in options.items() if name not in CHAT_OPTIONS}, 0)
    items: list[Request | Completion] = []
    first, refused = None, 0
    for index, item in enumerate(prompts):
        try:
            items.append(_read_item(requests, item, options))
        except QwlabError as error:
            first, refused = first or type(error)(f"Item {index} of the batch: {error}"), refused + 1
            items.append(Completion("", "", [], [], "abort", 0, 0, Timings(0.0, None, 0.0, None), error=str(error)))
    if first and refused == len(items):
        raise first
    if first:
        logging.getLogger("qwlab").warning("Skipping %d of %d prompts. %s", refused, len(items), first)
    return items


def run_batch(requests: Requests, prompts: Any, options: Mapping[str, Any], progress: bool) -> list[Completion]:
    items, loop = _read_items(requests, prompts, options), requests.loop
    results = {index: item for index, item in enumerate(items) if isinstance(item, Completion)}
    replies: dict[int, Reply] = {}
    ended: list[int] = []
    try:
        with loop.guard.hold():
            for index, item in enumerate(items):
                if isinstance(item, Request):
                    replies[index] = requests.submit(item, partial(ended.append, index))
        with Bar(desc="Generating", total=len(items), unit="prompt", miniters=0, disable=not progress) as bar:
            while replies:
                with loop.guard.hold():
                    if len(ended) < len(replies):
                        loop.step()
                    # Decoded a few at a time, so that the device has a step to run meanwhile.
                    for index in [ended.pop() for _ in range(min(len(ended), 4))]:
                        results[index] = replies.pop(index).completion()
                bar.update(len(results) - bar.n)
    except BaseException as error:
        with loop.guard.hold():
            for reply in replies.values():
                loop.abort(reply.run)
        if isinstance(error, KeyboardInterrupt):
            results |= {index: reply.completion() for index, reply in replies.items()}
            error.completions = [results[index] for index in sorted(results)]  # type: ignore[attr-defined]
        raise
    return [results[index] for index in range(len(items))]


def run_beams(requests: Requests, prompt: Any, width: int, steps: int, length_penalty: float) -> list[Completion]:
    loop, started, stop_ids = requests.loop, time.perf_counter(), requests.defaults.stop_ids
    each = max(2, 1 + len(stop_ids))
    width, steps = whole("width", width, 1, MAX_TOP_LOGPROBS // each), whole("max_new_tokens", steps, 1)
    length_penalty = real("length_penalty", length_penalty, -10, 10)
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
        run.top_logprobs = [{} for _ in best.tokens]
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
