"""Who may ask. A web page in the user's browser can reach loopback too, so being local proves nothing.

A page on another site must send an Origin to POST, and cannot send JSON's content type without a preflight. A page
whose own name was re-pointed at this machine (DNS rebinding) still sends that name as the Host.
"""

import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping

from qwlab.errors import ConfigError
from qwlab.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]/@\s]+))(?::\d*)?")
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/*\s]+")


class Access:
    def __init__(self, host: str, api_key: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if api_key is not None and not (isinstance(api_key, str) and re.fullmatch("[!-~]+", api_key)):
            raise ConfigError("The API key must be printable ASCII with no spaces, and not empty.")
        self._key = api_key and api_key.encode()
        self._hosts = {"localhost", host.lower(), socket.gethostname().lower()}
        for given in _listed(hosts):
            if not (name := _host_name(given)) or "*" in name:
                raise ConfigError(f"{given!r} is not a host name. Write one such as gpu1.example.org.")
            self._hosts.add(name)
        self.origins = {origin.lower().rstrip("/") for origin in _listed(origins)}
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise ConfigError(f"{origin!r} is not an origin. Write one such as http://localhost:3000.")

    def check_source(self, headers: Mapping[str, str]) -> None:
        name = _host_name(headers.get("Host", "localhost"))
        if name not in self._hosts and not _is_address(name):
            raise ApiError(f"The host {headers['Host']!r:.100} is not allowed. Add it with --allow-host.", 403)
        if (origin := headers.get("Origin")) is not None and origin not in self.origins:
            raise ApiError(f"Pages of {origin!r:.100} may not use this server. Add it with --allow-origin.", 403)

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        given = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if self._key and not any(
            hmac.compare_digest(each.strip().encode(errors="replace"), self._key) for each in given
        ):
            message = "Send the server's key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            raise ApiError(message, 401, code="invalid_api_key")


def _listed(items: Iterable[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def _host_name(header: str) -> str:
    match = _HOST.fullmatch(header.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
