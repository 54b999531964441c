"""Writing to a terminal. Text from a model, a file or a user is shown and never obeyed."""

import os
import re
import sys
from typing import TextIO

# Every control character but tab and line feed, and the marks that reorder what follows them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Control characters spelt out, as in \\x1b. It goes a character at a time, so a stream may be cut anywhere."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def write(stream: TextIO, text: str, *, dim: bool = False) -> None:
    text = harmless(text)
    if dim and text and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        text = f"\x1b[2m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


def say(line: object) -> None:
    write(sys.stdout, f"{line}\n")


def note(line: str, *, dim: bool = False) -> None:
    write(sys.stderr, f"{line}\n", dim=dim)
