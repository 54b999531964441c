"""The OpenAI-compatible HTTP server, and the MCP client that it shares with `qwlab chat`."""
