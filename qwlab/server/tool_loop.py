"""The rounds of a chat in which the server runs MCP tools itself. The client sees one reply."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from qwlab.server.errors import ApiError
from qwlab.server.mcp import MAX_ROUNDS, McpTools, tool_message
from qwlab.server.protocol import Query
from qwlab.server.updates import Update, Updates, Usage
from qwlab.text.messages import plain_tools

Ask = Callable[[list[Any], dict[str, Any]], Awaitable[Updates]]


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


async def run_rounds(query: Query, updates: Updates, ask: Ask, mcp: McpTools, ours: set[str]) -> Updates:
    """Text passes through. A turn that calls only our tools is answered here; one that calls the client's ends it."""
    messages, options, used = list(query.prompts[0]), dict(query.options), Usage(0, 0, 0)
    spoken = {"text": False, "reasoning": False}
    for number in range(1, MAX_ROUNDS + 2):
        said: dict[str, list[str]] = {"text": [], "reasoning": []}
        calls: list[dict[str, Any]] = []
        async with aclosing(updates):
            async for batch in updates:
                for update in batch:
                    for part, pieces in said.items():
                        if piece := getattr(update, part):
                            setattr(update, part, "\n\n" * (spoken[part] and not pieces) + piece)
                            pieces.append(piece)
                            spoken[part] = True
                    calls += update.tool_calls
                    update.tool_calls = [call for call in update.tool_calls if call["function"]["name"] not in ours]
                last = batch[-1]
                reason, usage, last.finish_reason, last.usage = last.finish_reason, last.usage, None, None
                yield batch
        assert usage
        used = Usage(*(before + now for before, now in zip(used, usage, strict=True)))
        if "max_new_tokens" in options:
            options["max_new_tokens"] -= usage.completion
        if reason != "tool_calls" or any(call["function"]["name"] not in ours for call in calls):
            break
        if number > MAX_ROUNDS or options.get("max_new_tokens") == 0:
            reason = "length"
            break

        calls = calls if query.parallel_calls else calls[:1]
        content, reasoning = "".join(said["text"]), "".join(said["reasoning"])
        messages.append({"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls})
        for call in calls:  # one after another, since a later call may count on an earlier one's effect
            result = await asyncio.wrap_future(mcp.submit(**call["function"]))
            messages.append(tool_message(call, result))
            yield [Update(0, mcp_calls=[{"id": call["id"], **call["function"], "result": result}])]
        options.pop("tool_choice", None)
        updates = await ask(messages, options | ({"tool_choice": "none"} if number == MAX_ROUNDS else {}))
    yield [Update(0, finish_reason=reason, usage=used)]
