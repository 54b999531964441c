"""Checks messages and tools in OpenAI's shape, and turns them into the plain form that chat templates expect.

A client sends its whole history again at every turn, so a flaw that is refused there would end the conversation for
good. Whatever has a sensible reading is therefore given one. Only the newest message, if it is the user's, is strict.
"""

import itertools
import json
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from qwlab.errors import RequestError
from qwlab.text.images import ImagePart

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool", "observation", "ipython")
_SYNONYMS = {"developer": "system", "function": "tool"}
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE = f"\ufffc{secrets.token_hex(16)}"  # an image's place in a message's text, which no text can imitate
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain_messages(messages: object, images: list[ImagePart] | None = None) -> list[Message]:
    """Copies of `messages` with content as one string, arguments as a dict and reasoning as `reasoning_content`.

    The images of users and tools are added to `images`, if that is given, and each leaves an IMAGE in its content.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError('messages must be a list with at least one item, such as {"role": "user", "content": "Hi"}.')
    found: list[list[ImagePart] | None] = [None if images is None else [] for _ in messages]
    chat = [_message(message, f"messages[{n}]", n == len(messages) - 1, found[n]) for n, message in enumerate(messages)]
    order = _in_the_order_of_calls(chat)
    if images is not None:
        images += [image for n in order for image in found[n] or ()]
    return [chat[n] for n in order]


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
            raise RequestError(f"tools[{n}] has the type {tool['type']!r:.80}; only 'function' is supported.")
        function = _fields(tool.get("function", tool), f"tools[{n}].function")
        if not isinstance(function.get("name"), str) or not function["name"]:
            raise RequestError(f"tools[{n}] needs a function name.")
        if "parameters" in function:
            function["parameters"] = _decoded(function["parameters"]) or {}
            if not isinstance(function["parameters"], Mapping):
                raise RequestError(f"The parameters of tools[{n}] must be a JSON schema, as a dict.")
        # The order of the keys shows in the prompt, so the caller's is kept.
        plain.append(
            tool | {"function": function} if "function" in tool else {"type": "function", "function": function}
        )
    return plain


def whole_characters(text: str) -> str:
    """JavaScript clients cut long text inside an emoji, and leave half of it."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def left_out(kind: str) -> str:
    """What the model reads in place of a picture or the like."""
    return f"[{kind[:80]}: left out, not text]"


def _in_the_order_of_calls(chat: list[Message]) -> list[int]:
    """Templates show no ids, so its place alone tells the model which call a result answers. Clients that run calls
    side by side send each result when it is ready."""
    order: list[int] = []
    for are_results, group in itertools.groupby(range(len(chat)), lambda n: chat[n]["role"] == "tool"):
        indices = list(group)
        if are_results and indices[0]:
            calls = chat[indices[0] - 1].get("tool_calls", [])
            places = {str(call["id"]): place for place, call in enumerate(calls) if "id" in call}
            ranks = {n: places.get(str(chat[n].get("tool_call_id")), -1) for n in indices}
            if len(places) == len(calls) and -1 not in ranks.values():
                indices.sort(key=ranks.__getitem__)
        order += indices
    return order


def _fields(item: Any, where: str) -> dict[str, Any]:
    """`item` as a dict without its None values. It may be an object that OpenAI's client returned."""
    item = item.model_dump() if hasattr(item, "model_dump") else item
    if not isinstance(item, Mapping):
        raise RequestError(f"{where} must be a dict, not {type(item).__name__}.")
    return {key: value for key, value in item.items() if value is not None}


def _message(item: object, where: str, last: bool, images: list[ImagePart] | None) -> Message:
    message = _fields(item, where)
    role = message["role"] = _SYNONYMS.get(str(message.get("role")), message.get("role"))
    if role not in _ROLES:
        raise RequestError(f"{where} has the role {role!r:.80}; expected system, user, assistant or tool.")
    strict = last and role == "user"
    if "content" not in message and (strict or "text" in message):
        raise RequestError(f"{where} has no content.")
    images = images if role in ("user", "tool") else None
    message["content"], thought = _content(message.get("content", ""), f"{where}.content", strict, images)
    if strict and (half := _SURROGATE.search(message["content"])):
        raise RequestError(
            f"{where} holds a lone surrogate (U+{ord(half[0]):04X}), which is not a character. "
            "It was probably cut inside an emoji, or read with the wrong encoding."
        )

    given = message.pop("reasoning_content", None), message.pop("reasoning", None)
    if reasoning := "".join(_content(given[0] or given[1] or thought, f"{where}.reasoning", False)):
        message["reasoning_content"] = reasoning

    # Some templates ask only whether the key is there, so an empty list must go.
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = calls if isinstance(calls, list | tuple) else [calls]
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)]
    return message


def _content(content: Any, where: str, strict: bool, images: list[ImagePart] | None = None) -> tuple[str, str]:
    """Its text, and that of any parts that hold thinking."""
    if isinstance(content, str):
        return content, ""
    parts = [content] if isinstance(content, Mapping) and not strict else content
    if not isinstance(parts, list | tuple):
        if strict:
            raise RequestError(f"{where} must be a string or a list of parts, not {type(content).__name__}.")
        return _as_json(content), ""
    if not strict and not all(isinstance(item, str) for item in parts) and not any(map(_is_part, parts)):
        return _as_json(content), ""  # a tool's result, as the tool gave it
    texts, thoughts = [], []
    for n, item in enumerate(parts):
        if not (strict or isinstance(item, str) or _is_part(item)):
            item = _as_json(item)
        part = {"text": item} if isinstance(item, str) else _fields(item, f"{where}[{n}]")
        kind = str(part.get("type", "text" if "text" in part else next(iter(part), "text")))
        if kind in _TEXT_PARTS:
            if not isinstance(text := part.get(_TEXT_PARTS[kind]), str) and strict:
                raise RequestError(f"{where}[{n}] needs a string as its 'text'.")
            texts.append(str(text or ""))
        elif kind in _IMAGE_PARTS and images is not None:
            images.append(ImagePart(part, f"{where}[{n}]", strict and not part.get("optional")))
            texts.append(IMAGE)
        elif strict:
            advice = " Video is not supported: send some of its frames as images." if "video" in kind else ""
            raise RequestError(f"{where}[{n}] is of type {kind!r:.80}, but qwlab reads only text and images.{advice}")
        elif kind in _THINKING_PARTS:
            thoughts.append(str(part.get("thinking") or part.get("text") or ""))
        else:
            texts.append(left_out(kind))
    return "".join(texts), "".join(thoughts)


def _is_part(item: Any) -> bool:
    """Rather than data that happens to have a `type`, such as an entry of a folder."""
    if not isinstance(item, Mapping):
        return hasattr(item, "model_dump")
    kind = str(item.get("type", "text" if item.keys() == {"text"} else ""))
    if re.search("image|audio|video|file|document", kind):
        return bool(item.keys() & {kind, "source", "data", "url", "image_url", "file_id", "file_data", "file_url"})
    if kind in _TEXT_PARTS:
        return _TEXT_PARTS[kind] in item or item.keys() == {"type"}
    return kind in _THINKING_PARTS


def _call(item: object, where: str) -> dict[str, Any]:
    call = _fields(item, where)
    function = _fields(call.get("function") or call.get("custom") or call, f"{where}.function")
    arguments = _decoded(function.get("arguments") or function.get("input")) or {}
    if not isinstance(arguments, Mapping):  # such as JSON that the length limit cut off
        arguments = {"input": arguments}
    kept = {"id": call["id"]} if "id" in call else {}
    name = str(function.get("name", ""))
    return kept | {"type": "function", "function": {"name": name, "arguments": dict(arguments)}}


def _decoded(value: Any) -> Any:
    """What it spells, if it is JSON text. Some clients encode it twice."""
    with suppress(ValueError, RecursionError):
        for _ in range(2):
            value = json.loads(value.strip() or "null", strict=False) if isinstance(value, str) else value
    return value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
