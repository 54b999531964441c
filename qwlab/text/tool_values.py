"""The types that a tool's schema declares for its parameters, and a model's text as a value of one of them."""

import ast
import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

# Unions multiply, and a reply is parsed on the server's event loop. What lies beyond these is taken to allow anything.
MOST_STEPS, MOST_NODES, MOST_DEPTH = 20_000, 1000, 16

_JSON = json.JSONDecoder(strict=False)  # Models write raw line breaks inside strings.
_TYPE_OF = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Variant(NamedTuple):
    """One form that a tool's arguments may take."""

    properties: dict[str, Any]
    required: frozenset[str]


def variants_of(schema: Mapping[str, Any]) -> list[Variant]:
    """The parameters, through any `$ref`, `allOf`, `anyOf` and `oneOf` at the top of the schema."""
    steps = 0

    def expand(node: Any, path: tuple[int, ...]) -> list[Variant]:
        nonlocal steps
        if not isinstance(node, Mapping) or id(node) in path or len(path) > MOST_DEPTH or steps > MOST_STEPS:
            return [Variant({}, frozenset())]
        properties, required = node.get("properties"), _items(node.get("required"))
        properties = dict(properties) if isinstance(properties, Mapping) else {}
        found = [Variant(properties, frozenset(key for key in required if isinstance(key, str)))]
        parts = [[part] for part in (*_items(node.get("allOf")), _referred(schema, node)) if part]
        steps += 1 + len(parts) + _size(found)
        for options in filter(None, [_items(node.get("anyOf")), _items(node.get("oneOf")), *parts]):
            more = [variant for option in options for variant in expand(option, (*path, id(node)))]
            if (steps := steps + len(found) * _size(more) + len(more) * _size(found)) > MOST_STEPS:
                break
            found = [_both(one, other) for one in found for other in more]
        return found

    return expand(schema, ())


def _size(variants: list[Variant]) -> int:
    return sum(1 + len(properties) + len(required) for properties, required in variants)


def _both(one: Variant, other: Variant) -> Variant:
    shared = one.properties.keys() & other.properties.keys()
    joined = {key: {"allOf": [one.properties[key], other.properties[key]]} for key in shared}
    return Variant(one.properties | other.properties | joined, one.required | other.required)


def types_of(schema: Mapping[str, Any], variants: list[Variant], values: Mapping[str, Any]) -> dict[str, set[str]]:
    """The JSON types that each of a call's arguments may have, in the variants that the call fits."""

    def fits(variant: Variant) -> bool:
        tags = {key: listed_values(node) for key, node in variant.properties.items() if isinstance(node, Mapping)}
        strings = {key: listed for key, listed in tags.items() if listed and isinstance(listed[0], str)}
        return variant.required <= values.keys() and all(values[key] in strings[key] for key in values.keys() & strings)

    fitting = (list(filter(fits, variants)) if len(variants) > 1 else []) or variants
    return {key: declared_types(schema, {"anyOf": [each.properties.get(key) for each in fitting]}) for key in values}


def schemas_of(schema: Mapping[str, Any], own: Any) -> list[Mapping[str, Any]]:
    """A parameter's `own` schema, then those that it refers to or is a union of."""
    nodes: list[Mapping[str, Any]] = []
    pending, followed = [own], set()
    while pending:
        if len(pending) + len(nodes) > MOST_NODES:
            return []
        if isinstance(node := pending.pop(), Mapping) and id(node) not in followed:
            followed.add(id(node))
            nodes.append(node)
            pending += [option for word in ("anyOf", "oneOf", "allOf") for option in _items(node.get(word))]
            pending.append(_referred(schema, node))
    return nodes


def listed_values(node: Mapping[str, Any]) -> list[Any]:
    return [node["const"]] if "const" in node else _items(node.get("enum"))


def declared_types(schema: Mapping[str, Any], own: Any) -> set[str]:
    """The JSON types that a parameter may have; empty if the schema does not say."""
    types: set[str] = set()
    for node in schemas_of(schema, own):
        declared, listed = _items(node.get("type")), listed_values(node)
        types.update(map(str, declared) if declared else (_TYPE_OF.get(type(item), "null") for item in listed))
    return types


def _referred(schema: Mapping[str, Any], node: Mapping[str, Any]) -> Any:
    if not isinstance(reference := node.get("$ref"), str) or not reference.startswith("#"):
        return None
    found: Any = schema
    for key in reference.split("/")[1:]:
        key = unquote(key).replace("~1", "/").replace("~0", "~")
        try:
            found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return found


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
