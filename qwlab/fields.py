"""Typed reads of a checkpoint's JSON settings, so that a bad field is named rather than met later as a TypeError."""

import logging
import math
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from qwlab.errors import CheckpointError

T = TypeVar("T")


@dataclass(frozen=True)
class Fields:
    """One JSON object. A null counts as absent, and a field without a default is required."""

    values: dict[str, Any]
    where: str = "config.json"

    def has(self, key: str) -> bool:
        if self.values.get(key) is not None:
            return True
        for name in self.values:
            if name != key and _is_slip(name.lower().replace("-", "_"), key):
                # Only a warning, since these files hold many keys of other programs.
                warn_once(f"{self.where} has `{name}`, which is not read; did you mean `{key}`?")
        return False

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values[key] if self.has(key) else default
        if value is None:
            raise CheckpointError(f"{self.where} lacks `{key}`.")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise CheckpointError(f"{self.where}: `{key}` should be of type {kind.__name__}, but is {value!r}.")
        return value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, int, default)
        self.require(value > 0, key, "it must be positive")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, float, default)
        self.require(0 < value < math.inf, key, "it must be positive and finite")
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), f"{self.where} ({key})")

    def require(self, condition: bool, key: str, reason: str) -> None:
        if not condition:
            raise CheckpointError(f"{self.where}: `{key}` is {self.values.get(key)!r}, but {reason}.")


def _is_slip(name: str, key: str) -> bool:
    """A letter too many, too few or out of place. A wrong one does not count: eos_token_id is beside eot_token_id."""
    short, long = sorted((name, key), key=len)
    one_more = len(short) > 4 and any(long[:at] + long[at + 1 :] == short for at in range(len(long)))
    return one_more or sorted(name) == sorted(key)


@cache
def warn_once(message: str) -> None:
    logging.getLogger("qwlab").warning("%s", message)
