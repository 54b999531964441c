"""The HTTP server for OpenAI's and Anthropic's APIs, and the MCP client that it shares with `qwlab chat`."""
