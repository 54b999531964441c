"""OpenAI's Responses API, which Codex speaks: /v1/responses. Nothing is stored, so each request has its history."""

import itertools
import json
import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from pydantic import Field

from qwlab.server.answers import BlockAnswer, new_id
from qwlab.server.errors import ApiError
from qwlab.server.protocol import ChatBody, Fields, Messages, Query, function_tool, schema_of
from qwlab.textfile import warn_once

_STATELESS = "qwlab stores nothing: set store to false, and send the whole conversation as input."
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Item(Fields):
    type: str = "message"
    role: str = ""
    content: Any = None
    summary: Any = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = None
    input: Any = ""
    output: Any = ""


class Tool(Fields):
    type: str
    name: str = ""
    description: str | None = None
    parameters: Any = None
    format: dict[str, Any] = {}  # of a custom tool, whose input is free text
    tools: list[Any] = []  # of a namespace
    namespace: str = ""


class Reasoning(Fields):
    effort: str | None = None


class Text(Fields):
    format: dict[str, Any] = {"type": "text"}


class ResponsesBody(ChatBody):
    input: Messages | str
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[Any] = []

    REFUSED = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), (None, _STATELESS)),
        "background": (False, ""),
        "top_logprobs": (0, "Log-probabilities come from /v1/chat/completions."),
    }

    def query(self) -> Query:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(self.REFUSED["top_logprobs"][1], param="include")
        if not self.input:
            raise ApiError("input is empty.", param="input")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for number, item in enumerate(items):
            _add(messages, Item.read(item, f"input.{number}"))
        if self.tools and not self.offered:
            raise ApiError("qwlab has none of OpenAI's own tools. Give a function or a custom tool.", param="tools")
        if isinstance(choice := self.tool_choice, dict):
            named = Tool.read(choice, "tool_choice")
            if named.type not in ("function", "custom"):
                raise ApiError("tool_choice must be auto, none, required, or one of your tools.", param="tool_choice")
            choice = {"name": _full_name(named.namespace, named.name)}
        options = {
            "max_new_tokens": self.max_output_tokens,
            "tools": [_function(name, tool) for name, tool in self.offered.items()] or None,
            "tool_choice": None if choice == "auto" else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "json_schema": schema_of(self.text.format, "text.format"),
        }
        return self._chat_query(messages, options)

    @cached_property
    def offered(self) -> dict[str, Tool]:
        """By the name that the model sees."""
        return {_full_name(tool.namespace, tool.name): tool for tool in _tools(self.tools, "tools", "")}


def _tools(listed: list[Any], where: str, namespace: str) -> Iterator[Tool]:
    for number, given in enumerate(listed):
        tool = Tool.read(given, f"{where}.{number}")
        if tool.type == "namespace":
            yield from _tools(tool.tools, f"{where}.{number}.tools", tool.name)
        elif tool.type in ("function", "custom"):
            yield tool.model_copy(update={"namespace": namespace})
        elif tool.type == "mcp":
            raise ApiError("A request cannot name an MCP server. Start the server with --mcp-config.", param=where)
        else:  # Codex offers web_search unasked
            warn_once(f"Tools of the type {tool.type!r:.100} are OpenAI's own, and are left out.")


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _function(name: str, tool: Tool) -> dict[str, Any]:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters)
    grammar = f"\n\nThe input follows this grammar:\n{tool.format['definition']}" if "definition" in tool.format else ""
    return function_tool(name, (tool.description or "") + grammar, _FREE_TEXT)


def _add(messages: list[dict[str, Any]], item: Item) -> None:
    """The reasoning, text and calls of one turn are separate items, and become one message."""

    def turn(*unless: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1].get(key) for key in unless):
            messages.append({"role": "assistant", "tool_calls": []})
        return messages[-1]

    if item.type == "message" and item.role == "assistant":
        turn("content")["content"] = item.content
    elif item.type == "message":
        messages.append({"role": item.role, "content": item.content})
    elif item.type == "reasoning":
        turn("reasoning", "content", "tool_calls")["reasoning"] = item.content or item.summary
    elif item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        function = {"name": _full_name(item.namespace, item.name), "arguments": arguments}
        turn()["tool_calls"].append({"id": item.call_id, "function": function})
    elif item.type in ("function_call_output", "custom_tool_call_output"):
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
    elif item.type == "item_reference":
        raise ApiError(f"An item_reference cannot be followed. {_STATELESS}", param="input")
    else:  # what another provider's own tools left in the history
        warn_once(f"Input items of the type {item.type!r:.100} are left out.")


class ResponsesAnswer(BlockAnswer):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._id, self._created, self._item_id = new_id("resp_"), int(time.time()), ""
        self._numbers = itertools.count()

    def first_events(self) -> bytes:
        self._emit("response.created", response=self._result())
        return self.ping()

    def ping(self) -> bytes:
        self._emit("response.in_progress", response=self._result())
        return self._flush()

    def last_events(self) -> bytes:
        result = self._result()
        self._emit(f"response.{result['status']}", response=result)
        return self._flush()

    def error_events(self, error: ApiError) -> bytes:
        """OpenAI's client raises at the first, and Codex reads the second."""
        self._emit("error", code=error.code, message=str(error), param=error.param, **error.body())
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._emit("response.failed", response=self._result() | {"status": "failed", "error": failure})
        return self._flush()

    def _emit(self, kind: str, **fields: Any) -> None:
        super()._emit(kind, sequence_number=next(self._numbers), **fields)

    def _item_event(self, kind: str, **fields: Any) -> None:
        place = {} if "item" in fields else {"item_id": self._item_id}
        self._emit(f"response.{kind}", output_index=len(self._blocks), **place, **fields)

    def _text_event(self, stage: str, **fields: Any) -> None:
        if self._thinking:
            self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        else:
            self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _open(self) -> None:
        self._item_id = new_id("rs_" if self._thinking else "msg_")
        self._item_event("output_item.added", item=self._item([], "in_progress"))
        self._item_event("content_part.added", content_index=0, part=self._part(""))

    def _delta(self, text: str) -> None:
        self._text_event("delta", delta=text)

    def _close(self, text: str) -> dict[str, Any]:
        item = self._item([self._part(text)], "incomplete" if self._last.finish_reason == "length" else "completed")
        self._text_event("done", text=text)
        self._item_event("content_part.done", content_index=0, part=self._part(text))
        self._item_event("output_item.done", item=item)
        return item

    def _item(self, content: list[Any], status: str) -> dict[str, Any]:
        kind = {"type": "reasoning", "summary": []} if self._thinking else {"type": "message", "role": "assistant"}
        return {"id": self._item_id, **kind, "content": content, "status": status}

    def _part(self, text: str) -> dict[str, Any]:
        if self._thinking:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _call(self, call_id: str, name: str, arguments: str) -> dict[str, Any]:
        tool = self.query.body.offered[name]
        kind, key, value, prefix = "function_call", "arguments", arguments, "fc_"
        if tool.type == "custom":
            kind, key, prefix, values = "custom_tool_call", "input", "ctc_", list(json.loads(arguments).values())
            value = values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
        self._item_id = new_id(prefix)
        item = {"id": self._item_id, "type": kind, "call_id": call_id, "name": tool.name, key: value}
        item |= {"status": "completed", **({"namespace": tool.namespace} if tool.namespace else {})}
        self._item_event("output_item.added", item=item | {key: "", "status": "in_progress"})
        self._item_event(f"{kind}_{key}.delta", delta=value)
        self._item_event(f"{kind}_{key}.done", name=tool.name, **{key: value})
        self._item_event("output_item.done", item=item)
        return item

    def _result(self) -> dict[str, Any]:
        body, reason, usage = self.query.body, self._last.finish_reason, self._usage
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        echoed = ("instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": {None: "in_progress", "length": "incomplete"}.get(reason, "completed"),
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "error": None,
            "output": self._blocks,
            "usage": counts if reason else None,
            "store": False,
            **{name: getattr(body, name) for name in echoed},
            **{name: body.extras.get(name) for name in ("temperature", "top_p", "metadata")},
            **self._mcp_fields(),
        }
