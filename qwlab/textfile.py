"""Text and JSON as editors save them. Each function raises the `error` that it is given, naming the file."""

import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from qwlab.errors import QwlabError

MAX_BYTES = 2**28
# Strings come first, so that a URL's // is left alone.
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|(?://|#)[^\n]*|/\*.*?\*/', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[]}])')
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")


def read_text(
    path: Path | str, error: type[QwlabError], *, errors: str = "strict", stream: IO[bytes] | None = None
) -> str:
    """From UTF-8 or UTF-16, with every line ending in a line feed. With `stream`, `path` is only its name."""
    try:
        with nullcontext(stream) if stream else open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise error(f"{path} is over {MAX_BYTES >> 20} MiB, which is the most that is read. Is it the right file?")
        text = data.decode(json.detect_encoding(data), errors)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    except UnicodeDecodeError as cause:
        raise error(f"{path} is not valid {cause.encoding} at byte {cause.start:,}. Save it as UTF-8 text.") from None
    if "\0" in text:
        raise error(f"{path} is not text, or mixes UTF-8 with UTF-16. Save it as UTF-8 text.")
    return re.sub(r"\r\n?", "\n", text)


def parse_json(text: str, where: Path | str, error: type[QwlabError]) -> Any:
    """Comments and trailing commas are allowed. Of a key that comes twice, the later value that is not null counts."""

    def merge(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) == len(pairs):
            return content
        content |= {key: value for key, value in pairs if value is not None}
        for key, value in pairs:
            if value not in (None, content[key]):
                warn_once(f"{where} has the key {key!r} twice in one object. The later one is used.")
        return content

    def blank(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    try:
        with suppress(json.JSONDecodeError):  # The patterns would take seconds on an index of 100,000 tensors.
            return json.loads(text, object_pairs_hook=merge)
        return json.loads(_LAST_COMMA.sub(blank, _COMMENT.sub(blank, text)), object_pairs_hook=merge)
    except (ValueError, RecursionError) as cause:
        raise error(f"{where} is not valid JSON: {cause}.") from None


def expand_variables(text: str, variables: Mapping[str, str]) -> str:
    """Fills in ${NAME} and ${NAME:-default}. A name that is not set raises KeyError."""
    return _VARIABLE.sub(lambda use: variables[use[1]] if use[2] is None else variables.get(use[1]) or use[2], text)


@lru_cache(256)  # a server's clients can cause any number of messages
def warn_once(message: str) -> None:
    logging.getLogger("qwlab").warning("%s", message)
