"""Checks messages and tools in OpenAI's shape, and turns them into the plain form that chat templates expect."""

import json
from collections.abc import Mapping
from typing import Any

from qwlab.errors import RequestError

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool", "observation", "ipython")


def plain_messages(messages: object) -> list[Message]:
    """Copies of `messages` with content as one string, arguments as a dict and reasoning as `reasoning_content`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a list with at least one item, such as {"role": "user", "content": "Hi"}.')
    return [_message(message, f"messages[{n}]") for n, message in enumerate(messages)]


def plain_tools(tools: object) -> list[dict[str, Any]]:
    """Each tool as {"type": "function", "function": {...}}. The inner part alone is accepted too."""
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise RequestError(f"tools must be a list, not {type(tools).__name__}.")
    plain = []
    for n, item in enumerate(tools):
        tool = _fields(item, f"tools[{n}]")
        if tool.get("type", "function") != "function":
            raise RequestError(f"tools[{n}] has the type {tool['type']!r}; only 'function' is supported.")
        function = _function(tool, f"tools[{n}]")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise RequestError(f"The parameters of tools[{n}] must be a JSON schema, as a dict.")
        # The order of the keys shows in the prompt, so the caller's is kept.
        plain.append(
            tool | {"function": function} if "function" in tool else {"type": "function", "function": function}
        )
    return plain


def _fields(item: Any, where: str) -> dict[str, Any]:
    """`item` as a dict without its None values. It may be an object that OpenAI's client returned."""
    item = item.model_dump() if hasattr(item, "model_dump") else item
    if not isinstance(item, Mapping):
        raise RequestError(f"{where} must be a dict, not {type(item).__name__}.")
    return {key: value for key, value in item.items() if value is not None}


def _function(item: dict[str, Any], where: str) -> dict[str, Any]:
    function = _fields(item.get("function", item), f"{where}.function")
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise RequestError(f"{where} needs a function name.")
    return function


def _message(item: object, where: str) -> Message:
    message = _fields(item, where)
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") not in _ROLES:
        raise RequestError(f"{where} has the role {message.get('role')!r}; expected system, user, assistant or tool.")
    if "content" not in message and message["role"] != "assistant":
        raise RequestError(f"{where} has no content.")
    message["content"] = _text(message.get("content", ""), f"{where}.content")

    if reasoning := message.pop("reasoning_content", None) or message.pop("reasoning", None):
        message["reasoning_content"] = _text(reasoning, f"{where}.reasoning")
    message.pop("reasoning", None)

    # Some templates ask only whether the key is there, so an empty list must go.
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}.tool_calls must be a list.")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{where} must be a string or a list of text parts, not {type(content).__name__}.")
    texts = []
    for n, item in enumerate(content):
        part = {"text": item} if isinstance(item, str) else _fields(item, f"{where}[{n}]")
        kind = part.get("type", "text" if "text" in part else next(iter(part), "text"))
        if kind not in ("text", "input_text", "output_text"):
            raise RequestError(f"{where}[{n}] is of type {kind!r}, but qwlab runs text only.")
        if not isinstance(part.get("text"), str):
            raise RequestError(f"{where}[{n}] needs a string as its 'text'.")
        texts.append(part["text"])
    return "".join(texts)


def _call(item: object, where: str) -> dict[str, Any]:
    call = _fields(item, where)
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The arguments of {where} are not valid JSON: {error}.") from None
    if not isinstance(arguments, Mapping):
        raise RequestError(f"The arguments of {where} must be a JSON object.")
    kept = {"id": call["id"]} if "id" in call else {}
    return kept | {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
