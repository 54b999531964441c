"""Measurements that carry their conditions, and can be saved and drawn again without the machine that made them."""

import datetime
import json
import platform
import re
from dataclasses import asdict, dataclass, fields
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import torch

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.describe import count
from qwlab.lab.result_files import reading, write_whole
from qwlab.lab.synthetic import MARKER
from qwlab.report import Report

VERSION = 1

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
        card = re.fullmatch(r"[^(]*\(([^()]*)\)", status.device)
        versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
        return cls(
            Path(status.model).resolve().name if Path(status.model).is_dir() else status.model,
            "random" if (folder / MARKER).exists() else "real",
            card[1] if card else re.sub("^cpu", lambda _: _processor(), status.device),
            status.dtype,
            status.kernels,
            datetime.date.today().isoformat(),
            versions | ({"triton": metadata.version("triton")} if status.kernels == "triton" else {}),
            str(status.speculation),
        )

    def __str__(self) -> str:
        random = " (random weights)" * (self.weights == "random")
        drafts = f", {self.speculation} drafts" * (self.speculation != "off")
        return f"{self.model}{random}, {self.dtype}, {self.kernels} ops{drafts}\n{self.machine}"

    @property
    def line(self) -> str:
        return str(self).replace("\n", ", on ")


@dataclass(frozen=True, repr=False)
class Stored(Report):
    """A subclass adds fields of plain values. Those that are lists are tables, and are saved a row a line."""

    conditions: Conditions

    def headline(self) -> str:
        return f"{self.conditions.line}."

    def save(self, path: Path | str) -> None:
        content = {"version": VERSION, "kind": type(self).__name__} | asdict(self)
        lines = [f"{json.dumps(name)}: {_dump(value)}" for name, value in content.items()]
        write_whole(path, "{\n" + ",\n".join(lines) + "\n}\n")

    @classmethod
    def load(cls, path: Path | str) -> Self:
        with reading(path, VERSION, f"cannot be read as a {cls.__name__}") as stored:
            if stored["kind"] != cls.__name__:
                raise ConfigError(f"{path} holds a {stored['kind']!s:.40}, not a {cls.__name__}.")
            values = {field.name: _restore(stored[field.name]) for field in fields(cls)}
            return cls(**values | {"conditions": Conditions(**stored["conditions"])})


def _dump(value: object) -> str:
    if not (isinstance(value, list) and value):
        return json.dumps(value)
    rows = [
        list(value[0]),
        *([float(f"{v:.6g}") if isinstance(v, float) else v for v in row.values()] for row in value),
    ]
    return "[\n" + ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows) + "\n]"


def _restore(value: Any) -> Any:
    return [dict(zip(value[0], row, strict=True)) for row in value[1:]] if isinstance(value, list) else value


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", table.read_text()) if table.exists() else None
    name, threads = named[1] if named else platform.processor() or platform.machine(), torch.get_num_threads()
    return f"{name} CPU ({count(threads, 'thread')})"
