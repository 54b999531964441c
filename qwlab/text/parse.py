"""Splits a streamed reply into reasoning, content and tool calls, in time linear in its length.

The result does not depend on how the text was cut into pieces. Only tags, complete calls and the blank space that
frames them are removed: whatever else is held back comes out in `finish`. A well-formed call is given as soon as it
closes. From one that is not, the rest of the reply is held, and read once at the end.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from qwlab.text.messages import plain_tools
from qwlab.text.stream import TextStream, unfinished
from qwlab.text.tags import CLOSE, MARK, OPEN, TAGS, marked, plain
from qwlab.text.tool_formats import Call, call_starts, find_calls, parse_bare, parse_tagged

_THINK, _END_THINK, _OPEN, _CLOSE = map(marked, TAGS)
# A tag, or at most a line. A call can begin only where one of these does.
_UNIT = re.compile(f"{MARK}[^>]*>?|[^{MARK}\n]*\n+|[^{MARK}\n]+")


class ReplyParser:
    """One reply. `thinking_open` says that the prompt ended inside <think>. Calls are looked for only with `tools`.

    `tag_tokens` has the tags that count only as that token. The others count however they are spelt. With
    `one_call` the reply ends at its first call.
    """

    def __init__(
        self,
        *,
        thinking_open: bool,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tag_tokens: Mapping[int, str] | None = None,
        one_call: bool = False,
    ) -> None:
        self.tool_calls: list[Call] = []
        self.reasoning_tokens = 0
        self.one_call = one_call and bool(tools)
        functions = [tool["function"] for tool in plain_tools(tools)]
        self._schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        self._tag_tokens = dict(tag_tokens or {})
        self._spelt = [tag for tag in TAGS if tag not in self._tag_tokens.values()]
        self._thinking = thinking_open
        self._starting = True  # only blank space so far, so <think> may follow
        self._skip_breaks = False  # those after a thinking tag
        self._answer_start = self._line_start = True
        self._partial = ""  # what may become a tag
        self._reasoning: list[str] = []  # these two are ready for the caller
        self._content: list[str] = []
        self._gap: list[str] = []  # held until words follow: blank space and, while thinking, the text of `_drafts`
        self._drafts: list[Call] = []  # made while thinking; they count only if the turn ends with them
        self._after_call = False
        self._held: list[str] = []  # what may be a call
        self._head = ""  # its start, without blank space
        self._starts: list[str] = []  # those that `_head` may yet turn into; empty once it has
        self._bare = self._waits_for_close = False

    def __deepcopy__(self, memo: Any) -> "ReplyParser":
        """The schemas may be large, and never change."""
        twin = object.__new__(ReplyParser)
        vars(twin).update({name: list(it) if isinstance(it, list) else it for name, it in vars(self).items()})
        return twin

    def read(self, stream: TextStream, tokens: Sequence[int]) -> tuple[str, str]:
        """The reasoning and the content that these tokens add. `stream` spells them."""
        start = 0
        for end, token in enumerate(tokens, 1):
            if (tag := self._tag_tokens.get(token, "")) or end == len(tokens):
                was_thinking = self._thinking
                self._feed(stream.extend(tokens[start:end], tag))
                self.reasoning_tokens += end - start if was_thinking else int(self._thinking)
                start = end
        return self._ready()

    def push(self, text: str) -> tuple[str, str]:
        """The new reasoning and the new content."""
        self._feed(text)
        return self._ready()

    def finish(self, text: str = "", *, turn_ended: bool = False) -> tuple[str, str]:
        """The rest. `turn_ended` says that the model ended its turn itself, so what a call lacks was not cut off."""
        self._feed(text, final=True)
        if self._starting:
            self._begin()
        held, self._held = "".join(self._held), []
        if self._bare:
            self.tool_calls, length = parse_bare(plain(held), self._schemas)
            if length:
                held, self._gap, self._after_call = held[length:], [], True
        for source, call in find_calls(held, self._schemas, repair=turn_ended):
            if call:
                self._add_call(source, call)
            else:
                self._say(source)
        if self._drafts and turn_ended:
            self.tool_calls = self._drafts
        elif not self._after_call:
            self._release_gap()
        if self.one_call:
            del self.tool_calls[1:]
        return self._ready()

    def _ready(self) -> tuple[str, str]:
        ready = plain("".join(self._reasoning)), plain("".join(self._content))
        self._reasoning, self._content = [], []
        return ready

    def _feed(self, text: str, *, final: bool = False) -> None:
        if not (self._schemas or self._starting or self._thinking or self._skip_breaks):
            self._content += [self._partial, text]
            self._partial = ""
            return
        text = self._partial + text
        for tag in self._spelt:
            text = text.replace(tag, marked(tag))
        cut = len(text) if final else unfinished(text, [*self._spelt, _THINK, _END_THINK, _OPEN, _CLOSE])
        self._partial = text[cut:]
        for unit in _UNIT.findall(text, 0, cut):
            self._take(unit)

    def _take(self, unit: str) -> None:
        if self.one_call and self.tool_calls:
            return
        if self._starting:
            if unit.isspace():
                self._gap.append(unit)
                return
            if unit == _THINK:
                self._gap, self._starting, self._thinking, self._skip_breaks = [], False, True, True
                return
            self._begin()
        if self._skip_breaks:
            if not (unit := unit.lstrip("\n")):
                return
            self._skip_breaks = False
        if self._thinking and unit == _END_THINK:
            self._reasoning.append("".join(self._gap + self._held).rstrip("\n"))
            self._gap, self._held, self._drafts = [], [], []
            self._thinking, self._skip_breaks, self._line_start = False, True, True
            return
        if self._held:
            self._hold(unit)
        else:
            self._look_at(unit)
        self._line_start = unit.endswith("\n")

    def _begin(self) -> None:
        """The reply does not open with <think>."""
        self._starting = False
        if self._thinking:
            self._gap = ["".join(self._gap).lstrip("\n")]
        elif not self._schemas:
            self._release_gap()

    def _look_at(self, unit: str) -> None:
        """A unit outside any call."""
        if not self._schemas or unit.isspace():
            return self._say(unit)
        bare = self._answer_start and not self._thinking and unit != _OPEN
        self._answer_start = self._answer_start and self._thinking
        if not (unit == _OPEN or bare or (self._line_start and unit[0] in "<{")):
            return self._say(unit)
        self._head, self._bare, self._waits_for_close = "", bare, unit == _OPEN
        self._starts = call_starts(self._schemas, tagged=unit == _OPEN, bare=bare)
        self._hold(unit)

    def _hold(self, unit: str) -> None:
        self._held.append(unit)
        if self._starts:
            if not unit.isspace():
                self._check_head(unit)
        elif unit == _CLOSE and self._waits_for_close:
            self._waits_for_close, source = False, "".join(self._held)
            if call := parse_tagged(plain(source[len(OPEN) : -len(CLOSE)]), self._schemas):
                self._held = []
                self._add_call(source, call)

    def _check_head(self, unit: str) -> None:
        head = self._head = self._head + "".join(unit.split())
        if head.startswith(tuple(self._starts)):
            self._starts = []
            return
        self._starts = [start for start in self._starts if start.startswith(head)]
        if not self._starts:
            before, self._held, self._bare = self._held[:-1], [], False
            self._say("".join(before))
            if before:
                self._look_at(unit)
            else:
                self._say(unit)

    def _say(self, text: str) -> None:
        """Text that is no call. Blank space at its end is held, since it may turn out to frame a tag."""
        words = text.rstrip() if self._schemas or self._thinking else text
        if words:
            self._gap.append(words)
            self._release_gap()
        self._gap.append(text[len(words) :])

    def _release_gap(self) -> None:
        (self._reasoning if self._thinking else self._content).extend(self._gap)
        self._gap, self._drafts, self._after_call = [], [], False

    def _add_call(self, source: str, call: Call) -> None:
        if self._thinking:
            self._gap.append(source)
            self._drafts.append(call)
        else:
            self.tool_calls.append(call)
            self._gap, self._after_call = [], True
