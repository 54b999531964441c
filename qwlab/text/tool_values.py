"""The types that a tool's schema declares for its parameters, and a model's text as a value of one of them."""

import ast
import json
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

_JSON = json.JSONDecoder(strict=False)  # Models write raw line breaks inside strings.
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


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


def typed(text: str, types: set[str]) -> Any:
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
    return value if fits and kind != "string" and to_json(value) else text


def _literal(text: str, *, lenient: bool) -> Any:
    """The value that `text` spells in JSON, or with `lenient` in Python too; otherwise `text`."""
    # Qwen3.5's template prints True and None as Python does. Where a string is allowed, "none" is a word.
    if text.lower() in _WORDS and (lenient or text in ("True", "False", "None")):
        return _WORDS[text.lower()]
    value, end = json_at(text, 0)
    if text and end == len(text):
        return value
    if not lenient:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(text) if text.lstrip("+-").isdecimal() else ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text


def json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def to_json(value: Any) -> str | None:
    """None for what a client could not read back: NaN, a lone surrogate, a Python set."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, TypeError, RecursionError):
        return None
