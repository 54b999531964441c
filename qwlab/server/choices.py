"""A query's choices: each becomes one of the engine's requests, and comes back as pieces."""

import itertools
import time
from collections.abc import AsyncGenerator, Hashable
from functools import partial
from typing import Any

from qwlab.engine.reply.completion import Reply
from qwlab.engine.request.parser import Request
from qwlab.engine.runtime import Runtime
from qwlab.errors import BudgetError, EngineError, QwlabError, RequestError
from qwlab.server.answers import Batch
from qwlab.server.metrics import Metrics
from qwlab.server.protocol import Query
from qwlab.text.messages import plain_messages

Pieces = AsyncGenerator[Batch, None]

BEAT_S = 1.0  # while steps bring a request nothing, it gets an empty batch this often
SLICE = 65_536  # characters
# For each token that fits. Prose has about 4 characters a token, but a run of blanks can have 128.
SURELY_SHORT_BYTES = 5  # up to here, tokenising it all costs about as much as a valid prompt
MOST_CHARACTERS = 12
ALWAYS_ALLOWED = 2**18  # characters
MOST_BLANKS = 2**20  # in a row; they make one word, which takes seconds to tokenise and has few tokens


def read_choices(runtime: Runtime, query: Query) -> list[Request]:
    """This tokenises, so run it off the event loop."""
    options = query.options
    if "max_new_tokens" not in options and not runtime.defaults.generation.get("max_new_tokens"):
        options = options | {"max_new_tokens": runtime.plan.max_sequence_length}
    choices = []
    for prompt in query.prompts:
        check = partial(_refuse_early, runtime)
        first = runtime.parser.read(prompt, options, chat=query.chat, check_text=check, remote=True)
        if first.session_id is None and "tools" in options and runtime.plan.slots and runtime.config.prefix_cache:
            first = first._replace(session_id=_conversation(prompt))
        choices += [first, *map(first.sibling, range(1, query.n))]
    return choices


def count_tokens(runtime: Runtime, query: Query) -> int:
    check = partial(_refuse_early, runtime)
    return len(runtime.parser.render(query.prompts[0], query.options, check, remote=True).tokens)


def has_grammar(query: Query) -> bool:
    forced = query.options.get("tool_choice") not in (None, "none")
    return forced or bool(query.options.keys() & {"json_schema", "choices", "regex"})


def has_images(query: Query) -> bool:
    """A few bytes can hold an image that takes a second and much memory to decode."""
    contents = (each.get("content") for each in query.prompts[0] if isinstance(each, dict)) if query.chat else ()
    parts = (part for each in contents for part in (each if isinstance(each, list) else [each]))
    kinds = (part.get("type", next(iter(part), "")) for part in parts if isinstance(part, dict))
    return any("image" in str(kind) for kind in kinds)


def _conversation(messages: list[Any]) -> Hashable:
    """A session for a tool loop, so that its next turn starts from the state after the call. Its opening names it.

    A session is resumed only by a prompt that begins with its tokens, so two that open alike merely miss.
    """
    opening = itertools.takewhile(lambda message: message.get("role") != "assistant", messages)
    return hash(tuple(message["content"] for message in plain_messages([*opening, {"role": "assistant"}]))), "tools"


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
            await runtime.driver.wait_async(partial(_any_news, replies, time.monotonic() + BEAT_S))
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


def _any_news(replies: list[Reply], deadline: float) -> bool:
    return any(reply.has_news() for reply in replies) or time.monotonic() >= deadline


def _refuse_early(runtime: Runtime, text: str) -> None:
    """Tokenising the largest body would take many seconds, so stop as soon as the text is clearly too long."""
    most, tokens = runtime.plan.max_sequence_length, 0
    if len(text) > (limit := max(MOST_CHARACTERS * most, ALWAYS_ALLOWED)):
        raise BudgetError(
            f"The prompt has {len(text):,} characters. The longest sequence is {most:,} tokens, and the server reads "
            f"up to {limit:,} characters for it."
        )
    starts = range(0, len(text) - MOST_BLANKS + 1, SLICE)
    if any(text[start : start + MOST_BLANKS].isspace() for start in starts):
        raise RequestError(f"The prompt has over {MOST_BLANKS:,} blank characters in a row.")
    if len(text.encode(errors="replace")) <= max(SURELY_SHORT_BYTES * most, SLICE):
        return
    for start in range(0, len(text), SLICE):
        tokens += len(runtime.tokenizer.encoding(text[start : start + SLICE], False)) - 16  # a cut may split a token
        if tokens > most:
            raise BudgetError(f"The prompt has over {tokens:,} tokens, and the longest sequence is {most:,}.")
