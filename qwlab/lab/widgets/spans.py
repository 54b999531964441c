"""Cuts a reply's text into spans, each with the probability of the token that wrote it."""

import math
from collections import deque
from functools import cache
from typing import Any, NamedTuple

from qwlab.engine.reply.completion import Piece
from qwlab.text.stream import TextStream
from qwlab.text.tags import END_THINK, THINK
from qwlab.text.tokenizer import Tokenizer


class Span(NamedTuple):
    text: str
    thinking: bool
    probability: float | None
    likeliest: list[tuple[str, float]]


class Spans:
    """The spans always join to the pieces' text. A character made of several tokens gets their joint probability."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._stream, self._spell = TextStream(tokenizer), cache(tokenizer.decode)
        self._unshown: deque[list[Any]] = deque()  # of tokens: the text not yet seen in a piece, and the two figures
        self._logprob = 0.0

    def add(self, piece: Piece) -> list[Span]:
        for token, logprob, top in zip(piece.tokens, piece.logprobs or (), piece.top_logprobs or (), strict=True):
            self._logprob += logprob
            if text := self._stream.push(token):
                likeliest = [(self._spell(id_), _probability(value)) for id_, value in top.items()]
                if text not in (THINK, END_THINK):
                    self._unshown.append([text, _probability(self._logprob), likeliest])
                self._logprob = 0.0
        return self._cut(piece.reasoning, True) + self._cut(piece.text, False)

    def _cut(self, text: str, thinking: bool) -> list[Span]:
        """A piece is the tokens' text, late and less some tags and blank space, so skip what it lacks."""
        spans = []
        while text and self._unshown:
            token = self._unshown[0]
            if (start := token[0].find(text[0])) < 0:
                self._unshown.popleft()
                continue
            rest, same = token[0][start:], 1
            while same < min(len(rest), len(text)) and rest[same] == text[same]:
                same += 1
            spans.append(Span(text[:same], thinking, *token[1:]))
            text, token[0] = text[same:], rest[same:]
        return [*spans, Span(text, thinking, None, [])] if text else spans


def _probability(logprob: float) -> float:
    return round(math.exp(logprob), 4)
