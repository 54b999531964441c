"""A JSON schema or a choice of tools as a grammar in llguidance's Lark dialect, in the formats of `tool_formats`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from qwlab.errors import RequestError
from qwlab.text.messages import plain_tools
from qwlab.text.tool_formats import CLOSE, OPEN
from qwlab.text.tool_values import declared_types, listed_values, schemas_of

Function = Mapping[str, Any]

# Free blank space would let a model pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Tools are often other people's, so a keyword that cannot be enforced is passed over rather than refused.
_LENIENT = _LAYOUT | {"lenient": True, "coerce_one_of": True}
_END = r'"\n</parameter>\n"'
# One lexeme with its end, since the lexer never goes back.
_BARE_VALUE = r"VALUE: (/(?s:.*)/ & ~/(?s:.*<\/?parameter.*)/) " + _END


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
    schema: Mapping[str, Any] | None, functions: Sequence[Function] = (), mode: str = "auto", call_format: str = ""
) -> str | None:
    """What may follow any thinking; None if anything may. With a schema and tools, a reply is JSON or calls."""
    must_call = mode in ("required", "named")
    if schema is None and not must_call:
        return None
    starts, rules = [], []
    if schema is not None and not must_call:
        starts.append(_json(schema, _LAYOUT))
    if functions:
        several = mode != "named" and call_format in ("xml", "json")
        starts.append(r'call ("\n" call)*' if several else "call")
        rules = ["call: " + "\n | ".join(_call(function, call_format) for function in functions), _BARE_VALUE]
    return "\n".join(["start: " + " | ".join(starts), *rules])


def _call(function: Function, call_format: str) -> str:
    name, schema = function["name"], {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if call_format == "xml":
        properties, required = schema.get("properties") or {}, schema.get("required") or []
        if not (isinstance(properties, Mapping) and isinstance(required, list | tuple)):
            raise RequestError(f"In the parameters of {name}, properties must be a dict and required a list.")
        inside = (_parameter(schema, key) + "?" * (key not in required) for key in properties)
        return " ".join([_text(f"{OPEN}\n<function={name}>\n"), *inside, _text(f"</function>\n{CLOSE}")])
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    head, tail = {
        "json": (f'{OPEN}\n{{"name": {_text(name)}, "arguments": ', f"}}\n{CLOSE}"),
        "bare_json": (f'{{"name": {_text(name)}, "parameters": ', "}"),
        "bare_name": (f"{name}\n", ""),
    }[call_format]
    return f"{_text(head)} {_json(schema, _LENIENT)} {_text(tail) if tail else ''}"


def _parameter(schema: Mapping[str, Any], key: str) -> str:
    """A string is written bare, and any other value as JSON."""
    types, nodes = declared_types(schema, key), schemas_of(schema, key)
    if types and "string" not in types:
        value = f"{_json(_standing_alone(schema, key), _LENIENT)} {_END}"
    elif types and all(listed_values(node) for node in nodes if "string" in str(node.get("type"))):
        listed = [item for node in nodes for item in listed_values(node)] + [None] * ("null" in types)
        words = (item if isinstance(item, str) else _dumps(item) for item in listed)
        value = "(" + " | ".join(_text(f"{word}\n</parameter>\n") for word in words) + ")"
    else:
        value = "VALUE"
    return "(" + _text(f"<parameter={key}>\n") + f" {value})"


def _standing_alone(schema: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """A parameter's schema. If it refers to other parts of the tool's, that comes along as a definition."""
    if '"$ref"' not in _dumps(own := schema["properties"][key]):
        return dict(own)
    moved = json.loads(_dumps(schema).replace('"$ref": "#', '"$ref": "#/$defs/tool'))
    return {**moved["properties"][key], "$defs": {"tool": moved}}


def _json(schema: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    return "%json " + _dumps({**schema, "x-guidance": options})


def _dumps(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"A tool's parameters are not valid JSON: {error}.") from None


def _text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False)
