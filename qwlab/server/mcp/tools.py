"""The tools of the MCP servers in a config file, named <server>_<tool>.

The clients live on an event loop in a thread of their own, so they serve plain code, a notebook and the HTTP server
alike. A call never raises: what went wrong is its result, for the model to read.
"""

import asyncio
import hashlib
import json
import os
import re
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from qwlab.errors import ConfigError
from qwlab.server.mcp.config import read_mcp_config
from qwlab.server.mcp.link import Link, cause_of

MAX_RESULT_CHARACTERS = 50_000
MAX_NAME = 64


class McpTools:
    """Starts every server, or raises a ConfigError. `tools` is in OpenAI's shape. Use it in `with`, or `close` it."""

    def __init__(self, config: str | os.PathLike[str]) -> None:
        servers = read_mcp_config(config)
        try:
            from mcp import Client  # noqa: F401
        except ImportError:
            raise ConfigError("MCP servers need the package mcp, version 2 or later. Install it with pip.") from None
        self.tools: list[dict[str, Any]] = []
        self._routes: dict[str, tuple[Link, str]] = {}
        self._links = [Link(server) for server in servers]
        self._events = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._events.run_forever, name="qwlab-mcp", daemon=True)
        self._thread.start()
        try:
            self._run(self._start()).result()
        except BaseException:
            self.close()
            raise

    def call(self, name: str, arguments: str | Mapping[str, Any]) -> str:
        """Run a tool and wait for its result. `arguments` may be the JSON text of a tool call."""
        future = self.submit(name, arguments)
        try:
            return future.result()
        finally:
            future.cancel()

    def submit(self, name: str, arguments: str | Mapping[str, Any]) -> Future[str]:
        """As `call`, without waiting. Cancelling the future cancels the call."""
        if self._events.is_closed():
            raise ConfigError("The MCP servers have been closed.")
        return self._run(self._call(name, arguments))

    def close(self) -> None:
        """Disconnect, and end the processes that were started."""
        if not self._events.is_closed():
            self._run(self._stop()).result()
            self._events.call_soon_threadsafe(self._events.stop)
            self._thread.join()
            self._events.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._events)

    async def _start(self) -> None:
        for link, tools in zip(self._links, await asyncio.gather(*(link.list() for link in self._links)), strict=True):
            if absent := set(link.server.disabledTools) - {tool.name for tool in tools}:
                raise ConfigError(f"The MCP server {link.server.name!r} has no tool {min(absent)!r} to disable.")
            for tool in tools:
                if tool.name in link.server.disabledTools:
                    continue
                if (name := _tool_name(link.server.name, tool.name)) in self._routes:
                    both = f"{self._routes[name][0].server.name!r} and {link.server.name!r}"
                    raise ConfigError(f"The MCP servers {both} both give a tool the name {name}. Rename a server.")
                self._routes[name] = link, tool.name
                function = {"name": name, "description": tool.description or "", "parameters": tool.input_schema}
                self.tools.append({"type": "function", "function": function})

    async def _stop(self) -> None:
        for link in self._links:
            link.disconnect()
        owners = {owner for link in self._links for owner in link.owners}
        await asyncio.gather(*owners, return_exceptions=True)
        rest = asyncio.all_tasks() - {asyncio.current_task()}
        for task in rest:
            task.cancel()
        await asyncio.gather(*rest, return_exceptions=True)
        await self._events.shutdown_asyncgens()
        await self._events.shutdown_default_executor()

    async def _call(self, name: str, arguments: Any) -> str:
        if name not in self._routes:
            return f"Error: there is no tool named {name}."
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, Mapping):
            return "Error: the arguments must be a JSON object."
        link, tool = self._routes[name]
        try:
            text = _as_text(await link.call(tool, dict(arguments)))
        except TimeoutError:
            text = f"Error: {name} gave no result within {link.server.timeout:g} seconds."
        except Exception as error:  # A server is another program, and its client may raise anything.
            text = f"Error: {name} failed: {cause_of(error)}"
        if (extra := len(text) - MAX_RESULT_CHARACTERS) > 0:
            text = f"{text[:MAX_RESULT_CHARACTERS]}\n[{extra:,} more characters were cut]"
        return text.encode(errors="replace").decode()


def _tool_name(server: str, tool: str) -> str:
    name = re.sub(r"[^\w-]", "_", f"{server}_{tool}")
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _as_text(result: Any) -> str:
    """Links to resources are named, never fetched."""
    parts = []
    for block in result.content:
        text = getattr(getattr(block, "resource", block), "text", None)
        parts.append(text if text is not None else f"[{block.type}: {getattr(block, 'uri', 'left out, not text')}]")
    if not parts and result.structured_content is not None:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    text = "\n".join(parts)
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text
