"""The rounds of a chat in which the server runs MCP tools itself. The client sees one reply."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from qwlab.engine.reply.completion import Piece, Usage
from qwlab.server.answers import McpPiece
from qwlab.server.choices import Pieces
from qwlab.server.errors import ApiError
from qwlab.server.mcp.rounds import Rounds
from qwlab.server.mcp.tools import McpTools
from qwlab.server.protocol import Query
from qwlab.text.messages import plain_tools

Ask = Callable[[list[Any], dict[str, Any]], Awaitable[Pieces]]


def offer_tools(query: Query, mcp: McpTools) -> tuple[Query, set[str]]:
    """The query with the MCP tools added, and their names. A client's own tool of the same name stays the client's."""
    if query.options.get("tool_choice") == "none" or not mcp.tools:
        return query, set()
    if query.n > 1:
        raise ApiError('With n above 1 every choice would run the MCP tools. Set tool_choice to "none".', param="n")
    theirs = plain_tools(query.options.get("tools"))
    taken = {tool["function"]["name"] for tool in theirs}
    ours = [tool for tool in mcp.tools if tool["function"]["name"] not in taken]
    query = replace(query, options=query.options | {"tools": ours + theirs})
    return query, {tool["function"]["name"] for tool in ours}


async def run_rounds(query: Query, pieces: Pieces, ask: Ask, mcp: McpTools, ours: set[str]) -> Pieces:
    """Text passes through. A turn that calls only our tools is answered here; one that calls the client's ends it."""
    rounds, options, used = Rounds(), dict(query.options), Usage(0, 0, 0)
    text, reasoning = _Turns(), _Turns()
    while True:
        calls: list[dict[str, Any]] = []
        async with aclosing(pieces):
            async for batch in pieces:
                if not batch:
                    yield batch
                    continue
                [(_, piece)] = batch
                calls += piece.tool_calls
                theirs = [call for call in piece.tool_calls if call["function"]["name"] not in ours]
                reason, usage = piece.finish_reason, piece.usage  # the client is told once, after the last round
                shown = replace(piece, text=text.add(piece.text), reasoning=reasoning.add(piece.reasoning))
                yield [(0, replace(shown, tool_calls=theirs, finish_reason=None, usage=None))]
        assert usage
        used = Usage(*(before + now for before, now in zip(used, usage, strict=True)))
        options |= {"continue_final_message": None, "min_new_tokens": None}  # these were for the first turn
        if "max_new_tokens" in options:
            options["max_new_tokens"] -= usage.completion
        if reason != "tool_calls" or any(call["function"]["name"] not in ours for call in calls):
            break
        if rounds.spent or options.get("max_new_tokens") == 0:
            reason = "length"
            break

        rounds.add_turn(text.end_turn(), reasoning.end_turn(), calls)
        for call in calls:  # one after another, since a later call may count on an earlier one's effect
            result = await asyncio.wrap_future(mcp.submit(**call["function"]))
            rounds.add_result(call, result)
            yield [(0, McpPiece("", "", [], mcp_calls=[{"id": call["id"], **call["function"], "result": result}]))]
        pieces = await ask([*query.prompts[0], *rounds.messages], rounds.options(options))
    yield [(0, Piece("", "", [], reason, usage=used, stop=piece.stop))]


class _Turns:
    """The text, or the reasoning, of several turns. The client gets them as one, with a blank line between."""

    def __init__(self) -> None:
        self._pieces: list[str] = []  # of this turn
        self._spoken = False

    def add(self, piece: str) -> str:
        """What the client is sent for it."""
        if not piece:
            return ""
        gap = "\n\n" if self._spoken and not self._pieces else ""
        self._pieces.append(piece)
        self._spoken = True
        return gap + piece

    def end_turn(self) -> str:
        whole, self._pieces = "".join(self._pieces), []
        return whole
