"""How each family writes a tool call.

Tagged, between <tool_call> and </tool_call>, anywhere in the reply:
    Qwen3.5, 3.6        <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>
    Qwen3, 2.5, QwQ     {"name": NAME, "arguments": {...}}
Bare, at the start of the reply:
    GLM-4               NAME, a line break, {...}
    Llama 3.1           {"name": NAME, "parameters": {...}}

Only a complete call of a declared tool is a call.
"""

import re
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from qwlab.text.tool_values import declared_types, json_at, to_json, typed

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Call = dict[str, Any]
Schemas = Mapping[str, Mapping[str, Any]]  # A tool's name -> the JSON schema of its parameters.

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# One line break a side is framing. A closing tag counts only before the next parameter or the end.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_NAMED = re.compile(r"[\s;]*(?:([^\s{]+)\s*\n\s*)?(?=\{)")


def call_format(template: str) -> str:
    """Which of the four formats above, in their order, a chat template teaches its model."""
    if OPEN in template:
        return "xml" if "<function=" in template else "json"
    return "bare_name" if "observation" in template else "bare_json"


def may_be_tagged(body: str) -> bool:
    """Whether the text after an opening tag could still become a call."""
    return _may_start_with(body.lstrip(), ["{", "<function="])


def may_be_bare(text: str, schemas: Schemas) -> bool:
    """Whether a reply that starts with `text` could still become a bare call."""
    starts = ['{"name"', '{"type"', '{"parameters"', *(name + "{" for name in schemas)]
    return _may_start_with("".join(text.split(maxsplit=2)), starts)


def parse_tagged(body: str, schemas: Schemas) -> Call | None:
    """The call that the text between the tags spells, if it spells one."""
    body = body.strip()
    if not (function := _FUNCTION.fullmatch(body)):
        value, end = json_at(body, 0)
        return _from_json(value, schemas) if end == len(body) else None
    name, inside = function[1].strip(), function[2].rstrip()
    arguments, position = {}, 0
    while position < len(inside):
        parameter = _PARAMETER.match(inside, position)
        # A value that runs into the next parameter has lost its closing tag.
        if not parameter or "\n<parameter=" in "\n" + parameter[2]:
            return None
        key = parameter[1].strip()
        arguments[key] = typed(parameter[2], declared_types(schemas.get(name, {}), key))
        position = parameter.end()
    return _call(name, arguments, schemas)


def parse_bare(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """The calls that `text` starts with, and the text after them."""
    calls, position = [], 0
    while head := _NAMED.match(text, position):
        value, end = json_at(text, head.end())
        call = _from_json({"name": head[1], "arguments": value} if head[1] else value, schemas, bare=True)
        if not call:
            break
        calls.append(call)
        position = end
    return calls, text[position:]


def _may_start_with(text: str, starts: Iterable[str]) -> bool:
    return any(text.startswith(start) or start.startswith(text) for start in starts)


def _from_json(value: Any, schemas: Schemas, *, bare: bool = False) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    # With no tags around it, an object that merely has a name is an answer in JSON.
    arguments = value.get("arguments", value.get("parameters", {} if not bare and len(value) == 1 else None))
    if isinstance(arguments, str):
        arguments = typed(arguments, {"object"})
    if not isinstance(arguments, dict):
        return None
    for key, item in arguments.items():
        types = declared_types(schemas.get(name, {}), key)
        if isinstance(item, str) and types and "string" not in types:
            arguments[key] = typed(item, types)
        elif type(item) in (int, float) and types - {"null"} == {"string"}:
            arguments[key] = str(item)
    return _call(name, arguments, schemas)


def _call(name: str, arguments: dict[str, Any], schemas: Schemas) -> Call | None:
    if name not in schemas or (text := to_json(arguments)) is None:
        return None
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": text}}
