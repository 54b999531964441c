"""The tools of the MCP servers in a config file, named <server>_<tool>.

The clients live on an event loop in a thread of their own, so they serve plain code, a notebook and the HTTP server
alike. A call never raises: what went wrong is its result, for the model to read.
"""

import asyncio
import hashlib
import json
import os
import re
import sys
import threading
from collections.abc import Coroutine, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from qwlab.errors import ConfigError
from qwlab.server.mcp_config import McpServer, read_mcp_config

__all__ = ["MAX_ROUNDS", "McpTools", "tool_message"]

MAX_ROUNDS = 8  # of tool calls in one reply; the model must then answer
START_TIMEOUT_S = 60.0  # npx and uvx may have to download the server first
MAX_RESULT_CHARACTERS = 50_000
MAX_TOOL_PAGES = 100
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
        self._routes: dict[str, tuple[_Link, str]] = {}
        self._links = [_Link(server) for server in servers]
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
            if absent := set(link.server.disabled_tools) - {tool.name for tool in tools}:
                raise ConfigError(f"The MCP server {link.server.name!r} has no tool {min(absent)!r} to disable.")
            for tool in tools:
                if tool.name in link.server.disabled_tools:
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
            text = f"Error: {name} gave no result within {link.server.timeout_s:g} seconds."
        except Exception as error:  # A server is another program, and its client may raise anything.
            text = f"Error: {name} failed: {_cause(error)}"
        if (extra := len(text) - MAX_RESULT_CHARACTERS) > 0:
            text = f"{text[:MAX_RESULT_CHARACTERS]}\n[{extra:,} more characters were cut]"
        return text.encode(errors="replace").decode()


def tool_message(call: Mapping[str, Any], result: str) -> dict[str, Any]:
    """The message that answers one of a Completion's `tool_calls`."""
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


class _Link:
    """One server. If the connection is lost, the next call makes a new one; the call that failed is not repeated."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self.owners: set[asyncio.Task[None]] = set()  # the library must be entered and left by one task
        self._client: asyncio.Future[Any] | None = None
        self._scope: Any = None

    async def list(self) -> list[Any]:
        tools, cursor = [], None
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                client = await self._connect()
                for _ in range(MAX_TOOL_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor):
                        return tools
                cause = "its list of tools does not end"
        except TimeoutError:
            cause = f"no answer within {START_TIMEOUT_S:g} seconds"
        except Exception as error:
            cause = _cause(error)
            if isinstance(error, FileNotFoundError) and " " in self.server.command:
                cause += '. The command is the program alone, and its arguments go in "args"'
        raise ConfigError(f"The MCP server {self.server.name!r} cannot be used: {cause}.")

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        from mcp.types import CONNECTION_CLOSED

        async with asyncio.timeout(START_TIMEOUT_S):
            client, connection = await self._connect(), self._client
        try:
            async with asyncio.timeout(self.server.timeout_s):
                return await client.call_tool(tool, arguments)
        except Exception as error:
            # An HTTP server that was restarted refuses the old session in a way of its own choosing.
            refused = self.server.transport != "stdio" and "session" in str(error).lower()
            if connection is self._client and (getattr(error, "code", None) == CONNECTION_CLOSED or refused):
                self.disconnect()
            raise

    def disconnect(self) -> None:
        if self._scope:
            self._scope.cancel()
        self._client = self._scope = None

    async def _connect(self) -> Any:
        import anyio

        if self._client is None:
            self._client, self._scope = asyncio.get_running_loop().create_future(), anyio.CancelScope()
            self.owners.add(owner := asyncio.create_task(self._own(self._client, self._scope)))
            owner.add_done_callback(self.owners.discard)
        if isinstance(client := await asyncio.shield(self._client), Exception):
            raise client
        return client

    async def _own(self, ready: asyncio.Future[Any], scope: Any) -> None:
        from mcp import Client

        failure: Exception = ConnectionError("the connection was closed")
        try:
            with scope:
                async with AsyncExitStack() as stack:
                    ready.set_result(await stack.enter_async_context(Client(await self._transport(stack))))
                    await asyncio.Event().wait()
        except Exception as error:
            failure = error
        finally:
            if not ready.done():
                ready.set_result(failure)
            if self._client is ready:
                self._client = self._scope = None

    async def _transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self.server
        if server.transport == "stdio":
            launch = StdioServerParameters(
                command=server.command, args=list(server.args), env=server.env, cwd=server.cwd
            )
            # A notebook's own sys.stderr has no file behind it that a child could write to.
            return stdio_client(launch, errlog=sys.__stderr__ or sys.stderr)
        if server.transport == "sse":
            return sse_client(server.url, server.headers, timeout=30, sse_read_timeout=24 * 3600)
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
        return streamable_http_client(server.url, http_client=await stack.enter_async_context(http))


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


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__
