"""A reply that goes on from one of another reply's tokens, with something else in its place."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion, Piece
from qwlab.engine.reply.streams import PieceStream
from qwlab.engine.request.guide import THINKING, Rules
from qwlab.engine.request.parser import CHAT_OPTIONS
from qwlab.errors import RequestError
from qwlab.text.stream import TextStream
from qwlab.text.tags import END_THINK, THINK


class Branch:
    """Keeps `reply`'s tokens before index `at`, adds `choice` (an id or text), and generates the rest.

    The engine continues plain ids, and so finds them in its prefix cache. The pieces and the completion cover the whole
    reply, parsed as a chat's. `reply` and `options` must have `logprobs`.
    """

    def __init__(
        self, engine: InferenceEngine, messages: Any, reply: Completion, at: int, choice: int | str, **options: Any
    ) -> None:
        runtime, tokenizer = engine.runtime, engine.tokenizer
        chat = runtime.parser.read(messages, options, chat=True)
        rules, self._stop_ids = chat.options.rules, chat.options.sampling.stop_ids
        if rules and rules.grammar:
            raise RequestError("A reply that follows a schema or a forced tool call cannot be branched.")
        assert chat.reply_parser and reply.logprobs is not None and reply.top_logprobs is not None
        self._text, self._parser = TextStream(tokenizer, chat.options.stop, chat.tokens[-8:]), chat.reply_parser
        self._pieces: list[Piece] = []
        self._prompt_ids = chat.tokens

        at = whole("The token's index", at, 0, len(reply.tokens) - 1)
        if isinstance(choice, str):
            chosen = tokenizer.encode(choice, add_special_tokens=False)
        else:
            chosen = [whole("A token's id", choice, 0, runtime.spec.vocab_size - 1)]
        if not chosen:
            raise RequestError("A branch needs a token, or text that is not empty.")
        tokens, typed = reply.tokens[:at] + chosen, len(chosen) - 1
        known = reply.top_logprobs[at] | {reply.tokens[at]: reply.logprobs[at]}
        logprobs = [*reply.logprobs[:at], known.get(chosen[0], math.nan), *[math.nan] * typed]
        self._kept = self._parse(tokens, logprobs, [*reply.top_logprobs[: at + 1], *[{}] * typed])

        plain = {name: value for name, value in options.items() if name not in (*CHAT_OPTIONS, "thinking_budget")}
        self._ended = tokens[-1] in self._stop_ids or self._text.stopped
        if self._ended:
            plain["max_new_tokens"] = 0
        request = runtime.parser.read(chat.tokens + tokens, plain, chat=False)
        if rules and rules.budget is not None:
            text = tokenizer.decode(tokens)
            if END_THINK not in text and (rules.phase == THINKING or text.lstrip().startswith(THINK)):
                left = Rules(tokenizer, THINKING, max(rules.budget - len(tokens), 0), None)
                request = request._replace(options=replace(request.options, rules=left))
        self.stream = PieceStream(runtime, runtime.submit(request))

    def __iter__(self) -> Iterator[Piece]:
        yield self._kept
        for piece in self.stream:
            yield self._parse(piece.tokens, piece.logprobs or [], piece.top_logprobs or [])

    def finish(self) -> Completion:
        """The whole reply. Its timings and its counts of prompt tokens are those of the part that was generated."""
        new = self.stream.completion
        seen = sum(len(piece.tokens) for piece in self._pieces[1:])  # a stop may leave tokens that no piece carried
        self._parse(new.tokens[seen:], (new.logprobs or [])[seen:], (new.top_logprobs or [])[seen:])
        ending = "stop" if self._ended else new.finish_reason
        reasoning, text = self._parser.finish(
            self._text.finish(), turn_ended=ending == "stop" and not self._text.stopped
        )
        self._pieces.append(Piece(text, reasoning, []))
        return replace(
            new,
            text="".join(piece.text for piece in self._pieces),
            reasoning="".join(piece.reasoning for piece in self._pieces),
            tool_calls=list(self._parser.tool_calls),
            tokens=[token for piece in self._pieces for token in piece.tokens],
            logprobs=[value for piece in self._pieces for value in piece.logprobs or ()],
            top_logprobs=[top for piece in self._pieces for top in piece.top_logprobs or ()],
            finish_reason=ending,
            prompt_ids=self._prompt_ids,
        )

    def _parse(self, tokens: list[int], logprobs: list[float], tops: list[dict[int, float]]) -> Piece:
        spoken = tokens[:-1] if tokens and tokens[-1] in self._stop_ids else tokens
        reasoning, text = self._parser.read(self._text, spoken)
        self._pieces.append(Piece(text, reasoning, tokens, None, logprobs, tops))
        return self._pieces[-1]
