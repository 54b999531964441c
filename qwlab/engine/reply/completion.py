"""A run's tokens as the user gets them: pieces of text, and a Completion."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qwlab.engine.sequence import Run
from qwlab.probes import Readings
from qwlab.text.parse import ReplyParser
from qwlab.text.stream import TextStream
from qwlab.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Timings:
    """Seconds from the call, and the rate after the first token. None where there was no such token."""

    queued_s: float
    first_token_s: float | None
    total_s: float
    tokens_per_s: float | None


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    tokens: list[int] = field(repr=False)  # with the stop id, if one ended it
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    timings: Timings
    logprobs: list[float] | None = field(default=None, repr=False)
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)  # id to value, likeliest first
    prompt_logprobs: list[float] | None = field(default=None, repr=False)  # of each prompt token but the first
    error: str | None = None  # why an item of a batch has finish_reason "abort"
    probes: Readings | None = field(default=None, repr=False, compare=False)
    prompt_ids: list[int] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        return self.text


class Usage(NamedTuple):
    """In tokens."""

    prompt: int
    cached: int
    completion: int
    reasoning: int = 0  # of the completion


@dataclass(frozen=True)
class Piece:
    """What is new since the last piece. Only the last has a `finish_reason` and a `usage`."""

    text: str
    reasoning: str
    tokens: list[int]
    finish_reason: str | None = None
    logprobs: list[float] | None = field(default=None, repr=False)  # of `tokens`, if they were asked for
    top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each comes once, whole
    prompt_logprobs: list[float] | None = field(default=None, repr=False)  # these two come with the first piece
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)
    usage: Usage | None = field(default=None, repr=False)
    stop: str | None = field(default=None, repr=False)  # the stop string that ended the reply


class Reply:
    """Where tokens become text. That is done in the reader's thread, when it asks, so it never holds up a step."""

    def __init__(self, run: Run, tokenizer: Tokenizer, parser: ReplyParser | None) -> None:
        self.run, self._parser = run, parser
        self._text = text_stream(run, tokenizer) if tokenizer.available else None
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self.tokens: list[int] = []
        self._calls_given = 0
        self.ended = False
        if parser and parser.one_call:
            run.ends_at = _ends_at_a_call(text_stream(run, tokenizer), copy.deepcopy(parser))

    def has_news(self) -> bool:
        run = self.run
        return not self.ended and bool(run.finish_reason or len(run.sequence.tokens) > run.start + len(self.tokens))

    def piece(self) -> Piece:
        run = self.run
        seen, stop_ids = len(self.tokens), run.options.sampling.stop_ids
        ending = run.finish_reason is not None and not self.ended  # asked first, as a step may be adding tokens
        tokens = run.sequence.tokens[run.start + seen : run.limit]
        self.tokens += tokens
        said = tokens[:-1] if tokens and tokens[-1] in stop_ids else tokens
        reasoning, text = self._spell(said, ending)
        self.ended |= ending
        self._content.append(text)
        self._reasoning.append(reasoning)
        extras: dict[str, Any] = {}
        if run.options.logprobs is not None:
            new = slice(seen, len(self.tokens))
            extras |= {"logprobs": run.logprobs[new], "top_logprobs": run.top_logprobs[new]}
        if run.options.prompt_logprobs and not seen:
            extras |= {"prompt_logprobs": run.prompt_logprobs, "prompt_top_logprobs": run.prompt_top_logprobs}
        if self._parser and (calls := self._parser.tool_calls[self._calls_given :]):
            extras["tool_calls"], self._calls_given = calls, self._calls_given + len(calls)
        if ending:
            thought = self._parser.reasoning_tokens if self._parser else 0
            usage = Usage(run.start, run.cached_tokens, len(self.tokens), thought)
            stop = self._text.stop_string if self._text and self._text.stopped else None
            extras |= {"finish_reason": self._finish_reason(), "usage": usage, "stop": stop}
        return Piece(text, reasoning, tokens, **extras)

    def completion(self) -> Completion:
        """The run must have finished."""
        if not self.ended:
            self.piece()
        run, asked = self.run, self.run.options.logprobs
        return Completion(
            text="".join(self._content),
            reasoning="".join(self._reasoning),
            tool_calls=list(self._parser.tool_calls) if self._parser else [],
            tokens=self.tokens,
            finish_reason=self._finish_reason(),
            prompt_tokens=run.start,
            cached_tokens=run.cached_tokens,
            timings=timings(run),
            logprobs=None if asked is None else run.logprobs,
            top_logprobs=None if asked is None else run.top_logprobs,
            prompt_logprobs=run.prompt_logprobs if run.options.prompt_logprobs else None,
            error=str(run.error) if run.error else None,
            probes=run.recorder.readings(run.sequence.tokens) if run.recorder else None,
            prompt_ids=run.sequence.tokens[: run.start],
        )

    def _spell(self, tokens: list[int], ending: bool) -> tuple[str, str]:
        """The new reasoning and the new text."""
        stream, parser = self._text, self._parser
        if not stream:
            return "", ""
        if not parser:
            return "", stream.extend(tokens) + (stream.finish() if ending else "")
        reasoning, text = parser.read(stream, tokens)
        if not ending:
            return reasoning, text
        rest = parser.finish(stream.finish(), turn_ended=self.run.finish_reason == "stop" and not stream.stopped)
        return reasoning + rest[0], text + rest[1]

    def _finish_reason(self) -> str:
        reason = self.run.finish_reason
        assert reason is not None
        return "tool_calls" if reason == "stop" and self._parser and self._parser.tool_calls else reason


def text_stream(run: Run, tokenizer: Tokenizer) -> TextStream:
    """The loop has one to find stop strings at once, and a Reply another, which may lag far behind."""
    return TextStream(tokenizer, run.options.stop, run.sequence.tokens[max(run.start - 8, 0) : run.start])


def _ends_at_a_call(stream: TextStream, parser: ReplyParser) -> Callable[[int], bool]:
    """For the loop: whether this token completes a stop string, or follows the reply's one call.

    The model gets the chance to end its turn itself, which leaves a recurrent state that the next turn can use.
    """

    def ends_at(token: int) -> bool:
        called = bool(parser.tool_calls)
        parser.read(stream, [token])
        return called or stream.stopped

    return ends_at


def timings(run: Run) -> Timings:
    end, first, tokens = run.finished_at or run.queued_at, run.first_token_at, len(run.sequence.tokens) - run.start
    return Timings(
        queued_s=(run.admitted_at or end) - run.queued_at,
        first_token_s=None if first is None else first - run.queued_at,
        total_s=end - run.queued_at,
        tokens_per_s=(tokens - 1) / (end - first) if first and tokens > 1 else None,
    )
