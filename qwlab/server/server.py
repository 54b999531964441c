"""Server: the API on a socket, run by an event loop in a thread of its own so that the caller stays free."""

import asyncio
import errno
import ipaddress
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from aiohttp import web

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.runtime import Runtime
from qwlab.errors import ConfigError, RequestError
from qwlab.server.access import Access
from qwlab.server.app import Api
from qwlab.server.mcp.tools import McpTools

MAX_QUEUE = 1024
DRAIN_S = 30.0
# Longer than clients keep an idle connection, so that they never send a request into one that we are closing.
KEEP_ALIVE_S = 3630.0


class Server:
    """Serving from the moment it is made until `close`. `url` is the root, and `base_url` what OpenAI's clients take.

    The settings, the port and the MCP servers are tried first, and only then is a model loaded that is not ready.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        mcp_config: str | os.PathLike[str] | None = None,
        model_name: str | None = None,
        allow_hosts: Iterable[str] = (),
        allow_origins: Iterable[str] = (),
        max_queue: int = MAX_QUEUE,
        adapters: Mapping[str, str | Path] | None = None,
    ) -> None:
        if type(max_queue) is not int or max_queue < 1:
            raise ConfigError(f"The queue limit must be a whole number, 1 or more; got {max_queue!r}.")
        self._deadline, self._closing, self._closed = math.inf, Future[None](), threading.Event()
        with ExitStack() as stack:
            listener = stack.enter_context(_bind(host, port))
            access = Access(host, api_key, allow_hosts, allow_origins)
            address, self.port = ipaddress.ip_address(listener.getsockname()[0]), listener.getsockname()[1]
            if not address.is_loopback and not api_key:
                logging.getLogger("qwlab").warning(
                    "Anyone who can reach port %s on %s can use the model%s. Set an API key.",
                    *(self.port, address, " and run the MCP tools" if mcp_config else ""),
                )
            mcp = None if mcp_config is None else stack.enter_context(McpTools(mcp_config))
            runtime = engine.initialize().runtime
            _warm_up(runtime, mcp)
            self.model = model_name or engine.status().model
            for name, path in (adapters or {}).items():
                if name == self.model:
                    raise ConfigError(f"An adapter cannot have the served model's own name, {name!r}.")
                engine.add_adapter(name, path)
            self.url = _url(address, self.port)
            self.base_url, self.tools = f"{self.url}/v1", list(mcp.tools) if mcp else []
            started, resources = Future[None](), stack.pop_all()

        async def serve() -> None:
            api = Api(runtime, self.model, access, mcp, max_queue)
            try:
                await self._serve(api, listener, started)
            finally:
                api.close()

        def main() -> None:
            try:
                with resources:
                    asyncio.run(serve())
            except BaseException as error:
                if started.done():
                    raise
                started.set_exception(error)
            finally:
                self._closed.set()

        self._thread = threading.Thread(target=main, name="qwlab-server", daemon=True)
        self._thread.start()
        started.result()

    def close(self, drain_s: float = DRAIN_S, *, wait: bool = True) -> None:
        """Take no more requests, give the others `drain_s` to finish, and free the port. The engine stays as it is."""
        first, self._deadline = self._deadline == math.inf, min(self._deadline, time.monotonic() + min(drain_s, 1e9))
        if first:
            self._closing.set_result(None)
        if wait:
            try:
                self.wait()
            finally:
                self._deadline = 0.0  # an interrupted wait stops the draining

    def wait(self, timeout_s: float | None = None) -> None:
        """Block until the server has closed."""
        if self._closed.wait(timeout_s):
            self._thread.join()

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Server of {self.model} at {self.base_url}{', closed' if self.closed else ''}>"

    async def _serve(self, api: Api, listener: socket.socket, started: Future[None]) -> None:
        runner = web.AppRunner(
            api.app, access_log=None, handler_cancellation=True, keepalive_timeout=KEEP_ALIVE_S, shutdown_timeout=1
        )
        await runner.setup()
        try:
            try:
                await web.SockSite(runner, listener, backlog=1024).start()
            except OSError as error:  # somebody took the port while the model was loading
                raise ConfigError(f"Cannot listen on port {self.port}: {error.strerror}. Choose another.") from None
            started.set_result(None)
            await asyncio.wrap_future(self._closing)
            await api.drain(lambda: self._deadline)
        finally:
            await runner.cleanup()


def _bind(host: str, port: int) -> socket.socket:
    """Not listening yet, so clients are refused rather than kept waiting while the model loads."""
    if type(port) is not int or not 0 <= port <= 65535:
        raise ConfigError(f"The port must be a whole number from 0 to 65535; got {port!r}.")
    if not isinstance(host, str) or not host:
        raise ConfigError(f"The host must be a name or an address, such as 127.0.0.1; got {host!r}.")
    with ExitStack() as stack:
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
            listener.bind(address)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            advice = "Close the server that has it, or choose another" if taken else "Choose another host or port"
            raise ConfigError(f"Cannot listen on {host!r}, port {port}: {cause}. {advice}.") from None
        stack.pop_all()
    return listener


def _url(address: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> str:
    """A server on every address is reached through loopback."""
    if address.version == 6:
        return f"http://[{'::1' if address.is_unspecified else address}]:{port}"
    return f"http://{'127.0.0.1' if address.is_unspecified else address}:{port}"


def _warm_up(runtime: Runtime, mcp: McpTools | None) -> None:
    """The template takes a moment to compile, which the first request should not have to wait for."""
    tools = mcp.tools if mcp else None
    try:
        runtime.parser.read([{"role": "user", "content": "Hi"}], {"tools": tools}, chat=True)
    except RequestError as error:
        if tools:
            raise ConfigError(f"The model cannot be given the MCP tools. {error}") from None
