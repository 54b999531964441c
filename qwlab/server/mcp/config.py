"""Reads mcp.json, the only source of MCP servers. A key that would change what runs is either honoured or refused."""

import difflib
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwlab.errors import ConfigError
from qwlab.textfile import COMMENT_KEYS, parse_json, read_text

CALL_TIMEOUT_S = 60.0
MAX_TIMEOUT_S = 3600
MAX_FILE_BYTES = 2**20

_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "timeout", "disabled", "disabledTools")
_REMARKS = ("name", "description", "autoApprove", "alwaysAllow", *COMMENT_KEYS)
_SYNONYMS = {"serverurl": "url", "httpurl": "url", "transport": "type", "transporttype": "type"}
_SPELLINGS = {key.lower(): key for key in _KEYS} | _SYNONYMS
# Other clients' keys are passed over, unless they sound as if they limit the tools or change how a server starts.
_WEIGHTY = re.compile(
    "tool|abled|allow|deny|block|clude|only|env|arg|header|dir|auth(?!or$)|token|key|sandbox|timeout|active"
)
_APPROVALS = ("autoapprove", "alwaysallow")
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
    text = read_text(path, ConfigError, max_bytes=MAX_FILE_BYTES)
    content = parse_json(text, path, ConfigError, repeatable=_REMARKS)
    sections = {_plain(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    servers = sections.get("mcpservers", sections.get("servers"))
    if not isinstance(servers, dict):
        form = '{"mcpServers": {"NAME": {"command": ..., "args": [...]}}}'
        close = servers is None and difflib.get_close_matches("mcpservers", sections, 1, cutoff=0.8)
        raise ConfigError(f"{path} must have the form {form}." + ' Did you mean "mcpServers"?' * bool(close))
    found = []
    for name, entry in servers.items():
        try:
            if name not in _REMARKS or isinstance(entry, dict):
                found.append(_server(name, entry, path.parent))
        except ConfigError as error:
            raise ConfigError(f"The server {name!r} in {path}: {error}") from None
    return [server for server in found if server]


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _server(name: str, given: Any, folder: Path) -> McpServer | None:
    if not name.strip() or not isinstance(given, dict):
        raise ConfigError('it needs a name, and an object with a "command" or a "url".')
    entry: dict[str, Any] = {}
    for key, value in given.items():
        if (ours := _SPELLINGS.get(_plain(key)) or key) == "type" and isinstance(value, str):
            value = _TRANSPORTS.get(_plain(value), value)
        if value is not None and entry.setdefault(ours, value) != value and given.get("disabled") is not True:
            raise ConfigError(f"it gives {ours!r} twice, once as {key!r}. Remove one.")
    if not isinstance(entry.get("disabled", False), bool):
        raise ConfigError('"disabled" must be true or false, without quotes.')
    if entry.get("disabled"):
        return None
    for key in entry:
        if key not in _KEYS + _REMARKS and _plain(key) not in _APPROVALS:
            close = difflib.get_close_matches(_plain(key), _SPELLINGS, 1, cutoff=0.66)
            if (close and close[0][0] == key[0].lower()) or _WEIGHTY.search(_plain(key)):
                advice = f'Did you mean "{_SPELLINGS[close[0]]}"?' if close else f"The keys are {', '.join(_KEYS)}."
                raise ConfigError(f"the key {key!r} is not supported. {advice}")
    command, url = (_text(entry.get(key, ""), key, folder).strip() for key in ("command", "url"))
    if bool(command) == bool(url):
        raise ConfigError('it needs either a "command" or a "url".')
    if url and not re.match(r"https?://[^\s/]", url, re.IGNORECASE):
        raise ConfigError('its "url" must start with http:// or https://.')
    guessed = "stdio" if command else "sse" if url.partition("?")[0].rstrip("/").endswith("/sse") else "http"
    transport = _TRANSPORTS.get(_plain(str(entry.get("type") or guessed)))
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
    """With ~/, ${NAME}, ${env:NAME} and ${NAME:-default} filled in. Messages never quote it: it may be a secret."""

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
    value = _VARIABLE.sub(fill, value)
    return os.path.expanduser(value) if value.startswith("~/") else value
