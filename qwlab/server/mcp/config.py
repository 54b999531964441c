"""Reads mcp.json, the only source of MCP servers. A key that would change what runs is either honoured or refused."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qwlab.checks import nearest, suggest
from qwlab.errors import ConfigError
from qwlab.textfile import expand_variables, parse_json, read_text

MAX_TIMEOUT_S = 3600
_KEYS = ("command", "args", "env", "cwd", "url", "headers", "type", "timeout", "disabled", "disabledTools")
_SYNONYMS = {"serverurl": "url", "httpurl": "url", "transport": "type", "transporttype": "type"}
_SPELLINGS = {key.lower(): key for key in _KEYS} | _SYNONYMS
# Other clients' keys are passed over, unless they sound as if they limit the tools or change how a server starts.
_WEIGHTY = "tool|abled|(?<!always)allow|deny|block|clude|only|env|arg|header|dir|auth(?!or$)|token|key|sandbox|active"


@dataclass
class McpServer:
    """One entry of the file, under its keys. pydantic checks the types."""

    name: str
    command: str = ""
    args: tuple[str, ...] = ()
    cwd: str = ""
    url: str = ""
    env: dict[str, str] = field(default_factory=dict, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    type: str = ""  # stdio, http or sse
    timeout: float = 60.0  # in seconds
    disabled: bool = False
    disabledTools: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url) or (self.url and not re.match(r"(?i)https?://[^\s/]", self.url)):
            raise ConfigError('it needs either a "command", or a "url" that starts with http:// or https://.')
        usual = "stdio" if self.command else "sse" if re.search(r"/sse/?(\?|$)", self.url) else "http"
        self.type = self.type or usual
        if self.type not in (("stdio",) if self.command else ("http", "sse")):
            raise ConfigError('its "type" must be stdio with a "command", or http or sse with a "url".')
        if self.headers if self.command else (self.args or self.env or self.cwd):
            raise ConfigError('"args", "env" and "cwd" go with a "command", and "headers" with a "url".')
        if not 0 < self.timeout <= MAX_TIMEOUT_S:
            raise ConfigError(f'"timeout" must be a number of seconds, up to {MAX_TIMEOUT_S}; got {self.timeout:g}.')
        if not (self.command + self.cwd).isprintable():
            raise ConfigError('its "command" or "cwd" holds a control character. Write each backslash twice.')
        if not all(re.fullmatch("[ -~]*", name + value) for name, value in self.headers.items()):
            raise ConfigError('"headers" can hold only printable ASCII.')


def read_mcp_config(file: str | os.PathLike[str]) -> list[McpServer]:
    from pydantic import TypeAdapter, ValidationError

    path = Path(os.path.abspath(os.path.expanduser(file)))
    content = parse_json(read_text(path, ConfigError), path, ConfigError)
    sections = {_plain(key): value for key, value in content.items()} if isinstance(content, dict) else {}
    entries = sections.get("mcpservers", sections.get("servers"))
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise ConfigError(f'{path} must have the form {{"mcpServers": {{"NAME": {{"command": ..., "args": [...]}}}}}}.')
    variables = {"workspaceFolder": str(path.parent), "userHome": os.path.expanduser("~"), **os.environ}
    servers = []
    for name, entry in entries.items():
        if entry.get("disabled") is True:
            continue
        where = f"The server {name!r} in {path}"
        try:  # Messages never quote a value, which may be a secret.
            server = TypeAdapter(McpServer).validate_python(_expanded(_our_keys(entry), variables) | {"name": name})
        except ValidationError as error:
            raise ConfigError('{}: "{loc[0]}": {msg}.'.format(where, **error.errors()[0])) from None
        except KeyError as error:
            raise ConfigError(f"{where}: the variable {error} is not set.") from None
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
        server.cwd = str(path.parent / os.path.expanduser(server.cwd))
        servers.append(server)
    return [server for server in servers if not server.disabled]


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]", "", name.lower())


def _our_keys(entry: dict[str, Any]) -> dict[str, Any]:
    ours: dict[str, Any] = {}
    for key, value in entry.items():
        if spelt := _SPELLINGS.get(_plain(key)):
            value = _plain(str(value)).removeprefix("streamable") if spelt == "type" and value else value
            if value is not None and ours.setdefault(spelt, value) not in (value,):  # NaN is not equal to itself
                raise ConfigError(f"it gives {spelt!r} twice, once as {key!r}. Remove one.")
        elif nearest(_plain(key), map(_plain, _KEYS), 0.72) or re.search(_WEIGHTY, _plain(key)):
            raise ConfigError(f"the key {key!r} is not supported; {suggest(key, _KEYS, 'keys')}")
    return ours


def _expanded(value: Any, variables: dict[str, str]) -> Any:
    """With ~/ and variables filled in. A port or a switch becomes text; a fraction does not, as 3.10 would be 3.1."""
    if isinstance(value, list):
        return [_expanded(item, variables) for item in value]
    if isinstance(value, dict):
        return {key: _expanded(item, variables) for key, item in value.items()}
    if isinstance(value, str):
        value = expand_variables(value, variables)
        return os.path.expanduser(value) if value.startswith("~/") else value
    return json.dumps(value) if isinstance(value, int) else value
