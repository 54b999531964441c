"""Config: each setting from an argument, else the environment, else `.env`, else its default.

A Config is always valid, remembers where each value came from, and never changes `os.environ`.
"""

import copy
import os
from pathlib import Path
from typing import Any

from qwlab.checks import suggest
from qwlab.envfile import read_env_file
from qwlab.errors import ConfigError
from qwlab.settings import SETTINGS, Settings

__all__ = ["SETTINGS", "Config"]

_BY_NAME = {setting.name: setting for setting in SETTINGS}


class Config(Settings):
    """The engine's settings. Arguments take typed values or the strings of `.env`; None means "not given".

    `env_file` names the file to read, or is False for none. By default it is the nearest `.env` in the working folder
    or above it.
    """

    _sources: dict[str, str]

    def __init__(self, *, env_file: str | os.PathLike[str] | bool | None = None, **settings: Any) -> None:
        chosen = {name: _parse(name, settings.get(name)) for name in (*_BY_NAME, *settings)}
        path = _choose_file(env_file)
        in_file = read_env_file(path, [name.upper() for name in _BY_NAME]) if path else {}
        for name in _BY_NAME:
            if settings.get(name) is None and name.upper() in os.environ:
                chosen[name] = _from_environment(name)
            elif settings.get(name) is None and path and name.upper() in in_file:
                chosen[name] = _from_file(name, path, *in_file[name.upper()])
        self._update(chosen)

    @property
    def model_is_default(self) -> bool:
        """True if nobody named a model. Naming the default model counts as naming one."""
        return self.source("model_path") == "default"

    def source(self, name: str) -> str:
        """Where a setting came from: "argument", "environment", "default", or the path of the file."""
        return self._sources[_known(name.lower())]

    def replace(self, **changes: Any) -> "Config":
        """A copy with these settings changed; None restores a default. Reads neither the environment nor the file."""
        other = copy.copy(self)
        other._update({name: _parse(name, value) for name, value in changes.items()})
        return other

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: _parse(name, value)})

    def __repr__(self) -> str:
        lines = [(f"    {name}={getattr(self, name)!r},", self._sources[name]) for name in _BY_NAME]
        body = "\n".join(line if source == "default" else f"{line:<38}  # {source}" for line, source in lines)
        return f"Config(\n{body}\n)"

    def _update(self, changes: dict[str, tuple[Any, str]]) -> None:
        """Apply all of `changes` or none. `_sources` is replaced rather than edited, because copies share it."""
        values = vars(self) | {name: value for name, (value, _) in changes.items()}
        sources = vars(self).get("_sources", {}) | {name: source for name, (_, source) in changes.items()}
        if values["low_watermark"] > values["high_watermark"]:
            raise ConfigError(
                f"LOW_WATERMARK ({values['low_watermark']}, {sources['low_watermark']}) is above HIGH_WATERMARK "
                f"({values['high_watermark']}, {sources['high_watermark']}). Lower the first or raise the second."
            )
        vars(self).update(values, _sources=sources)


def _known(name: str) -> str:
    if name not in _BY_NAME:
        raise ConfigError(f"{name} is not a setting; {suggest(name.lower(), _BY_NAME, 'settings')}")
    return name


def _choose_file(env_file: str | os.PathLike[str] | bool | None) -> Path | None:
    if isinstance(env_file, str | os.PathLike):
        return Path(os.path.abspath(os.path.expanduser(env_file)))
    if not isinstance(env_file, bool | None):
        raise ConfigError(f"env_file is {env_file!r}; expected a path, or False to read no file.")
    try:
        folders = [] if env_file is False else [Path.cwd(), *Path.cwd().parents]
    except FileNotFoundError:
        return None
    paths = (folder / ".env" for folder in folders)  # a folder of that name is somebody's virtualenv
    return next((path for path in paths if os.path.exists(path) and not path.is_dir()), None)


def _parse(name: str, value: Any, source: str = "argument", where: str = "") -> tuple[Any, str]:
    """The value, and where it came from."""
    setting = _BY_NAME[_known(name)]
    if value is None or (isinstance(value, str) and not value.strip()):
        return setting.default, "default"
    try:
        return setting.parser(value), source
    except ValueError as expected:
        raise ConfigError(f"{where or f'{name} ({name.upper()})'} is {value!r}; expected {expected}.") from None


def _from_environment(name: str) -> tuple[Any, str]:
    try:
        return _parse(name, os.environ[name.upper()], "environment", f"{name.upper()} in the environment")
    except ConfigError:
        # CUDA applies this variable itself, and knows forms that we do not: UUIDs, MIG names, -1.
        if name == "cuda_visible_devices":
            return None, "environment"
        raise


def _from_file(name: str, path: Path, text: str, where: str) -> tuple[Any, str]:
    value, source = _parse(name, text, str(path), where)
    # Notebooks run one folder below the file, so a relative path starts at the file rather than the working folder.
    if name == "model_path" and source != "default":
        beside = os.path.join(path.parent, value)
        if value.startswith(("./", "../")) or os.path.exists(beside):
            value = os.path.normpath(beside)
    return value, source
