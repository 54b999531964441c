"""Keeps the text of messages and tools from being read as a prompt's own markers, such as <|im_start|>.

Before the template sees a string, each marker in it is broken by a rare character, so neither the template nor the
tokenizer finds one there. Afterwards each stretch that has a break is mended and tokenised as plain text. A chat with
no markers in its text gets the very ids that it would get without this.
"""

import bisect
from collections.abc import Iterable, Mapping
from typing import Any

from qwlab.text.messages import Message, whole_characters
from qwlab.text.tags import CLOSE, END_THINK, OPEN, TAGS, THINK
from qwlab.text.tokenizer import Tokenizer

BREAK = "\u2e3d"  # printable, so that a template's `repr` keeps it; in a text it is doubled


class Escaper:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # Templates look for some tags in a message's text even where the vocabulary has no token for them.
        self._markers = sorted({*tokenizer.markers.values(), *TAGS, "<tool_response>"})
        self._first_letters = {marker[0] for marker in self._markers}

    def message(self, message: Message) -> Message:
        """The system and the assistant may use the tags of thinking and calls, which cannot start a turn."""
        role, content = message["role"], message["content"]
        kept: dict[str, tuple[str, ...]] = {"content": TAGS} if role == "system" else {}
        if role == "assistant":
            # A template takes what precedes </think> for thinking, and may drop it. That is right for a raw reply.
            raw = content.lstrip().startswith(THINK) or f"\n{END_THINK}" in content
            raw = raw and "reasoning_content" not in message
            kept = {"content": TAGS if raw else (OPEN, CLOSE), "reasoning_content": (OPEN, CLOSE)}
        return {key: self.value(item, kept.get(key, ())) for key, item in message.items()}

    def value(self, value: Any, kept: tuple[str, ...] = ()) -> Any:
        """A copy in which every string, a key too, has its markers broken, except those `kept`."""
        if isinstance(value, str):
            text = whole_characters(value).replace(BREAK, BREAK * 2)
            if any(letter in text for letter in self._first_letters):
                for marker in self._markers:
                    text = text if marker in kept else text.replace(marker, marker[0] + BREAK + marker[1:])
            # The template may finish a marker that the text begins, as in <parameter=KEY>.
            start = text.rfind("<", -64) + 1
            if start and ">" not in text[start:] and BREAK not in text[start:]:
                return text[:start] + BREAK + text[start:]
            return text
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        return [self.value(item) for item in value] if isinstance(value, list | tuple) else value


def encode_escaped(tokenizer: Tokenizer, text: str, places: Iterable[int]) -> tuple[list[int], list[int]]:
    """The ids of a rendered prompt, and how many of them lie wholly before each of these `places` in it."""
    encoding = tokenizer.encoding(text, add_special_tokens=False)  # the template writes any BOS itself
    ids, every = encoding.ids, range(len(encoding))
    counts = [bisect.bisect_right(every, at, key=lambda index: encoding.token_to_chars(index)[1]) for at in places]
    if BREAK not in text:
        return ids, counts
    mended: list[int] = []
    moved, first, start = list(counts), 0, 0
    for index in [*(index for index, token in enumerate(ids) if token in tokenizer.markers), len(ids)]:
        end, after = encoding.token_to_chars(index) if index < len(ids) else (len(text), len(text))
        if BREAK in (stretch := text[start:end]):
            spelt = tokenizer.encode_as_text(BREAK.join(part.replace(BREAK, "") for part in stretch.split(BREAK * 2)))
        else:
            spelt = ids[first:index]
        mended += spelt
        for number, count in enumerate(counts):
            if first <= count <= index:
                moved[number] = len(mended) - min(index - count, len(spelt))
        mended += ids[index : index + 1]
        first, start = index + 1, after
    return mended, moved
