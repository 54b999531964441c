"""Reads `.env`. A line that was meant for us either takes effect or raises; other programs' lines are left alone."""

import io
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from qwlab.checks import nearest
from qwlab.errors import ConfigError
from qwlab.textfile import expand_variables, read_text

log = logging.getLogger("qwlab")
_LIMITS = ("MAX_GPU_MEMORY_GB", "SAFETY_MARGIN_GB", "NUM_GPU_BLOCKS")  # a slip in one of these would lift the limit


def read_env_file(path: Path, keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """The value of each of `keys` that the file sets, and its place. Of two lines the later wins, as in a shell."""
    from dotenv.parser import parse_stream

    found: dict[str, tuple[str, str]] = {}
    variables: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(read_text(path, ConfigError, errors="replace"))):
        statement = binding.original.string.lstrip()  # dotenv counts the blank lines before it as part of it
        line = binding.original.line + binding.original.string.removesuffix(statement).count("\n")
        key = (binding.key or "").upper()
        where = f"{key} in {path}, line {line}"
        if binding.value is None or key not in keys:
            unread = statement.upper() if binding.value is None else key
            if lost := re.search(rf"(?m)^[^#=\n]*?(?<![\w.-])({'|'.join(keys)})(?![\w.-])", unread):
                advice = f"Write it as {lost[1]}=value, and close every quote."
                raise ConfigError(f"{lost[1]} in {path}, line {line} cannot be read. {advice}")
        if binding.key is None or binding.value is None:
            continue
        try:
            value = _value(statement.partition("=")[2].lstrip(" \t"), binding.value, variables | dict(os.environ))
        except (KeyError, ValueError) as error:
            cause = f"the variable {error} is not set" if isinstance(error, KeyError) else error
            if key in keys:
                raise ConfigError(f"{where}: {cause}.") from None
            found[key] = "", where
        else:
            variables[binding.key], found[key] = value, (value, where)

    for key in sorted(found.keys() - keys):
        _mention_slip(key, found[key][1], keys, found)
    return found


def _value(typed: str, parsed: str, variables: dict[str, str]) -> str:
    """What was meant, from the text after the = and dotenv's reading of it."""
    if quoted := re.match(r"""(?s)(["'])((?:\\.|[^\\])*?)\1""", typed):
        # The backslashes of a Windows path are not escapes: "C:\new" holds no line break.
        value = quoted[2] if "\\" in re.sub(r"""\\[\\"']""", "", quoted[2]) else parsed
    elif re.search(r""""|(?<!\w)'.*'""", parsed):  # after a letter it is an apostrophe
        raise ValueError("a quote is inside the value. Put the quotes around all of it")
    else:
        value = "" if parsed.startswith("#") else parsed.replace("\\ ", " ")
    if "\n" in value:
        raise ValueError("the quote is not closed on that line")
    if "\ufffd" in value:
        raise ValueError("the value is not UTF-8. Save the file with the UTF-8 encoding")
    return value if typed.startswith("'") else expand_variables(re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", value), variables)


def _mention_slip(key: str, where: str, keys: Collection[str], present: Collection[str]) -> None:
    if key == "QWLAB_API_KEY" and not os.environ.get(key):  # or a server would be open while thought closed
        log.warning("%s has no effect. Set it in the environment, or pass --api-key.", where)
    key = re.sub(r"\W", "_", key).removeprefix("QWLAB_")
    # Other programs' keys tend to differ from ours by a word at one end: NVIDIA_VISIBLE_DEVICES, DEVICE_ID.
    alike = [ours for ours in keys if key[:2] in (ours[:2], ours.removeprefix("MAX_")[:2]) and f"{ours}_" not in key]
    alike = [ours for ours in alike if "IM" in key or "IMAGE" not in ours]  # MAX_TOKENS is a client's
    if (meant := nearest(key, alike, 0.73)) and meant not in present:
        if meant in _LIMITS and key[0] == meant[0] and nearest(key, [meant], 0.84):
            raise ConfigError(f"{where} is not a setting; did you mean {meant}?")
        log.warning("%s is not a setting; did you mean %s?", where, meant)
