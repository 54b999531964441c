"""Anthropic's Messages API, which Claude Code speaks: /v1/messages and /v1/messages/count_tokens."""

import json
from typing import Any, Literal

from pydantic import Field

from qwlab.server.answers import BlockAnswer, new_id
from qwlab.server.errors import ApiError
from qwlab.server.protocol import ChatBody, Fields, Messages, Query, function_tool, schema_of, stops
from qwlab.text.messages import left_out, whole_characters
from qwlab.textfile import warn_once

# Claude Code opens its system prompt with this block. It differs in every request, so no prefix would ever be reused.
_BILLING = "x-anthropic-billing-header:"
_SIGNATURE = "qwlab"  # nothing checks it, but clients send back only thinking that has one
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[Any] = ""


class Block(Fields):
    type: str
    text: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    content: Any = ""
    is_error: bool = False


class Tool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Any = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class OutputConfig(Fields):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(ChatBody):
    messages: Messages
    system: str | list[Any] = ""
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: list[Any] = []
    tools: list[Any] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: dict[str, Any] | None = None  # the older name of output_config.format

    REFUSED = {"mcp_servers": (None, "Start the server with --mcp-config."), "container": (None, "")}

    def query(self) -> Query:
        system = self.system
        if isinstance(system, list):
            blocks = [Block.read(block, f"system.{number}") for number, block in enumerate(system)]
            system = "".join(block.text for block in blocks if not block.text.startswith(_BILLING))
        if not self.messages:
            raise ApiError("messages needs at least one item.", param="messages")
        messages = [{"role": "system", "content": system}] if system else []
        for number, turn in enumerate(self.messages):
            where = f"messages.{number}"
            messages += _messages(Turn.read(turn, where), f"{where}.content", only=len(self.messages) == 1)
        choice, thinking, wanted = self.tool_choice, self.thinking, self.output_config.format or self.output_format
        options = {
            "max_new_tokens": self.max_tokens,
            "stop": stops(self.stop_sequences, "stop_sequences"),
            "tools": self._functions() or None,
            "tool_choice": {"auto": None, "any": "required", "none": "none"}.get(choice.type, {"name": choice.name}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": thinking.type != "disabled" if thinking else None,
            "thinking_budget": thinking.budget_tokens if thinking else None,
            "reasoning_effort": self.output_config.effort,
            "json_schema": schema_of(wanted, "output_config.format") if wanted else None,
        }
        if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            options["continue_final_message"] = True  # in this API, that is the start of the reply
        return self._chat_query(messages, options)

    def _functions(self) -> list[dict[str, Any]]:
        functions = []
        for number, given in enumerate(self.tools):
            if (tool := Tool.read(given, f"tools.{number}")).type == "custom":
                functions.append(function_tool(tool.name, tool.description, tool.input_schema))
            else:
                warn_once(f"Tools of the type {tool.type!r:.100} are Anthropic's own, and are left out.")
        if self.tools and not functions:
            raise ApiError("qwlab has none of Anthropic's own tools. Give a tool with an input_schema.", param="tools")
        return functions


def _messages(turn: Turn, where: str, *, only: bool) -> list[dict[str, Any]]:
    """One turn as chat messages. A user's holds the results of calls, each of which is a message of its own.

    Claude Code joins a turn that was refused to the user's next, so a block is refused only in the `only` turn.
    """
    if isinstance(turn.content, str):
        return [{"role": turn.role, "content": whole_characters(turn.content)}]
    results, calls, parts = [], [], list[Any]()
    for number, given in enumerate(turn.content):
        block = Block.read(given, f"{where}.{number}")
        if block.type == "tool_result":
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _result(block)})
        elif block.type == "tool_use":
            calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
        elif document := _document(given):
            parts.append(document["text"])
        elif block.type == "text":
            parts.append(whole_characters(block.text))
        elif block.type == "image":
            parts.append(given | {"optional": not only})
        else:
            parts.append(given if only or block.type.endswith("thinking") else left_out(block.type))
    if results and not parts:
        return results
    return [*results, {"role": turn.role, "content": parts, "tool_calls": calls}]


def _document(block: Any) -> dict[str, str] | None:
    """A block of text in its place, if it is a document of plain text."""
    match block:
        case {"type": "document", "source": {"type": "text", "data": text}}:
            title = f"{block['title']}\n\n" if block.get("title") else ""
            return {"type": "text", "text": whole_characters(f"{title}{text}\n\n")}
    return None


def _result(block: Block) -> Any:
    """Chat templates have no flag for a call that failed, so the text has to say it."""
    content = block.content
    if isinstance(content, list):
        content = [_document(each) or each for each in content]
    match content:
        case str(text) | [{"type": "text", "text": str(text)}, *_] if block.is_error:
            if "error" not in text[:40].lower():
                return f"Error: {text}" if isinstance(content, str) else ["Error: ", *content]
    return content


def error_body(error: ApiError) -> dict[str, Any]:
    # At these words Claude Code compacts its history.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{opening}{error}"}}


class MessagesAnswer(BlockAnswer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._id = new_id("msg_")

    def first_events(self) -> bytes:
        self._emit("message_start", message=self._result())
        return self._flush()

    def ping(self) -> bytes:
        self._emit("ping")
        return self._flush()

    def last_events(self) -> bytes:
        self._emit("message_delta", delta=self._ending() | self._mcp_fields(), usage=self._counts())
        self._emit("message_stop")
        return self._flush()

    def error_events(self, error: ApiError) -> bytes:
        self._emit("error", error=error_body(error)["error"])
        return self._flush()

    def _open(self) -> None:
        self._block_event("start", content_block=self._block("", signature=""))

    def _delta(self, text: str) -> None:
        kind = "thinking" if self._thinking else "text"
        self._block_event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self, text: str) -> dict[str, Any]:
        if self._thinking:
            self._block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        self._block_event("stop")
        return self._block(text, _SIGNATURE)

    def _block(self, text: str, signature: str) -> dict[str, Any]:
        if self._thinking:
            return {"type": "thinking", "thinking": text, "signature": signature}
        return {"type": "text", "text": text}

    def _call(self, call_id: str, name: str, arguments: str) -> dict[str, Any]:
        block = {"type": "tool_use", "id": call_id.replace("call_", "toolu_"), "name": name, "input": {}}
        self._block_event("start", content_block=block)
        self._block_event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        self._block_event("stop")
        return block | {"input": json.loads(arguments)}

    def _block_event(self, kind: str, **fields: Any) -> None:
        self._emit(f"content_block_{kind}", index=len(self._blocks), **fields)

    def _result(self) -> dict[str, Any]:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": self._blocks, **self._ending(), "usage": self._counts(), **self._mcp_fields()}

    def _ending(self) -> dict[str, Any]:
        reasons = {"stop": "stop_sequence" if self._last.stop else "end_turn", "tool_calls": "tool_use"}
        early = self._usage.completion < (self.query.body.max_tokens or 0) and not self._mcp_calls
        reasons["length"] = "model_context_window_exceeded" if early else "max_tokens"
        reason = reasons.get(self._last.finish_reason or "")
        return {"stop_reason": reason, "stop_sequence": self._last.stop if reason == "stop_sequence" else None}

    def _counts(self) -> dict[str, int]:
        """Unlike OpenAI's, this API's input tokens leave out the cached ones."""
        usage = self._usage
        cache = {"cache_read_input_tokens": usage.cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": usage.prompt - usage.cached, "output_tokens": usage.completion, **cache}
