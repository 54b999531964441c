"""Text and JSON as editors save them. Each function raises the `error` that it is given, naming the file."""

import json
import os
import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from qwlab.errors import QwlabError
from qwlab.fields import warn_once

COMMENT_KEYS = ("comment", "_comment", "$comment", "//")
# Strings come first, so that a URL's // is left alone.
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|(?://|#)[^\n]*|/\*.*?\*/|[\xa0\u200b\ufeff]', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[]}])')


def read_text(path: Path | str, error: type[QwlabError], *, max_bytes: int = 2**28, errors: str = "strict") -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    return decode(data, path, error, max_bytes=max_bytes, errors=errors)


def decode(data: bytes, where: Path | str, error: type[QwlabError], *, max_bytes: int, errors: str = "strict") -> str:
    """From UTF-8 or UTF-16, with or without a byte-order mark. Every line then ends in a line feed."""
    if len(data) > max_bytes:
        raise error(f"{where} is over {max_bytes >> 20:,} MiB, which is the most that is read. Is it the right file?")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors)
    except UnicodeDecodeError as cause:
        line = data[: cause.start].decode(encoding, "ignore").count("\n") + 1
        raise error(f"{where}, line {line} is not valid {cause.encoding}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise error(f"{where} is not text, or mixes UTF-8 with UTF-16. Save it as UTF-8 text.")
    return re.sub(r"\r+\n|\r", "\n", text.removesuffix("\x1a"))  # Windows' `copy` ends a file with Ctrl-Z


def parse_json(
    text: str, where: Path | str, error: type[QwlabError], *, repeatable: Container[str] | None = None
) -> Any:
    """Comments and trailing commas are allowed. A key may come twice if the values agree, or one is null.

    Otherwise the later counts, as in transformers, with a warning. With `repeatable`, any other key is an error.
    """

    def merge(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if content.get(key) is None:
                content[key] = value
            elif value not in (None, content[key]) and key not in COMMENT_KEYS:
                problem = f"{where} has the key {key!r} twice in one object."
                if repeatable is None:
                    warn_once(f"{problem} The later one is used.")
                elif key not in repeatable:
                    raise error(f"{problem} Remove or rename one.")
                content[key] = value
        return content

    def blank(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    try:
        try:
            return json.loads(text, object_pairs_hook=merge)
        except json.JSONDecodeError:  # only now, since the patterns are slow on an index of 100,000 tensors
            return json.loads(_LAST_COMMA.sub(blank, _COMMENT.sub(blank, text)), object_pairs_hook=merge)
    except json.JSONDecodeError as cause:
        hint = " Write each backslash twice." if "escape" in cause.msg else ""
        hint += ' Use straight double quotes (").' * cause.doc.startswith(tuple("'“”„‘"), cause.pos)
        hint += " JSON writes true, false and null." * cause.doc.startswith(("True", "False", "None"), cause.pos)
        hint += " Remove the lines of backticks." * cause.doc.startswith("```", cause.pos)
        hint += " The file is empty." * (not cause.doc.strip())
        place = f"{where}, line {cause.lineno}, column {cause.colno}"
        raise error(f"{place} is not valid JSON: {cause.msg.removesuffix(' at')}.{hint}") from None
    except (ValueError, RecursionError) as cause:
        raise error(f"{where} is not valid JSON: {cause}.") from None
