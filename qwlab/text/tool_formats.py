"""How each family writes a tool call.

Tagged, between <tool_call> and </tool_call>, anywhere in the reply:
    Qwen3.5, 3.6        <function=NAME> <parameter=KEY> VALUE </parameter> ... </function>
    Qwen3, 2.5, QwQ     {"name": NAME, "arguments": {...}}
Bare, at the start of the reply:
    GLM-4               NAME, a line break, {...}
    Llama 3.1           {"name": NAME, "parameters": {...}}

Only a complete call of a declared tool is a call. Models do forget a tag, so in a turn that the model ended itself a
call may lack one of its two outer tags, or a closing tag inside.
"""

import bisect
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from qwlab.text.tags import CLOSE, OPEN, marked, plain
from qwlab.text.tool_values import json_at, to_json, typed, types_of, variants_of

Call = dict[str, Any]
Schemas = Mapping[str, Mapping[str, Any]]  # A tool's name -> the JSON schema of its parameters.

ENDS_TRIED = 4  # for one call, since a closing tag may be part of an argument
PASSES = 32  # over a reply, at most, in search of calls

_OPEN, _CLOSE = marked(OPEN), marked(CLOSE)
_FUNCTION = re.compile(r"<function=([^>\n]{1,200})>")
# A parameter's opening tag, with what ends the one before; or the ends of an example that a value quotes.
_INSIDE = re.compile(r"(</parameter>\s*+|\A\s*+|(?<=\n))<parameter=([^>\n]{1,200})>|(\n<function=)|</function>")
_NAMED = re.compile(r"[\s;]*+(?:([^\s{]++)[^\S\n]*+\n\s*+)?(?=\{)")
_STRAY_CLOSE = re.compile(rf"\s*+{CLOSE}")
_START = re.compile(rf'{_OPEN}(?=\s*+(?:<function=|(\{{)))|^(?=<function=|(\{{)\s*+"name")', re.MULTILINE)
_NEXT = rf"(?=\s*+(?:{_OPEN}|<function=|\Z))"
_END = re.compile(rf"(</function>|</parameter>|\}})(?:\s*+({_CLOSE})|(?<!</parameter>){_NEXT})")
_NO_PROSE = re.compile(_NEXT)


def call_format(template: str) -> str:
    """Which of the four formats above, in their order, a chat template teaches its model."""
    if OPEN in template:
        return "xml" if "<function=" in template else "json"
    return "bare_name" if "observation" in template else "bare_json"


def call_starts(schemas: Schemas, *, tagged: bool, bare: bool) -> list[str]:
    """How a call begins, less blank space: with its tag, at the start of the answer, or else at that of a line."""
    names = ["".join(name.split()) for name in schemas]
    starts = [f"<function={name}>" for name in names]
    if tagged:
        return [_OPEN + start for start in (*starts, "{")]
    if bare:
        return [*starts, '{"name"', '{"type"', '{"parameters"', *(name + "{" for name in names)]
    return [*starts, *(f'{{"name":"{name}"' for name in names)]


def find_calls(text: str, schemas: Schemas, *, repair: bool) -> Iterator[tuple[str, Call | None]]:
    """All of a marked text in order: each call with its source, and the text between them with None."""
    position, effort, every_end = 0, PASSES * len(text), list(_END.finditer(text))
    json_ends, xml_ends = [end for end in every_end if end[1] == "}"], [end for end in every_end if end[1] != "}"]
    for start in _START.finditer(text):
        if start.start() < position:
            continue
        ends = json_ends if start[1] or start[2] else xml_ends
        first = bisect.bisect_left(ends, start.end(), key=lambda end: end.start())
        near = ends[first : first + ENDS_TRIED]
        if (effort := effort - sum(end.end() - start.end() for end in near)) < 0:
            break
        if found := _call_between(text, start, near, schemas, repair):
            yield text[position : start.start()], None
            call, position = found
            yield text[start.start() : position], call
    yield text[position:], None


def _call_between(
    text: str, start: re.Match[str], ends: list[re.Match[str]], schemas: Schemas, repair: bool
) -> tuple[Call, int] | None:
    bodies = [(text[start.end() : end.end(1)], end) for end in ends]
    for body, end in bodies:
        if start[0] and end[2] and (call := parse_tagged(plain(body), schemas)):
            return call, end.end()
    for body, end in bodies if repair else []:
        # With neither outer tag, or with words after it, this is talk of a call.
        whole = (start[0] or end[2]) and body.count(_OPEN) == body.count(_CLOSE) and _NO_PROSE.match(text, end.end())
        if whole and (call := parse_tagged(plain(body), schemas, repair=True)):
            return call, end.end()
    return None


def parse_tagged(body: str, schemas: Schemas, *, repair: bool = False) -> Call | None:
    """The call that the text between the tags spells, if it spells one."""
    body = body.strip()
    if not (function := _FUNCTION.match(body)):
        value, end = json_at(body, 0)
        return _from_json(value, schemas) if end == len(body) else None
    if (name := function[1].strip()) not in schemas or not (repair or body.endswith("</function>")):
        return None
    variants = variants_of(schemas[name])
    declared = {key for variant in variants for key in variant.properties} if repair else None
    if (values := _parameters(body[function.end() :].removesuffix("</function>"), declared)) is None:
        return None
    types = types_of(schemas[name], variants, values)
    return _call(name, {key: typed(value, types[key]) for key, value in values.items()})


def _parameters(inside: str, declared: set[str] | None) -> dict[str, str] | None:
    """With `declared`, a value whose closing tag is lost ends at the next of those parameters, or at the end."""
    heads: dict[str, re.Match[str]] = {}
    quoted = 0
    for match in _INSIDE.finditer(inside):
        if not match[2]:
            quoted = 0 if declared is None else max(quoted + (1 if match[3] else -1), 0)
        elif not quoted:
            key, closed = match[2].strip(), bool(match[1]) or not heads
            if key in heads if closed else declared is None:
                return None
            if closed or (key in (declared or ()) and key not in heads):
                heads[key] = match
    starts = [match.start() for match in heads.values()]
    last = inside.rstrip()
    end = len(last.removesuffix("</parameter>")) if last.endswith("</parameter>") else len(inside)
    if (starts[0] if heads else last) or (heads and declared is None and end == len(inside)):
        return None
    return {  # one line break a side is framing
        key: inside[match.end() : stop].removeprefix("\n").removesuffix("\n")
        for (key, match), stop in zip(heads.items(), [*starts[1:], end], strict=False)
    }


def parse_bare(text: str, schemas: Schemas) -> tuple[list[Call], int]:
    """The calls that `text` starts with, and their length."""
    calls, position = [], 0
    while head := _NAMED.match(text, position):
        value, end = json_at(text, head.end())
        call = _from_json({"name": head[1], "arguments": value} if head[1] else value, schemas, bare=True)
        if not call:
            break
        calls.append(call)
        position = stray.end() if (stray := _STRAY_CLOSE.match(text, end)) else end
    return calls, position


def _from_json(value: Any, schemas: Schemas, *, bare: bool = False) -> Call | None:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str) or name not in schemas:
        return None
    # With no tags around it, an object that merely has a name is an answer in JSON.
    arguments = value.get("arguments", value.get("parameters", {} if not bare and len(value) == 1 else None))
    if isinstance(arguments, str):
        arguments = typed(arguments, {"object"})
    if not isinstance(arguments, dict):
        return None
    for key, types in types_of(schemas[name], variants_of(schemas[name]), arguments).items():
        item = arguments[key]
        if isinstance(item, str) and types and "string" not in types:
            arguments[key] = typed(item, types)
        elif type(item) in (int, float) and types - {"null"} == {"string"}:
            arguments[key] = str(item)
    return _call(name, arguments)


def _call(name: str, arguments: dict[str, Any]) -> Call | None:
    if (text := to_json(arguments)) is None:
        return None
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": {"name": name, "arguments": text}}
