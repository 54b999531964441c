"""A JSON schema or a choice of tools as a grammar in llguidance's Lark dialect, in the formats of `tool_formats`."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from qwlab.errors import RequestError
from qwlab.text.masks import is_valid
from qwlab.text.messages import plain_tools
from qwlab.text.tags import CLOSE, OPEN
from qwlab.text.tool_values import Variant, declared_types, listed_values, schemas_of, variants_of

Function = Mapping[str, Any]

# Compiling takes time quadratic in an object's optional properties, and each mask, which holds up a step, linear time.
MOST_OPTIONAL, MOST_OPTIONAL_IN_ALL = 1000, 3000
MOST_CHARACTERS = 2**20
_TOO_LARGE = (
    f"it has more than {MOST_OPTIONAL:,} optional properties in one object, {MOST_OPTIONAL_IN_ALL:,} in all, or "
    f"{MOST_CHARACTERS:,} characters"
)
# Free blank space would let a model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Tools are often other people's, so a keyword that cannot be enforced is passed over rather than refused.
_LENIENT = _LAYOUT | {"lenient": True, "coerce_one_of": True}
_TYPES = {"string", "number", "integer", "boolean", "null", "array", "object"}
_END = r'"\n</parameter>\n"'
# One lexeme with its end, since the lexer never goes back.
_BARE_VALUE = r"VALUE: (/(?s:.*)/ & ~/(?s:.*<\/?parameter.*)/) " + _END
_ANY_PARAMETERS = r'("<parameter=" /[^<>\n]{1,200}/ ">\n" VALUE)*'


class _TooLong(Exception):
    """Each parameter with a `$ref` takes a copy of its tool's schema, so a grammar can be far longer than that."""


def read_schema(schema: Any) -> dict[str, Any]:
    """From a dict, its JSON text, or a pydantic model."""
    try:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise RequestError(f'json_schema must be an object, such as {{"type": "object"}}; got {schema!r:.80}.')
    return schema


def choose_tools(tools: Any, choice: Any) -> tuple[list[Function], str]:
    """The functions that may be called, and "none", "auto", "required" or "named"."""
    functions = [tool["function"] for tool in plain_tools(tools)]
    if not isinstance(choice, str | Mapping | None):
        raise RequestError(f"tool_choice must be a string or a dict, not {type(choice).__name__}.")
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else functions, choice or "auto"
    if not functions:
        raise RequestError("tool_choice asks for a call, but there are no tools.")
    if choice == "required":
        return functions, choice
    wanted = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = wanted.get("name") if isinstance(wanted, Mapping) else wanted
    if not (named := [function for function in functions if function["name"] == name]):
        names = ", ".join(function["name"] for function in functions)
        raise RequestError(f"tool_choice must be auto, none, required or one of the tools ({names}); got {name!r:.80}.")
    return named[-1:], "named"


def reply_grammar(
    schema: Mapping[str, Any] | None,
    functions: Sequence[Function] = (),
    mode: str = "auto",
    call_format: str = "",
    *,
    one_call: bool = False,
) -> str | None:
    """What may follow any thinking; None if anything may. With a schema and tools, a reply is JSON or calls."""
    must_call = mode in ("required", "named")
    if schema is None and not must_call:
        return None
    starts, rules = [], []
    if schema is not None and not must_call:
        starts.append(_json(schema, _LAYOUT))
        if _optional(schema) > MOST_OPTIONAL_IN_ALL or len(starts[0]) > MOST_CHARACTERS:
            raise RequestError(f"json_schema cannot be enforced: {_TOO_LARGE}.")
    if functions:
        several = mode != "named" and not one_call and call_format in ("xml", "json")
        starts.append(r'call ("\n" call)*' if several else "call")
        rules = ["call: " + "\n | ".join(_calls(functions, call_format)), _BARE_VALUE]
    return "\n".join(["start: " + " | ".join(starts), *rules])


def _calls(functions: Sequence[Function], call_format: str) -> list[str]:
    """Each held to its schema; or else to its outline; or else to its required keys; or else to its name."""
    calls, optional_left, characters_left = [], MOST_OPTIONAL_IN_ALL, MOST_CHARACTERS
    for function in functions:
        name, full = function["name"], function.get("parameters") or {"properties": {}}
        properties, required = full.get("properties") or {}, full.get("required") or []
        if call_format == "xml" and not (isinstance(properties, Mapping) and isinstance(required, list | tuple)):
            raise RequestError(f"In the parameters of {name}, properties must be a dict and required a list.")
        for schema in _plainer_and_plainer(full):
            if (optional := _optional(schema)) > optional_left or len(_dumps(schema)) > characters_left:
                continue
            try:
                call = _call(name, schema, call_format)
            except _TooLong:
                continue
            if len(call) <= characters_left and is_valid(f"start: {call}\n{_BARE_VALUE}"):
                optional_left, characters_left = optional_left - optional, characters_left - len(call)
                break
        else:
            schema = {"additionalProperties": True}
            call = _call(name, schema, call_format)
        if schema is not full:
            _warn_of_outline(name[:100])
        calls.append(call)
    return calls


def _plainer_and_plainer(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield schema
    for only_required in (False, True):
        outlines = []
        for properties, required in variants_of(schema):
            keys = [key for key in properties | dict.fromkeys(sorted(required)) if key in required or not only_required]
            types = {key: sorted(declared_types(schema, properties.get(key)) & _TYPES) for key in keys}
            kept = {key: {"type": kinds} if kinds else {} for key, kinds in types.items()}
            outlines.append({"properties": kept, "required": sorted(required), "additionalProperties": only_required})
        yield {"anyOf": outlines, "additionalProperties": True}


@lru_cache(256)
def _warn_of_outline(name: str) -> None:
    logging.getLogger("qwlab").warning(
        "The schema of the tool %r cannot be enforced whole. A forced call keeps to its types and required keys.", name
    )


def _optional(schema: Any) -> int:
    """How many optional properties it has. An object with too many counts as too many in all."""
    count, pending = 0, [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, Mapping):
            if isinstance(properties := node.get("properties"), Mapping):
                required = node.get("required")
                here = len(properties.keys() - map(str, required if isinstance(required, list | tuple) else ()))
                count += here if here <= MOST_OPTIONAL else MOST_OPTIONAL_IN_ALL + 1
            pending += node.values()
        elif isinstance(node, list | tuple):
            pending += node
    return count


def _call(name: str, schema: Mapping[str, Any], call_format: str) -> str:
    schema = {"type": "object", **schema}
    if call_format == "xml":
        variants = variants_of(schema)
        inside = " | ".join(_parameters(schema, variant, MOST_CHARACTERS // len(variants)) for variant in variants)
        return " ".join([_text(f"{OPEN}\n<function={name}>\n"), f"({inside})", _text(f"</function>\n{CLOSE}")])
    if "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
        schema.setdefault("additionalProperties", False)
    head, tail = {
        "json": (f'{OPEN}\n{{"name": {_text(name)}, "arguments": ', f"}}\n{CLOSE}"),
        "bare_json": (f'{{"name": {_text(name)}, "parameters": ', "}"),
        "bare_name": (f"{name}\n", ""),
    }[call_format]
    return f"{_text(head)} {_json(schema, _LENIENT)} {_text(tail) if tail else ''}"


def _parameters(schema: Mapping[str, Any], variant: Variant, most: int) -> str:
    properties = variant.properties | dict.fromkeys(sorted(variant.required - variant.properties.keys()))
    rules, length = [], 0
    for key, own in properties.items():
        rules.append(_parameter(schema, key, own) + ("" if key in variant.required else "?"))
        if (length := length + len(rules[-1])) > most:
            raise _TooLong
    # Any key would also be a way round the types of the optional ones.
    if (schema.get("additionalProperties") or schema.get("patternProperties")) and variant.required >= {*properties}:
        rules.append(_ANY_PARAMETERS)
    return " ".join(rules) or '""'


def _parameter(schema: Mapping[str, Any], key: str, own: Any) -> str:
    """A string is written bare, and any other value as JSON."""
    types, nodes = declared_types(schema, own), schemas_of(schema, own)
    listed = [item for node in nodes for item in listed_values(node)]
    if types and "string" not in types:
        value = f"{_json(_standing_alone(schema, own), _LENIENT)} {_END}"
    elif listed and all(listed_values(node) for node in nodes if "string" in str(node.get("type"))):
        words = (item if isinstance(item, str) else _dumps(item) for item in listed + [None] * ("null" in types))
        value = "(" + " | ".join(_text(f"{word}\n</parameter>\n") for word in words) + ")"
    else:
        value = "VALUE"
    return "(" + _text(f"<parameter={key}>\n") + f" {value})"


def _standing_alone(schema: Mapping[str, Any], own: Mapping[str, Any]) -> Mapping[str, Any]:
    """A parameter's schema. If it refers to other parts of the tool's, that comes along as a definition."""
    if '"$ref"' not in _dumps(own):
        return own
    moved_own, moved = json.loads(_dumps([own, schema]).replace('"$ref": "#', '"$ref": "#/$defs/tool'))
    return {**moved_own, "$defs": {"tool": moved}}


def _json(schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    return "%json " + _dumps({**schema, "x-guidance": options})


def _dumps(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"A tool's parameters are not valid JSON: {error}.") from None


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
