"""Splits a streamed reply into reasoning, content and tool calls.

The result does not depend on how the text was cut into pieces. Only tags, complete calls and the blank space that
frames them are removed: whatever else is held back comes out in `finish`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qwlab.text.messages import plain_tools
from qwlab.text.stream import unfinished
from qwlab.text.tool_formats import CLOSE, OPEN, Call, may_be_bare, may_be_tagged, parse_bare, parse_tagged

THINK, END_THINK = "<think>", "</think>"

# A state consumes what it can of the held text, and returns the next state, or None to wait for more.
State = Callable[[], Any]


class ReplyParser:
    """One reply. `thinking_open` says that the prompt ended inside <think>. Calls are looked for only with `tools`."""

    def __init__(self, *, thinking_open: bool, tools: Sequence[Mapping[str, Any]] | None = None) -> None:
        self.tool_calls: list[Call] = []
        functions = [tool["function"] for tool in plain_tools(tools)]
        self._schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        self._thinking_open = thinking_open
        self._state: State = self._start
        self._final = False
        self._held = ""
        self._reasoning = self._content = ""  # Ready for the caller.
        self._gap = ""  # The blank space before an opening tag, which is content only if no call follows.
        self._searched = 0  # No closing tag that starts before here ends the open call.
        self._after_call = False

    def push(self, text: str) -> tuple[str, str]:
        """The new reasoning and the new content."""
        self._held += text
        while state := self._state():
            self._state = state
        ready = self._reasoning, self._content
        self._reasoning = self._content = ""
        return ready

    def finish(self) -> tuple[str, str]:
        """The rest, now that the reply has ended."""
        self._final = True
        return self.push("")

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _start(self) -> State | None:
        text = self._held.lstrip()
        if text.startswith(THINK):
            self._held = text.removeprefix(THINK)
        elif THINK.startswith(text) and not self._final:
            return None
        elif not self._thinking_open:
            return self._bare_calls
        return self._after_line_breaks(self._think)

    def _after_line_breaks(self, then: State) -> State:
        def skip() -> State | None:
            self._held = self._held.lstrip("\n")
            return then if self._held else None

        return skip

    def _think(self) -> State | None:
        thought, tag, rest = self._held.partition(END_THINK)
        if tag:
            self._reasoning += thought.rstrip("\n")
            self._held = rest
            return self._after_line_breaks(self._bare_calls)
        if not self._final:
            thought = thought[: unfinished(thought, [END_THINK])].rstrip("\n")
        self._reasoning += self._take(len(thought))
        return None

    def _bare_calls(self) -> State | None:
        if not self._schemas:
            return self._plain
        if may_be_bare(self._held, self._schemas):
            if not self._final:
                return None
            self.tool_calls, self._held = parse_bare(self._held, self._schemas)
            self._after_call = bool(self.tool_calls)
        return self._between_calls

    def _plain(self) -> None:
        self._content += self._take(len(self._held))

    def _between_calls(self) -> State | None:
        text, tag, rest = self._held.partition(OPEN)
        if not tag and not self._final:
            text = text[: unfinished(text, [OPEN])]
        words = text.rstrip()
        self._after_call = self._after_call and not words
        self._content += self._take(len(words))
        if tag:
            self._gap, self._held, self._searched = text[len(words) :], rest, 0
            return self._tagged_call
        if self._final and not self._after_call:
            self._plain()
        return None

    def _tagged_call(self) -> State | None:
        if may_be_tagged(self._held):
            # A closing tag may be part of an argument, so each one is tried in turn.
            while (end := self._held.find(CLOSE, self._searched)) >= 0:
                if call := parse_tagged(self._held[:end], self._schemas):
                    self.tool_calls.append(call)
                    self._take(end + len(CLOSE))
                    self._after_call = True
                    return self._between_calls
                self._searched = end + 1
            self._searched = max(self._searched, len(self._held) - len(CLOSE))
            if not self._final:
                return None
        self._content += self._gap + OPEN
        self._after_call = False
        return self._between_calls
