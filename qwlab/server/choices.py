"""A query's choices: each becomes one of the engine's requests, and comes back as pieces."""

import copy
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import Any

from qwlab.engine.reply.completion import Piece, Reply
from qwlab.engine.request.parser import Request
from qwlab.engine.runtime import Runtime
from qwlab.errors import BudgetError, EngineError, QwlabError
from qwlab.server.metrics import Metrics
from qwlab.server.protocol import Query
from qwlab.text.messages import plain_messages

# Each list is what arrived together: a piece, and the index of its choice.
Pieces = AsyncGenerator[list[tuple[int, Piece]], None]

SLICE = 65_536  # characters
SURELY_SHORT = 6  # characters for each token that fits; up to here, tokenising it all costs no more than a valid prompt


def read_choices(runtime: Runtime, query: Query) -> list[Request]:
    """This tokenises, so run it off the event loop."""
    options = query.options
    if "max_new_tokens" not in options and not runtime.defaults.generation.get("max_new_tokens"):
        options = options | {"max_new_tokens": runtime.plan.max_sequence_length}
    choices = []
    for prompt in query.prompts:
        _refuse_early(runtime, list(_texts(prompt, query.chat)))
        first = runtime.parser.read(prompt, options, chat=query.chat)._replace(remote=True)
        choices += [first, *(_sibling(first, number) for number in range(1, query.n))]
    return choices


class StepFailed(EngineError):
    """The engine raised something that no request can be blamed for."""


async def run_choices(runtime: Runtime, choices: list[Request], n: int, metrics: Metrics) -> Pieces:
    """Until every choice has finished. Each `n` of them share a prompt, which is read once. Close it to abort."""
    unfinished: dict[int, Reply] = {}
    try:
        for index, request in enumerate(choices):
            first = unfinished[index - index % n] if index % n else None
            unfinished[index] = runtime.submit(request, metrics.finished, after=first)
        for reply in unfinished.values():
            runtime.driver.adopt(reply.run)
        while replies := list(unfinished.values()):
            await runtime.driver.wait_async(lambda: any(reply.has_news() for reply in replies))
            pieces = []
            for index, reply in list(unfinished.items()):
                if reply.has_news():
                    pieces.append((index, piece := reply.piece()))
                    metrics.generated_tokens.inc(len(piece.tokens))
                    if reply.ended and (error := unfinished.pop(index).run.error):
                        if isinstance(error, QwlabError):
                            raise error
                        raise StepFailed(f"A step failed with {type(error).__name__}: {error}")
            yield pieces
    finally:
        for reply in unfinished.values():
            runtime.abort(reply.run)


def _sibling(first: Request, number: int) -> Request:
    # Not seed + number, or the second choice of seed 1 would be the first of seed 2.
    sampling = replace(first.options.sampling, seed=(first.options.sampling.seed + number * 0x9E3779B1) % 2**32)
    options = replace(first.options, sampling=sampling)
    return first._replace(options=options, reply_parser=copy.deepcopy(first.reply_parser), session_id=None)


def _texts(prompt: Any, chat: bool) -> Iterator[str]:
    if chat:
        # A template may drop part of an earlier reply.
        yield from (message["content"] for message in plain_messages(prompt) if message["role"] != "assistant")
    elif isinstance(prompt, str):
        yield prompt


def _refuse_early(runtime: Runtime, texts: list[str]) -> None:
    """Tokenising the largest body would take many seconds, so stop as soon as the text is clearly too long."""
    most, tokens = runtime.plan.max_sequence_length, 0
    if sum(map(len, texts)) <= max(SURELY_SHORT * most, SLICE):
        return
    for text in texts:
        for start in range(0, len(text), SLICE):
            # A cut may split a token, and a template may trim blank space.
            tokens += len(runtime.tokenizer.encode(text[start : start + SLICE].strip(), False)) - 4
            if tokens > most:
                raise BudgetError(f"The prompt has over {tokens:,} tokens, and the longest sequence is {most:,}.")
