"""Reading and writing the versioned JSON files that hold results."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qwlab.errors import ConfigError


@contextmanager
def reading(path: Path | str, newest: int, otherwise: str) -> Iterator[dict[str, Any]]:
    """The file's object. If it is not what the block expects, the error says the path and then `otherwise`."""
    try:
        stored = json.loads(Path(os.path.expanduser(path)).read_bytes())
        if stored["version"] > newest:
            raise ConfigError(f"{path} was written by a later qwlab (format {stored['version']}). Upgrade.")
        yield stored
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path} {otherwise}: {error!r}") from None


def write_whole(path: Path | str, text: str) -> None:
    """A full disk or an interrupt leaves the old file as it was."""
    target = Path(os.path.expanduser(path))
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_text(text)
            return
        partial = Path(f"{target.resolve()}.partial")
        partial.write_text(text)
        partial.replace(target.resolve())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
