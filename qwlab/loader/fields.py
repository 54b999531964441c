"""Typed reads of a checkpoint's JSON settings, so that a bad field is named rather than met later as a TypeError."""

import math
import re
from dataclasses import dataclass
from typing import Any, TypeVar

from qwlab.checks import nearest
from qwlab.errors import CheckpointError
from qwlab.textfile import warn_once

T = TypeVar("T")
_KNOWN = ("eos_token_ids",)  # spelt nearly as a key of ours, and meant


@dataclass(frozen=True)
class Fields:
    """One JSON object. A null counts as absent, and a field without a default is required."""

    values: dict[str, Any]
    where: str = "config.json"

    def has(self, key: str) -> bool:
        if self.values.get(key) is not None:
            return True
        spelt = {name.lower().replace("-", "_"): name for name in self.values if name not in (key, *_KNOWN)}
        if slip := nearest(key, spelt, 0.93):  # any lower, and eos_token_id would pass for eot_token_id
            # Only a warning, since these files hold many keys of other programs.
            warn_once(f"{self.where} has `{spelt[slip]}`, which is not read; did you mean `{key}`?")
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

    def choice(self, key: str, known: tuple[str, ...]) -> str:
        """The first is the default."""
        value = self.get(key, str, known[0]).lower()
        self.require(value in known, key, f"qwlab takes only {', '.join(known)}")
        return value

    def pattern(self, source: str) -> re.Pattern[str]:
        try:
            return re.compile(source)
        except re.error as error:
            raise CheckpointError(f"{self.where}: {source!r} is not a regular expression: {error}.") from None

    def section(self, key: str) -> "Fields":
        return Fields(self.get(key, dict, {}), f"{self.where} ({key})")

    def require(self, condition: bool, key: str, reason: str) -> None:
        if not condition:
            raise CheckpointError(f"{self.where}: `{key}` is {self.values.get(key)!r}, but {reason}.")
