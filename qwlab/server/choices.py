"""From a query to the engine's requests, one for each choice. This tokenises, so it runs off the event loop."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qwlab.engine.lifecycle import Request
from qwlab.engine.request.parser import Requests
from qwlab.errors import BudgetError
from qwlab.server.protocol import Query
from qwlab.text.messages import plain_messages

SLICE = 65_536  # characters
SURELY_SHORT = 6  # characters for each token that fits; up to here, tokenising it all costs no more than a valid prompt


def read_choices(requests: Requests, query: Query) -> list[Request]:
    options = query.options
    if "max_new_tokens" not in options and not requests.defaults.generation.get("max_new_tokens"):
        options = options | {"max_new_tokens": requests.plan.max_sequence_length}
    choices = []
    for prompt in query.prompts:
        _refuse_early(requests, list(_texts(prompt, query.chat)))
        first = requests.read(prompt, options, chat=query.chat)
        choices += [first, *(_sibling(first, number) for number in range(1, query.n))]
    return choices


def _sibling(first: Request, number: int) -> Request:
    # Not seed + number, or the second choice of seed 1 would be the first of seed 2.
    sampling = replace(first.options.sampling, seed=(first.options.sampling.seed + number * 0x9E3779B1) % 2**32)
    options = replace(first.options, sampling=sampling)
    return first._replace(options=options, parser=copy.deepcopy(first.parser), session_id=None)


def _texts(prompt: Any, chat: bool) -> Iterator[str]:
    if chat:
        # A template may drop part of an earlier reply.
        yield from (message["content"] for message in plain_messages(prompt) if message["role"] != "assistant")
    elif isinstance(prompt, str):
        yield prompt


def _refuse_early(requests: Requests, texts: list[str]) -> None:
    """Tokenising the largest body would take many seconds, so stop as soon as the text is clearly too long."""
    most, tokens = requests.plan.max_sequence_length, 0
    if sum(map(len, texts)) <= max(SURELY_SHORT * most, SLICE):
        return
    for text in texts:
        for start in range(0, len(text), SLICE):
            # A cut may split a token, and a template may trim blank space.
            tokens += len(requests.tokenizer.encode(text[start : start + SLICE].strip(), False)) - 4
            if tokens > most:
                raise BudgetError(f"The prompt has over {tokens:,} tokens, and the longest sequence is {most:,}.")
