"""What a run may say next, under a least length, a thinking budget or a grammar, which starts after the thinking."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qwlab.errors import RequestError
from qwlab.step import ROUND
from qwlab.text.masks import Vocabulary, failure, mask_of
from qwlab.text.stream import unfinished
from qwlab.text.tags import END_THINK, THINK
from qwlab.text.tokenizer import Tokenizer

OPENING, THINKING, ANSWERING = range(3)  # while opening, the reply may yet begin with <think>


@dataclass(frozen=True)
class Grammar:
    vocabulary: Vocabulary
    matcher: Any
    first_mask: bytes


@dataclass(frozen=True)
class Rules:
    """Never changed, so the choices of one request can share them."""

    tokenizer: Tokenizer
    phase: int
    budget: int | None
    grammar: Grammar | None
    least: int = 0  # tokens that come before any stop id
    no_stop: bytes = b""  # the mask for those


class Guide:
    """Told each token of one run. `mask` is for the token after them; empty allows every id."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._phase = rules, rules.phase
        self._left = float("inf") if rules.budget is None else rules.budget
        self._tail = ""  # of the text, while a tag may be forming
        self._forced: list[int] = []
        self._answered, self._owed = False, rules.least
        self.mask = self._long_enough(self._next_mask())

    @property
    def watching(self) -> bool:
        """Whether the next token may change the mask, so that no step can be sent ahead of it."""
        return bool(self._rules.grammar or self._forced or self._owed == 1) or (
            self._phase != ANSWERING and self._left <= 1
        )

    @property
    def allows_drafts(self) -> bool:
        """Whether the mask stays as it is through a round and the one that may be in flight before it."""
        if self.watching or 0 < self._owed <= 2 * ROUND:
            return False
        return self._phase == ANSWERING or self._left > 2 * ROUND

    def push(self, token: int) -> None:
        grammar = self._rules.grammar
        if self._forced:
            del self._forced[0]
        elif self._phase == THINKING:
            self._left -= 1
            if END_THINK in (text := self._tail + self._text(token)):
                self._phase, self._forced = ANSWERING, self._encode("\n\n") if grammar else []
            self._tail = text[unfinished(text, [END_THINK]) :]
        elif self._phase == OPENING and (text := (self._tail + self._text(token)).lstrip()).startswith(THINK):
            self._phase, self._tail = THINKING, ""
        elif self._phase == OPENING and THINK.startswith(text) and not grammar:
            self._tail = text
        else:
            self._phase, self._answered = ANSWERING, True
            if grammar:
                self._matcher.consume_token(token)
        self._owed -= 1
        self.mask = self._long_enough(self._next_mask())

    def _long_enough(self, mask: bytes) -> bytes:
        """Without the stop ids while the reply is too short, unless a grammar allows nothing else."""
        if self._owed <= 0:
            return mask
        if not mask:
            return self._rules.no_stop
        bits = int.from_bytes(mask, "little") & int.from_bytes(self._rules.no_stop, "little")
        return bits.to_bytes(len(mask), "little") if bits else mask

    @cached_property
    def _matcher(self) -> Any:
        """Copied late, since thousands of runs may be waiting."""
        assert self._rules.grammar
        return self._rules.grammar.matcher.deep_copy()

    def _next_mask(self) -> bytes:
        if self._phase == THINKING and self._left <= 0:
            self._phase, self._forced = ANSWERING, self._encode(f"\n{END_THINK}\n\n")
        if self._forced:
            return mask_of(self._forced[:1])
        if not (grammar := self._rules.grammar):
            return b""
        if self._phase == THINKING:
            return grammar.vocabulary.thinking_mask(self._tail.encode())
        if self._phase == OPENING and len(opening := self._encode(THINK)) == 1:
            bits = int.from_bytes(grammar.first_mask, "little") | 1 << opening[0]
            return bits.to_bytes(len(grammar.first_mask), "little")
        if not self._answered:
            return grammar.first_mask
        mask: bytes = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RequestError(f"The reply could not be held to its schema: {failure(self._matcher)}")
        return mask

    def _text(self, token: int) -> str:
        """As the reply's parser sees it: where the closing tag has a token, no other tokens can spell a tag."""
        tokenizer = self._rules.tokenizer
        text = tokenizer.reply_bytes([token]).decode("latin-1")  # the tags are ASCII
        spelt = END_THINK in tokenizer.tag_tokens.values() and token not in tokenizer.tag_tokens
        return text.replace("<", "?") if spelt else text

    def _encode(self, text: str) -> list[int]:
        if grammar := self._rules.grammar:
            return grammar.vocabulary.encode(text.encode())
        return self._rules.tokenizer.encode(text, add_special_tokens=False)
