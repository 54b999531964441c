"""Cuts a reply's text into spans, each with the tokens that wrote it and what could have stood in their place."""

import codecs
import math
from collections import deque
from functools import cache, partial
from typing import NamedTuple

from qwlab.engine.reply.completion import Piece
from qwlab.lab.describe import spell
from qwlab.text.stream import TextStream
from qwlab.text.tags import END_THINK, THINK
from qwlab.text.tokenizer import Tokenizer


class Choice(NamedTuple):
    token: int
    spelling: str  # with the bytes of an unfinished character before it
    probability: float | None  # None if the user typed it


class Step(NamedTuple):
    at: int  # the token's index in the reply
    taken: Choice
    likeliest: list[Choice]


class Span(NamedTuple):
    text: str
    thinking: bool
    probability: float | None
    steps: list[Step]  # more than one for a character that is made of several tokens


class Spans:
    """The spans always join to the pieces' text. A character made of several tokens gets their joint probability."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._stream, self._spell = tokenizer, TextStream(tokenizer), cache(partial(spell, tokenizer))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unshown: deque[Span] = deque()  # tokens whose text no piece has carried yet
        self._steps: list[Step] = []  # of a character that is not finished
        self._count, self._logprob = 0, 0.0

    def add(self, piece: Piece) -> list[Span]:
        for token, logprob, top in zip(piece.tokens, piece.logprobs or (), piece.top_logprobs or (), strict=True):
            if data := self._tokenizer.reply_bytes([token]):
                likeliest = [self._choice(*pair) for pair in top.items()]
                self._steps.append(Step(self._count, self._choice(token, logprob), likeliest))
                self._logprob += logprob
                self._utf8.decode(data)
            self._count += 1
            if text := self._stream.push(token):
                if text not in (THINK, END_THINK):
                    self._unshown.append(Span(text, False, _probability(self._logprob), self._steps))
                self._steps, self._logprob = [], 0.0
        return self._cut(piece.reasoning, True) + self._cut(piece.text, False)

    def _choice(self, token: int, logprob: float) -> Choice:
        return Choice(token, self._spell(token, self._utf8.getstate()[0]), _probability(logprob))

    def _cut(self, text: str, thinking: bool) -> list[Span]:
        """A piece is the tokens' text, late and less some tags and blank space, so skip what it lacks."""
        spans, done = [], 0
        while done < len(text) and self._unshown:
            token = self._unshown[0]
            if (start := token.text.find(text[done])) < 0:
                self._unshown.popleft()
                continue
            rest, same = token.text[start:], 1
            while same < min(len(rest), len(text) - done) and rest[same] == text[done + same]:
                same += 1
            spans.append(token._replace(text=rest[:same], thinking=thinking))
            self._unshown[0], done = token._replace(text=rest[same:]), done + same
        return [*spans, Span(text[done:], thinking, None, [])] if done < len(text) else spans


def _probability(logprob: float) -> float | None:
    return None if math.isnan(logprob) else round(math.exp(logprob), 4)
