"""Config: each setting from an argument, else the environment, else `.env`, else its default.

A Config is always valid, remembers where each value came from, and never changes `os.environ`.
"""

import copy
import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qwlab.envfile import find_env_file, read_env_file
from qwlab.errors import ConfigError
from qwlab.settings import DEFAULT_MODEL, SETTINGS

__all__ = ["DEFAULT_MODEL", "SETTINGS", "Config"]

_BY_NAME = {setting.name: setting for setting in SETTINGS}

_Sourced = tuple[Any, str]  # A value, and where it came from.


class Config:
    """The engine's settings. Arguments take typed values or the strings of `.env`; None means "not given".

    `env_file` names the file to read, or is False for none. By default it is the nearest `.env` in the working folder
    or above it.
    """

    model_path: str
    cuda_visible_devices: tuple[int, ...] | None
    device: str
    dtype: str
    kernels: str
    tensor_parallel_size: int | None
    collectives: str
    max_gpu_memory_gb: float | None
    safety_margin_gb: float
    high_watermark: float
    low_watermark: float
    block_size: int
    num_gpu_blocks: int | None
    max_sequence_length: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    prefix_cache: bool
    max_snapshots: int | None
    speculation: str
    draft_vocab_size: int
    quantize: str | None
    max_adapters: int
    _sources: dict[str, str]

    def __init__(self, *, env_file: str | os.PathLike[str] | bool | None = None, **settings: Any) -> None:
        _check_names(settings)
        path = _choose_file(env_file)
        entries = read_env_file(path, [name.upper() for name in _BY_NAME]) if path else {}
        chosen = {}
        for name in _BY_NAME:
            key = name.upper()
            if settings.get(name) is not None:
                chosen[name] = _from_argument(name, settings[name])
            elif key in os.environ:
                chosen[name] = _from_environment(name, os.environ[key])
            elif path and key in entries:
                chosen[name] = _from_file(name, entries[key].value, path, entries[key].line)
            else:
                chosen[name] = _default(name)
        self._update(chosen)

    @property
    def model_is_default(self) -> bool:
        """True if nobody named a model. Naming the default model counts as naming one."""
        return self.source("model_path") == "default"

    def source(self, name: str) -> str:
        """Where a setting came from: "argument", "environment", "default", or the path of the file."""
        _check_names([name.lower()])
        return self._sources[name.lower()]

    def replace(self, **changes: Any) -> "Config":
        """A copy with these settings changed; None restores a default. Reads neither the environment nor the file."""
        _check_names(changes)
        other = copy.copy(self)
        other._update({name: _from_argument(name, value) for name, value in changes.items()})
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        _check_names([name])
        self._update({name: _from_argument(name, value)})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and all(getattr(self, name) == getattr(other, name) for name in _BY_NAME)

    def __repr__(self) -> str:
        lines = [(f"    {name}={getattr(self, name)!r},", self._sources[name]) for name in _BY_NAME]
        body = "\n".join(line if source == "default" else f"{line:<38}  # {source}" for line, source in lines)
        return f"Config(\n{body}\n)"

    def _update(self, changes: Mapping[str, _Sourced]) -> None:
        """Apply all of `changes` or none. `_sources` is replaced rather than edited, because copies share it."""
        values = vars(self) | {name: value for name, (value, _) in changes.items()}
        sources = vars(self).get("_sources", {}) | {name: source for name, (_, source) in changes.items()}
        if values["low_watermark"] > values["high_watermark"]:
            raise ConfigError(
                f"LOW_WATERMARK ({values['low_watermark']}, {sources['low_watermark']}) is above HIGH_WATERMARK "
                f"({values['high_watermark']}, {sources['high_watermark']}). Lower the first or raise the second."
            )
        vars(self).update(values, _sources=sources)


def _check_names(names: Iterable[str]) -> None:
    for name in names:
        if name not in _BY_NAME:
            close = difflib.get_close_matches(name.lower(), _BY_NAME, n=1)
            advice = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_BY_NAME)}."
            raise ConfigError(f"{name} is not a setting; {advice}")


def _choose_file(env_file: str | os.PathLike[str] | bool | None) -> Path | None:
    if env_file is None or env_file is True:
        return find_env_file()
    if env_file is False:
        return None
    if not isinstance(env_file, str | os.PathLike):
        raise ConfigError(f"env_file is {env_file!r}; expected a path, or False to read no file.")
    return Path(os.path.abspath(os.path.expanduser(env_file)))


def _default(name: str) -> _Sourced:
    return _BY_NAME[name].default, "default"


def _parse(name: str, value: Any, source: str, where: str) -> _Sourced:
    if value is None or (isinstance(value, str) and not value.strip()):
        return _default(name)
    try:
        return _BY_NAME[name].parser(value), source
    except ValueError as expected:
        raise ConfigError(f"{where} is {value!r}; expected {expected}.") from None


def _from_argument(name: str, value: Any) -> _Sourced:
    return _parse(name, value, "argument", f"{name} ({name.upper()})")


def _from_environment(name: str, text: str) -> _Sourced:
    try:
        return _parse(name, text, "environment", f"{name.upper()} in the environment")
    except ConfigError:
        # CUDA applies this variable itself, and knows forms that we do not: UUIDs, MIG names, -1.
        if name == "cuda_visible_devices":
            return None, "environment"
        raise


def _from_file(name: str, text: str, path: Path, line: int) -> _Sourced:
    value, source = _parse(name, text, str(path), f"{name.upper()} in {path}, line {line}")
    # Notebooks run one folder below the file, so a relative path starts at the file rather than the working folder.
    if name == "model_path" and source != "default":
        beside = os.path.join(path.parent, value)
        if value.startswith(("./", "../")) or os.path.exists(beside):
            value = os.path.normpath(beside)
    return value, source
