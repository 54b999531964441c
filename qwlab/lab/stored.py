"""Results that carry their conditions, and can be saved and drawn again without the machine that made them.

It does not import torch at the top, since the benchmark counts that import in the time to start.
"""

import datetime
import json
import logging
import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Self

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.describe import count
from qwlab.report import Report

MARKER = "random_weights.json"  # a checkpoint with this file has random weights

Table = list[dict[str, Any]]


@dataclass(frozen=True)
class Conditions:
    model: str
    weights: str  # real or random
    machine: str
    dtype: str
    kernels: str
    date: str
    versions: dict[str, str]
    speculation: str = "off"

    @classmethod
    def of(cls, engine: InferenceEngine) -> Self:
        engine.memory()  # raises unless the engine is ready
        status, folder = engine.status(), engine.folder
        assert folder and status.device and status.dtype and status.kernels
        return cls.now(status.model, folder, status.device, status.dtype, status.kernels, str(status.speculation))

    @classmethod
    def now(cls, model: str, folder: Path, device: str, dtype: str, kernels: str, speculation: str = "off") -> Self:
        import torch

        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        with suppress(metadata.PackageNotFoundError):
            versions["triton"] = metadata.version("triton")
        if (device := _without_index(device)).startswith("cpu"):
            device = f"{_processor()} CPU ({count(torch.get_num_threads(), 'thread')}){device.removeprefix('cpu')}"
        name = Path(model).resolve().name if Path(model).is_dir() else model
        weights = "random" if (folder / MARKER).exists() else "real"
        return cls(name, weights, device, dtype, kernels, datetime.date.today().isoformat(), versions, speculation)

    def __str__(self) -> str:
        random = " (random weights)" if self.weights == "random" else ""
        drafts = "" if self.speculation == "off" else f", {self.speculation} drafts"
        return f"{self.model}{random}, {self.dtype}, {self.kernels} ops{drafts}\n{self.machine}"

    @property
    def line(self) -> str:
        return str(self).replace("\n", ", on ")


class SaveError(ConfigError):
    """A result could not be written. It is kept as `result`, and a traceback shows it."""

    result: "Stored"


@dataclass(frozen=True, repr=False)
class Stored(Report):
    """A subclass adds fields of plain values. Those that are lists are tables, and the first is the one shown."""

    version: ClassVar[int] = 2  # of the file
    conditions: Conditions

    def headline(self) -> str:
        return f"{self.conditions.line}."

    def records(self) -> Table:
        return next(value for value in vars(self).values() if isinstance(value, list))

    def content(self) -> dict[str, Any]:
        return asdict(self)

    def save(self, path: Path | str) -> None:
        """As JSON. A full disk or an interrupt leaves the old file as it was."""
        content = {"version": self.version, "kind": type(self).__name__} | self.content()
        self._write(path, json.dumps(content, indent=1) + "\n")

    def _write(self, path: Path | str, text: str) -> None:
        target = Path(os.path.expanduser(path))
        partial = Path(f"{target.resolve()}.partial")
        try:
            if _is_stream(path):
                target.write_text(text)
            else:
                partial.write_text(text)
                partial.replace(target.resolve())
        except OSError as cause:
            with suppress(OSError):
                partial.unlink()
            error = SaveError(f"Cannot write {path}: {cause.strerror}.")
            error.result = self
            error.add_note(f"This error's `result` is:\n{self!r}")
            raise error from None

    def save_so_far(self, path: Path | str | None) -> None:
        """For the middle of a long measurement, which goes on if this fails, and ends with `save`."""
        try:
            if path and not _is_stream(path):
                self.save(path)
        except SaveError as error:
            logging.getLogger("qwlab").warning("%s The measurement goes on.", error)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        try:
            content = json.loads(Path(os.path.expanduser(path)).read_bytes())
            if content["version"] > cls.version:
                raise ConfigError(f"{path} was written by a later qwlab (format {content['version']}). Upgrade.")
            if content["version"] == 1:
                content = _upgrade(content)
            if content["kind"] != cls.__name__:
                raise ConfigError(f"{path} holds a {content['kind']!s:.40}, not a {cls.__name__}.")
            values = {field.name: content[field.name] for field in fields(cls) if field.name in content}
            return cls(**values | {"conditions": Conditions(**content["conditions"])})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} cannot be read as a {cls.__name__}: {error!r}") from None


def _upgrade(content: dict[str, Any]) -> dict[str, Any]:
    """In version 1 a benchmark had its conditions in `setup`, and any other kind's tables began with a header row."""
    if "setup" in content:
        setup = content["setup"] | {"machine": _without_index(content["setup"]["device"])}
        conditions = {field.name: setup[field.name] for field in fields(Conditions) if field.name in setup}
        return content | {"kind": "Benchmark", "conditions": conditions}
    for name, table in content.items():
        if isinstance(table, list):
            content[name] = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    return content


def _is_stream(path: Path | str) -> bool:
    """Such as /dev/stdout, which cannot be replaced."""
    path = os.path.expanduser(path)
    return os.path.exists(path) and not os.path.isfile(path)


def _without_index(device: str) -> str:
    """The card's name alone, from such as "cuda:0 (NVIDIA H100)"."""
    return re.sub(r"^[^(]*\(([^()]*)\)$", r"\1", device)


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", table.read_text()) if table.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
