"""Prompts from files and standard input, however they were saved."""

import json
import re
import sys
from pathlib import Path

from qwlab.errors import RequestError

STDIN = "-"
MAX_BYTES = 256 * 2**20


def read_prompt(name: str) -> str:
    """A whole file, less the blank lines at its ends: a last line feed would change what the model continues."""
    lines = _read_lines(name)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1])


def read_prompt_lines(name: str) -> list[str]:
    """Each line that is not blank, less the spaces at its end."""
    return [line.rstrip() for line in _read_lines(name) if line.strip()]


def _read_lines(name: str) -> list[str]:
    where = "Standard input" if name == STDIN else name
    try:
        if name == STDIN:
            data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        else:
            with Path(name).expanduser().open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise RequestError(f"{where} is over {MAX_BYTES >> 20} MiB, which is the most that is read as prompts.")
    encoding = json.detect_encoding(data)  # knows the byte-order marks, and UTF-16 without one
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise RequestError(f"{where}, line {line} is not valid {error.encoding}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise RequestError(f"{where} is not text. Save it as UTF-8 text.")
    # Files that were joined carry a byte-order mark at each seam.
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r*\n|\r", text.removesuffix("\x1a"))]
    if not any(line.strip() for line in lines):
        raise RequestError(f"{where} is empty, so there is no prompt.")
    return lines


def stdin_is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
