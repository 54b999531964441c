"""The connection to one MCP server, over stdio, HTTP or SSE."""

import asyncio
import sys
from contextlib import AsyncExitStack
from typing import Any

from qwlab.errors import ConfigError
from qwlab.server.mcp.config import McpServer

START_TIMEOUT_S = 60.0  # npx and uvx may have to download the server first
MAX_TOOL_PAGES = 100


class Link:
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
            cause = cause_of(error)
            if isinstance(error, FileNotFoundError) and " " in self.server.command:
                cause += '. The command is the program alone, and its arguments go in "args"'
        raise ConfigError(f"The MCP server {self.server.name!r} cannot be used: {cause}.")

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        from mcp.types import CONNECTION_CLOSED

        async with asyncio.timeout(START_TIMEOUT_S):
            client, connection = await self._connect(), self._client
        try:
            async with asyncio.timeout(self.server.timeout):
                return await client.call_tool(tool, arguments)
        except Exception as error:
            # An HTTP server that was restarted refuses the old session in a way of its own choosing.
            refused = self.server.type != "stdio" and "session" in str(error).lower()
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
        if server.type == "stdio":
            launch = StdioServerParameters(
                command=server.command, args=list(server.args), env=server.env, cwd=server.cwd
            )
            # A notebook's own sys.stderr has no file behind it that a child could write to.
            return stdio_client(launch, errlog=sys.__stderr__ or sys.stderr)
        if server.type == "sse":
            return sse_client(server.url, server.headers, timeout=30, sse_read_timeout=24 * 3600)
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=None))
        return streamable_http_client(server.url, http_client=await stack.enter_async_context(http))


def cause_of(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__
