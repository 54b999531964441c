"""How each family writes a tool call, and how its values get the types that the tool declares.

Tagged, between <tool_call> and </tool_call>, anywhere in the reply:
    Qwen3.5, 3.6        <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>
    Qwen3, 2.5, QwQ     {"name": NAME, "arguments": {...}}
Bare, at the start of the reply:
    GLM-4               NAME, a line break, {...}
    Llama 3.1           {"name": NAME, "parameters": {...}}

Only a complete call of a declared tool is a call.
"""

import ast
import json
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

OPEN, CLOSE = "<tool_call>", "</tool_call>"

Call = dict[str, Any]
Schemas = Mapping[str, Mapping[str, Any]]  # A tool's name -> the JSON schema of its parameters.

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# One line break a side is framing. A closing tag counts only before the next parameter or the end.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
_NAMED = re.compile(r"[\s;]*(?:([^\s{]+)\s*\n\s*)?(?=\{)")
_JSON = json.JSONDecoder(strict=False)  # Models write raw line breaks inside strings.
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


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
        value, end = _json_at(body, 0)
        return _from_json(value, schemas) if end == len(body) else None
    name, inside = function[1].strip(), function[2].rstrip()
    arguments, position = {}, 0
    while position < len(inside):
        parameter = _PARAMETER.match(inside, position)
        # A value that runs into the next parameter has lost its closing tag.
        if not parameter or "\n<parameter=" in "\n" + parameter[2]:
            return None
        key = parameter[1].strip()
        arguments[key] = _typed(parameter[2], declared_types(schemas.get(name, {}), key))
        position = parameter.end()
    return _call(name, arguments, schemas)


def parse_bare(text: str, schemas: Schemas) -> tuple[list[Call], str]:
    """The calls that `text` starts with, and the text after them."""
    calls, position = [], 0
    while head := _NAMED.match(text, position):
        value, end = _json_at(text, head.end())
        call = _from_json({"name": head[1], "arguments": value} if head[1] else value, schemas, bare=True)
        if not call:
            break
        calls.append(call)
        position = end
    return calls, text[position:]


def _may_start_with(text: str, starts: Iterable[str]) -> bool:
    return any(text.startswith(start) or start.startswith(text) for start in starts)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _from_json(value: Any, schemas: Schemas, *, bare: bool = False) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        return None
    # With no tags around it, an object that merely has a name is an answer in JSON.
    arguments = value.get("arguments", value.get("parameters", {} if not bare and len(value) == 1 else None))
    if isinstance(arguments, str):
        arguments = _typed(arguments, {"object"})
    if not isinstance(arguments, dict):
        return None
    for key, item in arguments.items():
        types = declared_types(schemas.get(name, {}), key)
        if isinstance(item, str) and types and "string" not in types:
            arguments[key] = _typed(item, types)
        elif type(item) in (int, float) and types - {"null"} == {"string"}:
            arguments[key] = str(item)
    return _call(name, arguments, schemas)


def _call(name: str, arguments: dict[str, Any], schemas: Schemas) -> Call | None:
    if name not in schemas or (text := _to_json(arguments)) is None:
        return None
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": text}}


def _to_json(value: Any) -> str | None:
    """None for what a client could not read back: NaN, a lone surrogate, a Python set."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, TypeError, RecursionError):
        return None


def schemas_of(schema: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    """A parameter's own schema, then those that it refers to or is a union of."""
    nodes, pending, followed = [], [_at(schema, ["properties", key])], set()
    while pending:
        if not isinstance(node := pending.pop(), Mapping):
            continue
        nodes.append(node)
        pending += [option for word in ("anyOf", "oneOf", "allOf") for option in _items(node.get(word))]
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            pending.append(_at(schema, reference.split("/")[1:]))
    return nodes


def listed_values(node: Mapping[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else _items(node.get("enum"))


def declared_types(schema: Mapping[str, Any], key: str) -> set[str]:
    """The JSON types that a parameter may have; empty if the schema does not say."""
    types: set[str] = set()
    for node in schemas_of(schema, key):
        declared, listed = _items(node.get("type")), listed_values(node)
        types.update(map(str, declared) if declared else (_TYPE_OF.get(type(item), "null") for item in listed))
    return types


def _at(node: Any, path: Iterable[str]) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, Mapping) else None
    return node


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _typed(text: str, types: set[str]) -> Any:
    """`text` as one of `types`. Text that is none of them stays text, for the tool to refuse."""
    if types == {"string"}:
        return text
    value = _literal(text.strip(), lenient=bool(types) and "string" not in types)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        value = int(value)
    kind = _TYPE_OF.get(type(value), "null" if value is None else "other")
    fits = kind in types or (kind == "integer" and "number" in types) or not types
    # A parameter that is not required is often given as null without the schema saying that it may be.
    fits = fits or (value is None and "string" not in types)
    return value if fits and kind != "string" and _to_json(value) else text


def _literal(text: str, *, lenient: bool) -> Any:
    """The value that `text` spells in JSON, or with `lenient` in Python too; otherwise `text`."""
    # Qwen3.5's template prints True and None as Python does. Where a string is allowed, "none" is a word.
    if text.lower() in _WORDS and (lenient or text in ("True", "False", "None")):
        return _WORDS[text.lower()]
    value, end = _json_at(text, 0)
    if text and end == len(text):
        return value
    if not lenient:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(text) if text.lstrip("+-").isdecimal() else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
