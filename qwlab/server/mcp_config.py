"""Reads mcp.json, the only source of MCP servers. A key that would change what runs is either honoured or refused."""

import difflib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwlab.errors import ConfigError

CALL_TIMEOUT_S = 60.0
MAX_TIMEOUT_S = 3600
MAX_FILE_BYTES = 2**20

_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "timeout", "disabled", "disabledTools")
_SYNONYMS = {"serverUrl": "url", "httpUrl": "url", "transport": "type", "transportType": "type"}
_REMARKS = ("name", "description", "autoApprove", "alwaysAllow", "comment", "_comment", "$comment", "//")
# Editors let these files have comments and trailing commas. Strings come first, so that a URL's // is left alone.
_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/|[\xa0\u200b\ufeff]', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[]}])')
_VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]*(?::(?!-)[^}]*)?)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class McpServer:
    name: str
    transport: str  # stdio, http or sse
    timeout_s: float
    disabled_tools: tuple[str, ...]
    command: str = ""
    args: tuple[str, ...] = ()
    cwd: str = ""
    url: str = ""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)


def read_mcp_config(file: str | os.PathLike[str]) -> list[McpServer]:
    path = Path(os.path.abspath(os.path.expanduser(file)))
    content = _read_json(path)
    servers = content.get("mcpServers", content.get("servers")) if isinstance(content, dict) else None
    if not isinstance(servers, dict):
        raise ConfigError(f'{path} must have the form {{"mcpServers": {{"NAME": {{"command": ..., "args": [...]}}}}}}.')
    found = []
    for name, entry in servers.items():
        try:
            if name not in _REMARKS or isinstance(entry, dict):
                found.append(_server(name, entry, path.parent))
        except ConfigError as error:
            raise ConfigError(f"The server {name!r} in {path}: {error}") from None
    return [server for server in found if server]


def _read_json(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and key not in _REMARKS:
                raise ConfigError(f"{path} has the key {key!r} twice in one object. Remove or rename one.")
            content[key] = value
        return content

    def blank(match: re.Match[str]) -> str:
        return match[1] or re.sub(r"[^\n]", " ", match[0])

    try:
        with path.open("rb") as source:
            data = source.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 1 MiB, so it is probably not a list of MCP servers.")
        text = re.sub(r"\r+\n?", "\n", data.decode(json.detect_encoding(data))).rstrip("\x1a")
        return json.loads(_LAST_COMMA.sub(blank, _COMMENT.sub(blank, text)), object_pairs_hook=unique)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except json.JSONDecodeError as error:
        hint = " Write each backslash twice." if "escape" in error.msg else ""
        hint += ' Use straight double quotes (").' * error.doc.startswith(tuple("'“”„‘"), error.pos)
        hint += " Remove the lines of backticks." * error.doc.startswith("```", error.pos)
        hint += " The file is empty." * (not error.doc.strip())
        place = f"{path}, line {error.lineno}, column {error.colno}"
        raise ConfigError(f"{place} is not valid JSON: {error.msg.removesuffix(' at')}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}.") from None


def _server(name: str, given: Any, folder: Path) -> McpServer | None:
    if not name.strip() or not isinstance(given, dict):
        raise ConfigError('it needs a name, and an object with a "command" or a "url".')
    entry: dict[str, Any] = {_SYNONYMS.get(key) or key: value for key, value in given.items() if value is not None}
    if not isinstance(entry.get("disabled", False), bool):
        raise ConfigError('"disabled" must be true or false, without quotes.')
    if entry.get("disabled"):
        return None
    for key in entry:
        if key not in _KEYS and key not in _REMARKS:
            close = difflib.get_close_matches(key.lower(), _KEYS, 1)
            advice = f'Did you mean "{close[0]}"?' if close else f"The keys are {', '.join(_KEYS)}."
            raise ConfigError(f"the key {key!r} is not supported. {advice}")
    command, url = (_text(entry.get(key, ""), key, folder).strip() for key in ("command", "url"))
    if bool(command) == bool(url):
        raise ConfigError('it needs either a "command" or a "url".')
    if url and not re.match(r"https?://[^\s/]", url, re.IGNORECASE):
        raise ConfigError('its "url" must start with http:// or https://.')
    guessed = "stdio" if command else "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
    transport = _TRANSPORTS.get(re.sub(r"[-_\s]", "", str(entry.get("type") or guessed).lower()))
    if transport is None or (transport == "stdio") != bool(command):
        raise ConfigError('its "type" must be stdio with a "command", or http or sse with a "url".')
    for key in ("headers",) if command else ("args", "env", "cwd"):
        if entry.get(key):
            raise ConfigError(f'"{key}" has no meaning for a server of type {transport}.')
    timeout = entry.get("timeout", CALL_TIMEOUT_S)
    if type(timeout) not in (int, float) or not 0 < timeout <= MAX_TIMEOUT_S:
        raise ConfigError(f'"timeout" must be a number of seconds, up to {MAX_TIMEOUT_S}, unquoted; got {timeout!r}.')
    headers = {name: value.strip(" \r\n") for name, value in _table(entry, "headers", folder).items()}
    for header, value in headers.items():
        if odd := re.search("[^ -~]", header + value):
            raise ConfigError(f"the header {header!r} holds U+{ord(odd[0]):04X}. It can have only printable ASCII.")
    return McpServer(
        name.strip(),
        transport,
        float(timeout),
        _texts(entry, "disabledTools", folder),
        command=os.path.expanduser(command),
        args=_texts(entry, "args", folder),
        cwd=str(folder / os.path.expanduser(_text(entry.get("cwd", ""), "cwd", folder))) if command else "",
        url=url,
        env=_table(entry, "env", folder),
        headers=headers,
    )


def _texts(entry: dict[str, Any], key: str, folder: Path) -> tuple[str, ...]:
    if not isinstance(items := entry.get(key, []), list):
        raise ConfigError(f'"{key}" must be a list, such as ["one", "two"].')
    return tuple(_text(item, key, folder) for item in items)


def _table(entry: dict[str, Any], key: str, folder: Path) -> dict[str, str]:
    if not isinstance(items := entry.get(key, {}), dict):
        raise ConfigError(f'"{key}" must be an object, such as {{"NAME": "value"}}.')
    return {name: _text(value, f"{key}.{name}", folder) for name, value in items.items()}


def _text(value: Any, key: str, folder: Path) -> str:
    """With ${NAME}, ${env:NAME} and ${NAME:-default} filled in. Messages never quote it, since it may be a secret."""

    def fill(match: re.Match[str]) -> str:
        variables = {"workspaceFolder": str(folder), "userHome": os.path.expanduser("~"), **os.environ}
        if match[2] is not None:
            return variables.get(match[1]) or match[2]
        if match[1] not in variables:
            raise ConfigError(f"{key!r} uses the variable {match[1]!r}, which is not set.")
        return variables[match[1]]

    if isinstance(value, int) and key not in ("command", "url"):  # a port or a switch; 3.10 would turn into 3.1
        return json.dumps(value)
    if not isinstance(value, str):
        raise ConfigError(f"{key!r} must be text in quotes.")
    if key in ("command", "cwd") and re.search("[\0-\x1f]", value):
        raise ConfigError(f"{key!r} holds a control character. Write each backslash twice.")
    return _VARIABLE.sub(fill, value)
