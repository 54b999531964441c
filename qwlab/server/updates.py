"""What the driver says of a request's progress, before it takes OpenAI's shape."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int


@dataclass(slots=True)
class Update:
    """What is new in one choice."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)  # these two come with the first update
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    mcp_calls: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None  # at the end of each run


Updates = AsyncGenerator[list[Update], None]  # each list is what arrived together
_LISTS = ("tokens", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "tool_calls", "mcp_calls")


def joined(updates: list[Update]) -> Update:
    """All of one choice's updates as one."""
    last = updates[-1]
    text, reasoning = "".join(each.text for each in updates), "".join(each.reasoning for each in updates)
    lists = {name: [item for each in updates for item in getattr(each, name)] for name in _LISTS}
    return Update(last.index, text, reasoning, finish_reason=last.finish_reason, usage=last.usage, **lists)
