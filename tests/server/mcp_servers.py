"""Two MCP servers on the official library: `maths` over stdio, and `notes` over HTTP on a port that it prints."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

maths, notes = MCPServer("maths", log_level="CRITICAL"), MCPServer("notes", log_level="CRITICAL")


@maths.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@maths.tool()
def variable(name: str) -> str:
    return str(os.getpid()) if name == "pid" else os.environ.get(name, "unset")


@maths.tool()
def crash() -> str:
    os._exit(1)


@maths.tool()
async def dawdle() -> str:
    await asyncio.sleep(600)
    return "late"


@notes.tool(name="add")
def add_note(text: str, context: Context) -> str:
    return f"{context.headers.get('x-user')} noted {text}"


@notes.tool()
def flood() -> str:
    return "x" * 60_000


if __name__ == "__main__":
    if sys.argv[1] == "maths":
        maths.run()
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        app = notes.sse_app() if sys.argv[1] == "old_notes" else notes.streamable_http_app()
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
