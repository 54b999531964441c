"""Tokens to text as they arrive. The pieces always join to the text of the whole reply, cut at its first stop."""

import codecs
from collections.abc import Iterable, Sequence

from qwlab.text.tags import marked, plain
from qwlab.text.tokenizer import Tokenizer


def unfinished(text: str, markers: Iterable[str]) -> int:
    """Where the tail of `text` that more text could turn into one of `markers` begins; `len(text)` if there is none."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
        while 0 <= start < earliest and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            earliest = min(earliest, start)
    return earliest


class TextStream:
    """One reply's text. No `stop` is empty. `context`, the prompt's end, decides whether a leading space is kept."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), context: Sequence[int] = ()) -> None:
        self.stopped, self.stop_string = False, ""
        self._tokenizer = tokenizer
        self._stop = stop
        self._first = not any(map(tokenizer.is_shown, reversed(context)))
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, token: int) -> str:
        """The text that this token makes safe to show: whole characters that cannot be part of a stop string."""
        return self.extend([token])

    def ends_at(self, token: int) -> bool:
        """As `push`, for a caller that only asks whether a stop string is complete."""
        self.push(token)
        return self.stopped

    def extend(self, tokens: Sequence[int], tag: str = "") -> str:
        """As `push` for each of them. `tag` says that the last is that tag's own token, and has it marked."""
        if self.stopped:
            return ""
        head = b""
        if self._first:
            shown = (n for n, token in enumerate(tokens) if self._tokenizer.is_shown(token))
            if (index := next(shown, None)) is None:
                return ""
            head, tokens = self._tokenizer.token_bytes(tokens[index], first=True), tokens[index + 1 :]
            self._first = False
        text = self._utf8.decode(head + self._tokenizer.reply_bytes(tokens))
        if tag and text.endswith(tag):
            text = text.removesuffix(tag) + marked(tag)
        return self._release(text, final=False) if self._stop else text

    def finish(self) -> str:
        """What was held back, now that no more tokens will come."""
        return "" if self.stopped else self._release(self._utf8.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        text = self._held + new
        letters = plain(text)
        # The stop that is complete first wins, so the result does not depend on how the text fell into tokens.
        matches = [(start + len(stop), start, stop) for stop in self._stop if (start := letters.find(stop)) >= 0]
        if matches:
            self.stopped, (_, start, self.stop_string) = True, min(matches)
            return text[:start]
        cut = len(text) if final else unfinished(letters, self._stop)
        self._held = text[cut:]
        return text[:cut]
