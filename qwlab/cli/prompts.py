"""Prompts from files and standard input, however they were saved."""

import sys

from qwlab.errors import RequestError
from qwlab.textfile import decode, read_text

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
    if name == STDIN:
        try:
            data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        except OSError as error:  # as under nohup
            raise RequestError(f"Cannot read standard input: {error.strerror}.") from None
        text = decode(data, where, RequestError, max_bytes=MAX_BYTES)
    else:
        text = read_text(name, RequestError, max_bytes=MAX_BYTES)
    # Files that were joined carry a byte-order mark at each seam.
    lines = [line.lstrip("\ufeff") for line in text.split("\n")]
    if not any(line.strip() for line in lines):
        raise RequestError(f"{where} is empty, so there is no prompt.")
    return lines


def stdin_is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
