"""The tags that frame a reply's thinking and calls.

Most vocabularies have a token for each, and then only that token counts: the same letters in other tokens are prose.
On its way through the parser a tag that counts is *marked*. Its "<" is swapped for a lone surrogate, which no decoded
text can hold, so marked and plain text have the same length.
"""

TAGS = THINK, END_THINK, OPEN, CLOSE = "<think>", "</think>", "<tool_call>", "</tool_call>"
MARK = "\udb80"


def marked(tag: str) -> str:
    return MARK + tag[1:]


def plain(text: str) -> str:
    return text.replace(MARK, "<")
