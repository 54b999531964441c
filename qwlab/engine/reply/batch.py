"""A batch of prompts, run together. An item that is refused or fails does not stop the others."""

import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from qwlab.checks import flag, is_list, whole
from qwlab.engine.reply.completion import Completion, Reply, Timings
from qwlab.engine.request.parser import CHAT_OPTIONS, Request, RequestParser, reusable
from qwlab.engine.runtime import Runtime
from qwlab.engine.sequence import Run
from qwlab.errors import QwlabError, RequestError
from qwlab.progress import Bar

OnCompletion = Callable[[int, Completion], Any]
MOST_SAMPLES = 2**16
DECODED_AT_ONCE = 4  # replies that become text between two steps, so that the device always has one to run


def _read_item(parser: RequestParser, item: Any, options: Mapping[str, Any]) -> Request:
    if isinstance(item, Mapping):
        own = dict(item)
        keys = [key for key in ("prompt", "messages") if key in own]
        if len(keys) != 1:
            raise RequestError('An item with options is a dict with either "prompt" or "messages".')
        item, options = own.pop(keys[0]), {**options, **own}
    elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Mapping) and "role" not in item[1]:
        item, options = item[0], {**options, **item[1]}
    return parser.read(item, options)


def _read_items(parser: RequestParser, prompts: Any, options: Mapping[str, Any]) -> list[Request | Completion]:
    """A refused item is finished already. Options that are wrong for all, or a batch with nothing to run, raise."""
    if hasattr(prompts, "columns"):
        raise RequestError('batch takes a list of prompts, not a table. Pass a column, or frame.to_dict("records").')
    if not is_list(prompts):
        raise RequestError("batch takes a list of prompts. For one, use complete or chat.")
    if steer := parser.options({name: value for name, value in options.items() if name not in CHAT_OPTIONS}, 0).steer:
        options = {**options, "steer": steer}
    items: list[Request | Completion] = []
    first, refused = None, 0
    for index, item in enumerate(prompts):
        try:
            items.append(_read_item(parser, item, options))
        except QwlabError as error:
            first, refused = first or type(error)(f"Item {index} of the batch: {error}"), refused + 1
            items.append(Completion("", "", [], [], "abort", 0, 0, Timings(0.0, None, 0.0, None), error=str(error)))
    if first and refused == len(items):
        raise first
    parser.check_readings(item for item in items if isinstance(item, Request))
    if first:
        logging.getLogger("qwlab").warning("Skipping %d of %d prompts. %s", refused, len(items), first)
    return items


def run_batch(
    runtime: Runtime, prompts: Any, options: Mapping[str, Any], progress: bool, on_completion: OnCompletion | None
) -> list[Completion]:
    return _run_items(runtime, _read_items(runtime.parser, prompts, reusable(options)), progress, on_completion)


def run_samples(runtime: Runtime, prompt: Any, n: Any, options: dict[str, Any]) -> list[Completion]:
    n, progress = whole("n", n, 1, MOST_SAMPLES), flag("progress", options.pop("progress", False))
    first = runtime.parser.read(prompt, options)
    requests = [first, *map(first.sibling, range(1, n))]
    runtime.parser.check_readings(requests)
    return _run_items(runtime, requests, progress, None, follow=True)


def _run_items(
    runtime: Runtime,
    items: Sequence[Request | Completion],
    progress: bool,
    on_completion: OnCompletion | None,
    *,
    follow: bool = False,
) -> list[Completion]:
    """With `follow`, the others wait until the first has read its prompt, and an item that fails raises."""
    results: dict[int, Completion] = {}
    unread: dict[Run, tuple[int, Reply]] = {}
    ended: deque[Run] = deque()

    def report(index: int, completion: Completion) -> None:
        results[index] = completion
        if on_completion:
            on_completion(index, completion)

    def has_news(steps: int) -> bool:
        return len(ended) == len(unread) or runtime.trace.count("step") != steps

    # The longest go first, so that the batch does not end with many steps that are nearly empty.
    requests = [(index, item) for index, item in enumerate(items) if isinstance(item, Request)]
    if len(requests) > runtime.plan.seats:
        requests.sort(key=lambda pair: -pair[1].options.max_new_tokens)
    try:
        with runtime.guard.hold():  # so that all join the queue before the next step
            for index, request in requests:
                leader = next(iter(unread.values()))[1] if follow and unread else None
                reply = runtime.submit(request, ended.append, after=leader)
                unread[reply.run] = index, reply
        for index, item in enumerate(items):
            if isinstance(item, Completion):
                report(index, item)
        with Bar(desc="Generating", total=len(items), unit="prompt", miniters=0, disable=not progress) as bar:
            while unread:
                runtime.driver.wait(partial(has_news, runtime.trace.count("step")))
                for _ in range(min(len(ended), DECODED_AT_ONCE)):
                    index, reply = unread[ended[0]]
                    if follow and reply.run.error:
                        raise reply.run.error
                    completion = reply.completion()
                    del unread[ended.popleft()]
                    report(index, completion)
                bar.update(len(results) - bar.n)
    except BaseException as error:
        with runtime.guard.hold():
            for run in unread:
                runtime.loop.abort(run)
        if isinstance(error, KeyboardInterrupt):
            results |= {index: reply.completion() for index, reply in unread.values()}
            error.completions = [results[index] for index in sorted(results)]  # type: ignore[attr-defined]
        raise
    return [results[index] for index in range(len(items))]
