"""OpenAI's /v1/chat/completions and /v1/completions."""

import codecs
import itertools
import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import Field

from qwlab.checks import whole
from qwlab.engine.reply.completion import Piece
from qwlab.server.answers import Answer, Batch, McpPiece, new_id, to_json
from qwlab.server.errors import ApiError
from qwlab.server.protocol import Body, ChatBody, Fields, Messages, Query, schema_of, stops

MAX_CHOICES = 128  # n
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
LEAST_LOGPROB = -9999.0  # JSON has no infinity

# OpenAI's and vLLM's. Clients often send them at the value that means "off".
_REFUSED: dict[str, tuple[Any, str]] = {
    **{name: (off, "") for name, off in {"best_of": 1, "suffix": "", "modalities": ["text"], "echo": False}.items()},
    "skip_special_tokens": (True, ""),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False, "")),
    **dict.fromkeys(("audio", "web_search_options", "chat_template", "documents", "prompt_logprobs"), (None, "")),
    **dict.fromkeys(("bad_words", "allowed_token_ids", "truncate_prompt_tokens"), (None, "")),
    **dict.fromkeys(("functions", "function_call"), (None, "Use tools and tool_choice.")),
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_grammar", "grammar"),
        (None, "Use response_format, choices or regex."),
    ),
}


class StreamOptions(Fields):
    include_usage: bool = False


class _CompletionBody(Body):
    n: Any = 1
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stop: str | list[Any] = []
    logit_bias: dict[str, Any] = {}
    response_format: dict[str, Any] = {"type": "text"}
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    min_tokens: Any = None  # vLLM's names for three of our options
    guided_choice: Any = None
    guided_regex: Any = None

    def _options(self, default_tokens: int | None) -> dict[str, Any]:
        if not all(re.fullmatch("[0-9]{1,10}", key) for key in self.logit_bias):
            raise ApiError("The keys of logit_bias must be token ids.", param="logit_bias")
        limits = (self.max_completion_tokens, self.max_tokens)
        return {
            "max_new_tokens": next((limit for limit in limits if limit is not None), default_tokens),
            "stop": stops(self.stop, "stop"),
            "logit_bias": {int(key): amount for key, amount in self.logit_bias.items()},
            "json_schema": schema_of(self.response_format, "response_format"),
            "min_new_tokens": self.min_tokens,
            "choices": self.guided_choice or None,
            "regex": self.guided_regex or None,
        }


class ChatCompletionBody(_CompletionBody, ChatBody):
    messages: Messages
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)

    REFUSED = _REFUSED | {"prompt": (None, "It belongs to /v1/completions.")}

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if not (self.add_generation_prompt or self.continue_final_message):
            raise ApiError(
                "add_generation_prompt can be false only with continue_final_message.", param="add_generation_prompt"
            )
        options = self._options(None) | {
            "tools": self.tools or None,
            "tool_choice": None if self.tool_choice == "auto" else self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort or None,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return self._chat_query(self.messages, options, whole("n", self.n, 1, MAX_CHOICES))


class TextCompletionBody(_CompletionBody):
    prompt: Any = None
    echo: bool = False
    logprobs: Any = False

    REFUSED = (
        {name: rule for name, rule in _REFUSED.items() if name != "echo"}
        | {
            name: (None, "It belongs to /v1/chat/completions.")
            for name in ChatCompletionBody.model_fields
            if name not in (*_CompletionBody.model_fields, "logprobs")
        }
        | {"add_generation_prompt": (True, "")}
    )

    def query(self) -> Query:
        options = self._options(COMPLETION_TOKENS)
        if self.logprobs is not False:
            options |= {"logprobs": self.logprobs, "prompt_logprobs": self.echo}
        return self._query(self._prompts(), options, whole("n", self.n, 1, MAX_CHOICES))

    def _prompts(self) -> list[Any]:
        if isinstance(prompt := self.prompt, str):
            return [prompt]
        if isinstance(prompt, list) and prompt:
            prompts = prompt if isinstance(prompt[0], str | list) else [prompt]
            if all(isinstance(one, str) or (isinstance(one, list) and {*map(type, one)} <= {int}) for one in prompts):
                return prompts
        raise ApiError("prompt must be a string, a list of token ids, or a list of either.", param="prompt")


class _CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "", "", ""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._head = {"id": new_id(f"{self.id_prefix}-"), "created": int(time.time()), "model": self._model}
        self._with_usage = self.query.body.stream_options.include_usage
        opening = {**self._head, "object": self.chunk_object, **({"usage": None} if self._with_usage else {})}
        self._opening = f'data: {to_json(opening)[:-1]},"choices":['
        self._begun: set[int] = set()
        self._spellings: dict[int, tuple[str, bytes]] = {}
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def events(self, pieces: Batch) -> bytes:
        return "".join([f"{self._opening}{to_json(self._choice(*each))}]}}\n\n" for each in pieces]).encode()

    def last_events(self) -> bytes:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        event = f"data: {to_json(usage)}\n\n" if self._with_usage else ""
        return f"{event}data: [DONE]\n\n".encode()

    def error_events(self, error: ApiError) -> bytes:
        return f"data: {to_json(error.body())}\n\ndata: [DONE]\n\n".encode()

    def whole(self, pieces: Batch) -> bytes:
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
        if self.query.body.return_token_ids:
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


class ChatAnswer(_CompletionAnswer):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._calls: Counter[int] = Counter()

    def _fields(self, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        stream = self.query.body.stream
        message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        if piece.text:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = message["reasoning"] = piece.reasoning  # clients know one or the other
        if calls := piece.tool_calls:
            numbered = [{"index": number, **call} for number, call in enumerate(calls, self._calls[index])]
            message["tool_calls"] = numbered if stream else calls
            self._calls[index] += len(calls)
            if not stream:
                message["content"] = piece.text or None
        if isinstance(piece, McpPiece) and piece.mcp_calls:
            message["mcp_calls"] = piece.mcp_calls
        logprobs = {"content": self._logprobs(piece)} if "logprobs" in self.query.options else None
        return {"delta" if stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, piece: Piece) -> list[dict[str, Any]]:
        def entry(token: int, value: float) -> dict[str, Any]:
            name, data = self._spell(token)
            return {"token": name, "logprob": _finite(value), "bytes": list(data)}

        return [
            {**entry(token, value), "top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, value, top in zip(piece.tokens, piece.logprobs or (), _padded(piece.top_logprobs), strict=False)
        ]


class TextAnswer(_CompletionAnswer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._offsets: Counter[int] = Counter()
        self._decoders: defaultdict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")(errors="replace")
        )

    def size(self, pieces: Batch) -> int:
        echoed = {index for index, _ in pieces} - self._begun if self.query.body.echo else ()
        return super().size(pieces) + sum(len(self._prompts[index]) for index in echoed)

    def _fields(self, index: int, piece: Piece, first: bool) -> dict[str, Any]:
        text, echoed = piece.text, first and self.query.body.echo
        given, ids = self.query.prompts[index // self.query.n], self._prompts[index]
        if echoed and self._tokenizer.available:
            text = (given if isinstance(given, str) else self._tokenizer.decode(ids)) + text
        if "logprobs" not in self.query.options:
            return {"text": text, "logprobs": None}
        table: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if echoed:
            # A string is echoed as it was given, without the BOS that the tokenizer may have added.
            shown = not isinstance(given, str) or given.startswith(self._spell(ids[0])[0].strip())
            self._add(table, index, ids[0], None, {}, shown or self._tokenizer.is_shown(ids[0]))
            for row in zip(ids[1:], piece.prompt_logprobs or (), _padded(piece.prompt_top_logprobs), strict=False):
                self._add(table, index, *row, True)
        for row in zip(piece.tokens, piece.logprobs or (), _padded(piece.top_logprobs), strict=False):
            self._add(table, index, *row, self._tokenizer.available and self._tokenizer.is_shown(row[0]))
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


def _padded(tops: list[dict[int, float]] | None) -> Iterator[dict[int, float]]:
    return itertools.chain(tops or (), itertools.repeat({}))


def _finite(value: float) -> float:
    return value if math.isfinite(value) else LEAST_LOGPROB
