"""Pieces as OpenAI's JSON. A whole answer is the same pieces joined, so it cannot differ from the streamed one."""

import codecs
import itertools
import json
import math
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from qwlab.engine.reply.completion import Piece
from qwlab.server.mcp.chat import McpPiece
from qwlab.server.protocol import Query
from qwlab.text.tokenizer import Tokenizer

LEAST_LOGPROB = -9999.0  # JSON has no infinity

# ASCII only, because some clients split a stream at U+2028 or U+0085 as if it were a line break.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Answer:
    """The answer to one query: call either `whole`, or `events` for each batch of pieces and then `last_events`."""

    id_prefix, whole_object, chunk_object = "", "", ""

    def __init__(self, query: Query, model: str, tokenizer: Tokenizer, prompts: Sequence[list[int]]) -> None:
        self.query, self._tokenizer, self._prompts = query, tokenizer, prompts
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        opening = {**self._head, "object": self.chunk_object, **({"usage": None} if query.include_usage else {})}
        self._opening = f'data: {to_json(opening)[:-1]},"choices":['
        self._begun: set[int] = set()
        self._spellings: dict[int, tuple[str, bytes]] = {}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def events(self, pieces: list[tuple[int, Piece]]) -> bytes:
        return "".join([f"{self._opening}{to_json(self._choice(*each))}]}}\n\n" for each in pieces]).encode()

    def last_events(self) -> bytes:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        event = f"data: {to_json(usage)}\n\n" if self.query.include_usage else ""
        return f"{event}data: [DONE]\n\n".encode()

    def whole(self, pieces: list[tuple[int, Piece]]) -> bytes:
        parts: list[list[Piece]] = [[] for _ in range(self.query.choices)]
        for index, piece in pieces:
            parts[index].append(piece)
        choices = [self._choice(index, _joined(each)) for index, each in enumerate(parts)]
        return to_json({**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}).encode()

    def _fields(self, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _choice(self, index: int, piece: Piece) -> dict[str, Any]:
        choice = {"index": index, **self._fields(index, piece, index not in self._begun)}
        choice["finish_reason"] = piece.finish_reason
        self._begun.add(index)
        if self.query.token_ids:
            choice["token_ids"] = piece.tokens
        if usage := piece.usage:
            self._completion_tokens += usage.completion
            if index % self.query.n == 0:
                self._prompt_tokens += usage.prompt
                self._cached_tokens += usage.cached
        return choice

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _spell(self, token: int) -> tuple[str, bytes]:
        """A name that no other token has, and the token's bytes."""
        if token not in self._spellings:
            name, data = f"token_id:{token}", b""
            if self._tokenizer.available and self._tokenizer.has_text(token):
                data = self._tokenizer.token_bytes(token)
                try:
                    name = data.decode()
                except UnicodeDecodeError:
                    name = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
            self._spellings[token] = name, data
        return self._spellings[token]


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._calls: Counter[int] = Counter()

    def _fields(self, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        stream = self.query.stream
        message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        if piece.text:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = message["reasoning"] = piece.reasoning  # clients know one or the other
        if piece.tool_calls and (calls := self._new_calls(index, piece)):
            message["tool_calls"] = calls
            if not stream:
                message["content"] = piece.text or None
        if isinstance(piece, McpPiece) and piece.mcp_calls:
            message["mcp_calls"] = piece.mcp_calls
        logprobs = {"content": self._logprobs(piece)} if "logprobs" in self.query.options else None
        return {"delta" if stream else "message": message, "logprobs": logprobs}

    def _new_calls(self, index: int, piece: Piece) -> list[dict[str, Any]]:
        sent = self._calls[index]
        calls = piece.tool_calls if self.query.parallel_calls else piece.tool_calls[: 1 - sent]
        self._calls[index] += len(calls)
        return [{"index": number, **call} for number, call in enumerate(calls, sent)] if self.query.stream else calls

    def _logprobs(self, piece: Piece) -> list[dict[str, Any]]:
        def entry(token: int, value: float) -> dict[str, Any]:
            name, data = self._spell(token)
            return {"token": name, "logprob": _finite(value), "bytes": list(data)}

        return [
            {**entry(token, value), "top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, value, top in zip(piece.tokens, piece.logprobs or (), _padded(piece.top_logprobs), strict=False)
        ]


class TextAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._offsets: Counter[int] = Counter()
        self._decoders: defaultdict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def _fields(self, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        text, echoed = piece.text, first and self.query.echo
        given, ids = self.query.prompts[index // self.query.n], self._prompts[index]
        if echoed and self._tokenizer.available:
            text = (given if isinstance(given, str) else self._tokenizer.decode(ids)) + text
        if "logprobs" not in self.query.options:
            return {"text": text, "logprobs": None}
        table: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed:
            # A string is echoed as it was given, without the BOS that the tokenizer may have added.
            shown = not isinstance(given, str) or given.startswith(self._spell(ids[0])[0].strip())
            self._add(table, index, ids[0], None, {}, shown or self._tokenizer.has_text(ids[0], True))
            for row in zip(ids[1:], piece.prompt_logprobs or (), _padded(piece.prompt_top_logprobs), strict=False):
                self._add(table, index, *row, True)
        for row in zip(piece.tokens, piece.logprobs or (), _padded(piece.top_logprobs), strict=False):
            self._add(table, index, *row, self._tokenizer.available and self._tokenizer.has_text(row[0], True))
        return {"text": text, "logprobs": table}

    def _add(
        self, table: dict[str, list[Any]], index: int, token: int, value: Any, top: dict[int, float], shown: bool
    ) -> None:
        name, data = self._spell(token)
        likeliest = None
        if value is not None:
            value = _finite(value)
            likeliest = {self._spell(other)[0]: _finite(amount) for other, amount in top.items()} | {name: value}
        for column, item in zip(table.values(), (name, value, likeliest, self._offsets[index]), strict=True):
            column.append(item)
        if shown:
            self._offsets[index] += len(self._decoders[index].decode(data))


def _joined(pieces: list[Piece]) -> Piece:
    """All of one choice's pieces as one."""
    names = ("tokens", "logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs", "tool_calls", "mcp_calls")
    lists: dict[str, Any] = {
        name: [item for each in pieces for item in getattr(each, name, None) or ()] for name in names
    }
    text, reasoning = "".join(each.text for each in pieces), "".join(each.reasoning for each in pieces)
    return McpPiece(text, reasoning, finish_reason=pieces[-1].finish_reason, usage=pieces[-1].usage, **lists)


def _padded(tops: list[dict[int, float]] | None) -> "itertools.chain[dict[int, float]]":
    return itertools.chain(tops or (), itertools.repeat({}))


def _finite(value: float) -> float:
    return value if math.isfinite(value) else LEAST_LOGPROB
