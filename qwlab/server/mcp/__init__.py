"""Tools of MCP servers, which the server and `qwlab chat` run for the model."""
