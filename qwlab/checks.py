"""Checks of a caller's arguments. Each returns the plain Python value, or raises an error that names the argument."""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

from qwlab.errors import RequestError


def whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"{least} or more" if most == math.inf else f"from {least} to {most}"
        raise RequestError(f"{name} must be a whole number, {bounds}; got {value!r:.80}.")
    return int(value)


def real(name: str, value: Any, least: float, most: float) -> float:
    with suppress(OverflowError):
        if not isinstance(value, bool) and isinstance(value, numbers.Real) and least <= float(value) <= most:
            return float(value)
    raise RequestError(f"{name} must be a number from {least:g} to {most:g}; got {value!r:.80}.")


def flag(name: str, value: Any) -> bool:
    plain = value.item() if getattr(value, "ndim", None) == 0 else value  # numpy's True is no int
    if not isinstance(plain, int) or plain not in (0, 1):
        raise RequestError(f"{name} must be True or False; got {value!r:.80}.")
    return bool(plain)


def is_list(value: object) -> bool:
    """Whether iterating gives its items. Text would give characters, and a dict or a table its keys."""
    if isinstance(value, str | bytes | Mapping) or hasattr(value, "columns") or getattr(value, "ndim", 1) == 0:
        return False
    return isinstance(value, Iterable)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that this one may be a slip for."""
    return next(iter(difflib.get_close_matches(str(name)[:100], list(known), 1, cutoff)), None)


def suggest(name: object, known: Collection[str], plural: str) -> str:
    """The end of a message about an unknown name."""
    close = nearest(name, known)
    return f"did you mean {close}?" if close else f"the {plural} are {', '.join(known)}."
