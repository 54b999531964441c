"""Finds and reads `.env`. A line that was meant for us either takes effect or raises; other lines are left alone."""

import difflib
import io
import logging
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from qwlab.errors import ConfigError
from qwlab.textfile import read_text

log = logging.getLogger("qwlab")

_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060]")
_FIRST_WORD = re.compile(r"""\s*(?:(?:export|setx?|env)\s+|\$env:|-\s+)?["'“‘]?([\w-]+)""", re.IGNORECASE)
_QUOTED = re.compile(r"""=\s*(["'])((?:\\.|(?!\1)[^\\])*)\1""")
_VARIABLE = re.compile(r"\$\{(?P<braced>\w+)(?::-(?P<default>[^}]*))?\}|\$(?P<bare>[A-Za-z_]\w*)")
_FOREIGN = ("MODULE_PATH", "MODULES_PATH")  # spelt nearly as ours, but well known elsewhere


class Entry(NamedTuple):
    value: str
    line: int


def find_env_file() -> Path | None:
    """The nearest `.env` in the working folder or above it. A folder of that name is somebody's virtualenv."""
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return None
    candidates = (folder / ".env" for folder in (here, *here.parents))
    return next((path for path in candidates if os.path.exists(path) and not path.is_dir()), None)


def read_env_file(path: Path, keys: Collection[str]) -> dict[str, Entry]:
    """The entries for `keys`, which are upper case. Of two lines with one key the later wins, as in a shell."""
    try:
        from dotenv.parser import parse_stream
    except ImportError:
        raise ConfigError(f"Reading {path} needs python-dotenv. Install it, or pass env_file=False.") from None

    entries: dict[str, Entry] = {}
    others: dict[str, int] = {}
    variables: dict[str, str] = {}
    # Stray bytes of another encoding are kept, since they do no harm in a comment.
    text = _INVISIBLE.sub("", read_text(path, ConfigError, errors="surrogateescape"))
    for binding in parse_stream(io.StringIO(text)):
        # dotenv counts the blank lines before a statement as part of it.
        statement = binding.original.string.lstrip()
        line = binding.original.line + binding.original.string.removesuffix(statement).count("\n")
        key = (binding.key or "").upper()
        if re.match(r"export\s", statement) and not _QUOTED.search(statement):  # a shell takes several on a line
            for later in re.findall(r"\s(\w+)=", (binding.value or "").upper()):
                if later in keys:
                    raise ConfigError(f"{later} in {path}, line {line} cannot be read. Give it a line of its own.")
        if binding.value is None:
            _refuse_our_lines(path, statement, line, keys)
        elif key in keys:
            where = f"{key} in {path}, line {line}"
            value = _literal_value(statement, binding.value, where)
            if "\n" in value:
                raise ConfigError(f"{where}: the quote is not closed on that line.")
            if re.search("[\udc80-\udcff]", value):
                raise ConfigError(f"{where}: the value is not UTF-8. Save the file with the UTF-8 encoding.")
            if not re.search(r"=\s*'", statement):
                value = _expand(value, {**variables, **os.environ}, where)
            entries[key] = Entry(value, line)
            variables[binding.key or ""] = value
        else:
            _refuse_our_lines(path, binding.key or "", line, keys)
            others[key] = line
            variables[binding.key or ""] = _expand(binding.value, {**variables, **os.environ}, None)

    for key, line in others.items():
        where = f"{key} in {path}, line {line}"
        if key not in _FOREIGN and (meant := _near_miss(key, keys)) and meant not in entries:
            raise ConfigError(f"{where} is not a setting; did you mean {meant}?")
        if (meant := _same_words(key, keys)) and meant not in entries:  # no error: other programs use such names too
            log.warning("%s is not a setting; did you mean %s?", where, meant)
        if key == "QWLAB_API_KEY" and not os.environ.get(key):  # or a server would be open while thought closed
            log.warning("%s has no effect. Set it in the environment, or pass --api-key.", where)
    return entries


def _refuse_our_lines(path: Path, statement: str, first_line: int, keys: Collection[str]) -> None:
    """Raise if a statement that gave no value starts a line with one of our keys. An open quote spans several."""
    for line, text in enumerate(statement.split("\n"), first_line):
        if (word := _FIRST_WORD.match(text)) and (key := word[1].upper()) in keys:
            advice = f"Write it as {key}=value, and close every quote"
            if line > first_line:
                advice = f"Close the quote on line {first_line}"
            raise ConfigError(f"{key} in {path}, line {line} cannot be read. {advice}.")


def _literal_value(statement: str, value: str, where: str) -> str:
    """What was meant, where dotenv reads otherwise."""
    if quoted := _QUOTED.match(statement, statement.index("=")):
        # The backslashes of a Windows path are not escapes: "C:\\new" holds no line break.
        return quoted[2] if "\\" in re.sub(r"""\\[\\"']""", "", quoted[2]) else value
    if len(value) > 1 and value[0] in "“„‘" and value[-1] in "”“’":
        return value[1:-1]
    if re.search(r""""|(?<!\w)'.*'""", value):  # after a letter it is an apostrophe
        raise ConfigError(f"{where}: a quote is inside the value. Put the quotes around all of it.")
    return "" if value.startswith("#") else value.replace("\\ ", " ")  # a shell completes a space with a backslash


def _expand(value: str, variables: Mapping[str, str], where: str | None) -> str:
    """Fill in $NAME, ${NAME} and ${NAME:-default}. An unset name is an error in our values, which have a `where`."""

    def fill(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        if match["default"] is not None:
            return variables.get(name) or match["default"]
        if name not in variables and where:
            raise ConfigError(f"{where}: ${name} is not set. For a literal $, put the value in single quotes.")
        return variables.get(name, "")

    return _VARIABLE.sub(fill, value)


def _near_miss(key: str, keys: Collection[str]) -> str | None:
    key = re.sub("[-.]", "_", key).removeprefix("QWLAB_")
    shuffled = [ours for ours in keys if sorted(ours) == sorted(key)]
    for ours in shuffled + difflib.get_close_matches(key, keys, cutoff=0.84):
        # Other programs' keys tend to differ from ours by a whole word: NVIDIA_VISIBLE_DEVICES, MODEL_PATH_2.
        if ours[0] == key[0] and not key.endswith(f"_{ours}") and not key.startswith(f"{ours}_"):
            return ours
    return None


def _same_words(key: str, keys: Collection[str]) -> str | None:
    """A long name of ours with its words shortened or spelt out: MAX_SEQ_LEN, GPU_MEMORY_GB."""

    def stems(name: str) -> list[str]:
        return [word[:3] for word in name.removeprefix("QWLAB_").removeprefix("MAX_").split("_")]

    return next((ours for ours in keys if key.count("_") > 1 and stems(ours) == stems(key)), None)
