"""Prompts from files and standard input."""

import io
import json
import re
import sys
from typing import Any

from qwlab.errors import RequestError
from qwlab.textfile import read_text

STDIN = "-"


def read_prompt(name: str) -> str:
    """A whole file, less the blank lines at its ends: a last line feed would change what the model continues."""
    text = _read(name)
    return re.sub(r"\A\s*\n", "", text.rstrip()) + text[len(text.rstrip()) :].partition("\n")[0]


def read_prompt_lines(name: str) -> list[str]:
    return [line.rstrip() for line in _read(name).split("\n") if line.strip()]


def read_jsonl(name: str) -> list[dict[str, Any]]:
    """Each line as an item of a batch: a "prompt" or "messages", and its own options."""
    items = []
    for number, line in enumerate(_read(name).split("\n"), 1):
        if line.strip():
            try:
                item = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"{name}, line {number} is not valid JSON: {error}.") from None
            items.append({"prompt": item} if isinstance(item, str) else item)
            if not isinstance(items[-1], dict) or ("prompt" in items[-1]) == ("messages" in items[-1]):
                raise RequestError(f'{name}, line {number} must be an object with either "prompt" or "messages".')
    return items


def stdin_is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def _read(name: str) -> str:
    name, stream = (
        ("standard input", sys.stdin.buffer if sys.stdin else io.BytesIO()) if name == STDIN else (name, None)
    )
    if not (text := read_text(name, RequestError, stream=stream)).strip():
        raise RequestError(f"There is no prompt: {name} is empty.")
    return text
