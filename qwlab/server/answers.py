"""Pieces as an API's JSON. A whole answer is made from the same pieces, so it cannot differ from the streamed one."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qwlab.engine.reply.completion import Piece, Usage
from qwlab.server.errors import ApiError
from qwlab.server.protocol import Query
from qwlab.text.tokenizer import Tokenizer

# ASCII only, because some clients split a stream at U+2028 or U+0085 as if it were a line break.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

Batch = list[tuple[int, Piece]]  # what arrived together: a piece, and the index of its choice


@dataclass(frozen=True)
class McpPiece(Piece):
    mcp_calls: list[dict[str, Any]] = field(default_factory=list)  # that the server ran, with their results


def new_id(prefix: str) -> str:
    return f"{prefix}{uuid.uuid4().hex}"


class Answer:
    """The answer to one query: call either `whole`, or `first_events`, `events` for each batch, and an ending."""

    def __init__(self, query: Query, model: str, tokenizer: Tokenizer, prompts: Sequence[list[int]]) -> None:
        self.query, self._model, self._tokenizer, self._prompts = query, model, tokenizer, prompts

    def size(self, pieces: Batch) -> int:
        """How many tokens there are to write for these."""
        return sum(len(piece.tokens) for _, piece in pieces)

    def whole(self, pieces: Batch) -> bytes:
        raise NotImplementedError

    def first_events(self) -> bytes:
        return b""

    def events(self, pieces: Batch) -> bytes:
        raise NotImplementedError

    def ping(self) -> bytes:
        """Tells the client that we are still here, while a long prompt is read or a long call is written."""
        return b""

    def last_events(self) -> bytes:
        raise NotImplementedError

    def error_events(self, error: ApiError) -> bytes:
        raise NotImplementedError


class BlockAnswer(Answer):
    """One choice as a list of blocks, with named events: runs of reasoning and of text, and then the calls.

    The calls come last, or their place among the text would depend on how the reply fell into pieces.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._blocks: list[dict[str, Any]] = []  # the finished ones
        self._usage, self._last = Usage(len(self._prompts[0]), 0, 0), Piece("", "", [])
        self._mcp_calls: list[dict[str, Any]] = []
        self._calls: list[dict[str, Any]] = []
        self._texts: list[str] = []  # of the open block
        self._thinking = False
        self._events: list[str] = []

    def whole(self, pieces: Batch) -> bytes:
        self.events(pieces)
        return to_json(self._result()).encode()

    def events(self, pieces: Batch) -> bytes:
        for _, piece in pieces:
            self._write(piece.reasoning, thinking=True)
            self._write(piece.text, thinking=False)
            self._calls += piece.tool_calls
            self._mcp_calls += getattr(piece, "mcp_calls", ())
            if piece.usage:
                self._usage, self._last = piece.usage, piece
                self._end_block()
                for call in self._calls:
                    self._blocks.append(self._call(call["id"], **call["function"]))
        return self._flush()

    def _write(self, text: str, *, thinking: bool) -> None:
        if not text:
            return
        if thinking != self._thinking:
            self._end_block()
        if not self._texts:
            self._thinking = thinking
            self._open()
        self._texts.append(text)
        self._delta(text)

    def _end_block(self) -> None:
        if self._texts:
            self._blocks.append(self._close("".join(self._texts)))
            self._texts = []

    def _emit(self, kind: str, **fields: Any) -> None:
        if self.query.body.stream:
            self._events.append(f"event: {kind}\ndata: {to_json({'type': kind, **fields})}\n\n")

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return "".join(events).encode()

    def _mcp_fields(self) -> dict[str, Any]:
        return {"mcp_calls": self._mcp_calls} if self._mcp_calls else {}

    # What each API says. `_close` and `_call` return the finished block.

    def _open(self) -> None:
        raise NotImplementedError

    def _delta(self, text: str) -> None:
        raise NotImplementedError

    def _close(self, text: str) -> dict[str, Any]:
        raise NotImplementedError

    def _call(self, call_id: str, name: str, arguments: str) -> dict[str, Any]:
        raise NotImplementedError

    def _result(self) -> dict[str, Any]:
        raise NotImplementedError
