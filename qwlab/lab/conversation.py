"""A conversation with all its branches: a tree of turns, one path of which is shown."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from qwlab.engine.reply.completion import Completion, Timings
from qwlab.errors import ConfigError, RequestError
from qwlab.lab.stored import Stored, Table
from qwlab.text.messages import plain_messages

PNG = "data:image/png;base64,"
_PLAIN_FIELDS = ("text", "reasoning", "tool_calls", "finish_reason", "prompt_tokens", "cached_tokens")


@dataclass(frozen=True)
class Turn:
    id: int
    parent: int | None  # the turn before it, whose id is lower
    question: str
    reply: Completion
    model: str  # the reply's ids mean nothing to another model
    thinking: bool | None  # as it was asked, since that changes the prompt
    chosen: int | None = None  # in a branch, the index of the first token that the user chose
    shown: int = 0  # among turns with one parent, the highest is on the path
    images: Sequence[str] = ()  # data URLs, which come before the question


def user_message(question: str, images: Sequence[str]) -> dict[str, Any]:
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": question}] if parts else question}


@dataclass(frozen=True, repr=False)
class Conversation(Stored):
    opening: list[dict[str, Any]]  # messages that come before the first turn, such as the system's
    turns: list[Turn]

    def path(self) -> list[Turn]:
        path: list[Turn] = []
        while versions := self.after(path[-1].id if path else None):
            path.append(max(versions, key=lambda turn: turn.shown))
        return path

    def after(self, parent: int | None) -> list[Turn]:
        """The versions of the turn that follows `parent`, oldest first."""
        return [turn for turn in self.turns if turn.parent == parent]

    def messages(self, turns: int | None = None) -> list[dict[str, Any]]:
        """The path, or its first `turns`, in OpenAI's shape."""
        messages = [dict(message) for message in self.opening]
        for turn in self.path()[:turns]:
            messages += [user_message(turn.question, turn.images), {"role": "assistant", "content": turn.reply.text}]
        return messages

    def add(self, turn: Turn) -> None:
        self.turns.append(turn)
        self.show(turn)

    def show(self, turn: Turn) -> None:
        latest = max(each.shown for each in self.turns) + 1
        self.turns[:] = [replace(each, shown=latest) if each.id == turn.id else each for each in self.turns]

    def without(self, turn: Turn) -> Self:
        """A copy in which the turns that followed this one follow its parent."""
        turns = [replace(t, parent=turn.parent) if t.parent == turn.id else t for t in self.turns if t.id != turn.id]
        rest = replace(self, turns=turns)
        if following := self.after(turn.id):
            rest.show(max(following, key=lambda each: each.shown))
        return rest

    def records(self) -> Table:
        shown = {turn.id for turn in self.path()}
        return [
            {"id": t.id, "parent": t.parent, "shown": t.id in shown, "question": t.question, "reply": t.reply.text}
            for t in self.turns
        ]

    def content(self) -> dict[str, Any]:
        turns = [vars(turn) | {"reply": _write_reply(turn.reply)} for turn in self.turns]
        return {"conditions": asdict(self.conditions), "opening": self.opening, "turns": turns}

    @classmethod
    def load(cls, path: Path | str) -> Self:
        stored: Any = super().load(path)
        turns: dict[int, Turn] = {}
        try:
            for row in stored.turns:
                turn = Turn(**row | {"reply": _read_reply(row["reply"]), "shown": int(row["shown"])})
                if not (type(turn.id) is int and turn.id not in turns and turn.parent in (None, *turns)):
                    raise ValueError(f"turn {turn.id!r:.20} is repeated, or comes before its parent")
                if not all(isinstance(text, str) for text in (turn.question, turn.reply.text, turn.reply.reasoning)):
                    raise ValueError(f"turn {turn.id} has a question or a reply that is not text")
                if not all(isinstance(url, str) and url.startswith(PNG) for url in turn.images):
                    raise ValueError(f"turn {turn.id} has an image that is not a PNG file's data URL")
                turns[turn.id] = replace(turn, images=tuple(turn.images))
            plain_messages([*stored.opening, {"role": "user", "content": "?"}])
        except (ValueError, KeyError, TypeError, RequestError) as error:
            raise ConfigError(f"{path} cannot be read as a Conversation: {error!r}") from None
        return replace(stored, turns=list(turns.values()))


def _write_reply(reply: Completion) -> dict[str, Any]:
    """A token that the user typed has no log-probability: NaN in a Completion, and null in a file."""
    return {name: getattr(reply, name) for name in _PLAIN_FIELDS} | {
        "tokens": reply.tokens,
        "timings": asdict(reply.timings),
        "logprobs": [None if math.isnan(value) else value for value in reply.logprobs or ()],
        "top_logprobs": [list(top.items()) for top in reply.top_logprobs or ()],
    }


def _read_reply(row: dict[str, Any]) -> Completion:
    reply = Completion(
        **{name: row[name] for name in _PLAIN_FIELDS},
        tokens=[int(token) for token in row["tokens"]],
        timings=Timings(**row["timings"]),
        logprobs=[math.nan if value is None else float(value) for value in row["logprobs"]],
        top_logprobs=[{int(token): float(value) for token, value in top} for top in row["top_logprobs"]],
    )
    if not len(reply.tokens) == len(row["logprobs"]) == len(row["top_logprobs"]):
        raise ValueError("a reply's tokens and log-probabilities differ in number")
    return reply
