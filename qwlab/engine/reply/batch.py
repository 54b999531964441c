"""A batch of prompts, run together. An item that is refused or fails does not stop the others."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from qwlab.engine.lifecycle import Request
from qwlab.engine.reply.completion import Completion, Reply, Timings
from qwlab.engine.request.parser import CHAT_OPTIONS, Requests, is_chat
from qwlab.errors import QwlabError, RequestError
from qwlab.progress import Bar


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
                    replies[index] = requests.sequences.submit(item, partial(ended.append, index))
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
