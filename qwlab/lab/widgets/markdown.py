"""A model's Markdown as HTML that can neither run nor load anything: tags, links and images stay as their text."""

import re

from markdown_it import MarkdownIt

_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False, "breaks": True})
    .enable(["table", "strikethrough"])
    .disable(["link", "image", "autolink", "reference", "entity"])
)


class Blocks:
    """A text that grows, as `html` for each top-level block. Only the last is parsed again, which keeps it cheap."""

    def __init__(self, text: str = "") -> None:
        self.html: list[str] = []
        self._settled, self._tail = 0, ""
        self.add(text)

    def add(self, text: str) -> int:
        """Returns the index of the first block that may have changed."""
        self._tail += text
        first, tokens = self._settled, _MARKDOWN.parse(self._tail)
        starts = [index for index, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
        blocks = [tokens[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
        self.html[first:] = [_MARKDOWN.renderer.render(block, _MARKDOWN.options, {}) for block in blocks]
        if blocks and (lines := blocks[-1][0].map):
            self._settled = len(self.html) - 1
            self._tail = "\n".join(re.split(r"\r\n?|\n", self._tail)[lines[0] :])
        return first
