"""One reply's rounds of tool calls, for the server and for `qwlab chat`."""

from collections.abc import Mapping
from typing import Any

MAX_ROUNDS = 8  # of tool calls in one reply; the model must then answer


class Rounds:
    """The messages that the rounds add to the chat, and when the model has to answer."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self._count = 0

    @property
    def spent(self) -> bool:
        return self._count >= MAX_ROUNDS

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """For the model's next turn. A forced choice holds only for its first, and its last has no tools."""
        return given | {"tool_choice": "none" if self.spent else None} if self._count else given

    def add_turn(self, text: str, reasoning: str, calls: list[dict[str, Any]]) -> None:
        self._count += 1
        said = {"content": text, "reasoning_content": reasoning, "tool_calls": calls}
        self.messages.append({"role": "assistant", **said})

    def add_result(self, call: Mapping[str, Any], result: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
