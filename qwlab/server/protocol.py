"""A request's JSON, checked and turned into the engine's options. The engine checks those that it knows by name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qwlab.checks import nearest, whole
from qwlab.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20  # 250,000 tokens take under 2 MiB as ids, and about 5 MiB as escaped Chinese
MAX_DEPTH = 64
MAX_CHOICES = 128  # n
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024  # every token of the reply is checked against them
MAX_DIGITS = 40
COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "stop_token_ids", "ignore_eos"),
)
_IGNORED = (  # They cannot change the reply.
    *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt"),
)
# Clients send these at the value that means "off".
_ONLY = {"best_of": 1, "suffix": "", "modalities": ["text"], "skip_special_tokens": True, "use_beam_search": False}
_COMMON = (
    *_SAME_NAME,
    *_IGNORED,
    *_ONLY,
    *("model", "n", "stream", "stream_options", "stop", "logit_bias", "logprobs", "max_tokens"),
    *("max_completion_tokens", "response_format", "return_token_ids"),
)
_CHAT = (
    *_COMMON,
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs"),
    *("enable_thinking", "reasoning_effort", "thinking_budget", "session_id"),
)
_TEXT = (*_COMMON, "prompt", "echo")
_KINDS = {bool: "true or false", str: "a string", dict: "an object", list: "an array"}


@dataclass(frozen=True)
class Query:
    """One HTTP request. Its choices are numbered prompt by prompt, `n` for each."""

    chat: bool
    model: str
    prompts: list[Any]  # strings or lists of ids; for a chat, one list of messages
    options: dict[str, Any]
    n: int
    stream: bool
    include_usage: bool
    echo: bool
    token_ids: bool
    parallel_calls: bool

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


def read_query(data: bytes, *, chat: bool) -> Query:
    body = {name: value for name, value in _read_json(data).items() if value is not None}
    _check_names(body, _CHAT if chat else _TEXT)
    options = {name: body[name] for name in _SAME_NAME if name in body}
    options |= {"stop": _stops(body), "logit_bias": _bias(body), "json_schema": _schema(body)}
    options["max_new_tokens"] = None if chat else COMPLETION_TOKENS
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            options["max_new_tokens"] = whole(name, body[name], 0)
    echo = _get(body, "echo", bool, False)
    if chat:
        options |= _chat_options(body)
    elif (top := body.get("logprobs", False)) is not False:
        options |= {"logprobs": top, "prompt_logprobs": echo}
    return Query(
        chat=chat,
        model=_get(body, "model", str, ""),
        prompts=[_get(body, "messages", list, [])] if chat else _prompts(body.get("prompt")),
        options={name: value for name, value in options.items() if value is not None},
        n=whole("n", body.get("n", 1), 1, MAX_CHOICES),
        stream=_get(body, "stream", bool, False),
        include_usage=_get(_get(body, "stream_options", dict, {}), "include_usage", bool, False),
        echo=echo,
        token_ids=_get(body, "return_token_ids", bool, False),
        parallel_calls=_get(body, "parallel_tool_calls", bool, True),
    )


def _read_json(data: bytes) -> dict[str, Any]:
    too_deep = ApiError(f"The body is nested more than {MAX_DEPTH} levels deep.")
    try:
        body = json.loads(data, parse_int=_integer, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        inside = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in inside for item in items if isinstance(item, (dict, list))]
    if level:
        raise too_deep
    return body


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(digits)


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _check_names(body: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name, value in body.items():
        if name in _ONLY and value != _ONLY[name]:
            raise ApiError(f"{name} is supported only as {json.dumps(_ONLY[name])}.", param=name)
        if name not in known:
            close = nearest(name[:100], known, 0.75)
            advice = f" Did you mean {close}?" if close else ""
            if name in _CHAT or name in _TEXT:
                advice = " It belongs to /v1/chat/completions." if name in _CHAT else " It belongs to /v1/completions."
            raise ApiError(f"{name!r:.100} is not supported here.{advice}", param=name, code="unknown_parameter")


def _get(body: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    if (value := body.get(name)) is None:
        return default
    if not isinstance(value, kind):
        raise ApiError(f"{name} must be {_KINDS[kind]}; got {value!r:.100}.", param=name)
    return value


def _prompts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list) and prompt:
        prompts = prompt if isinstance(prompt[0], str | list) else [prompt]
        if all(isinstance(one, str) or (isinstance(one, list) and set(map(type, one)) <= {int}) for one in prompts):
            return prompts
    raise ApiError("prompt must be a string, a list of token ids, or a list of either.", param="prompt")


def _stops(body: Mapping[str, Any]) -> list[str]:
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else _get(body, "stop", list, [])
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise ApiError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters.", param="stop")
    return [stop for stop in stops if stop]


def _bias(body: Mapping[str, Any]) -> dict[int, Any]:
    bias = _get(body, "logit_bias", dict, {})
    if not all(re.fullmatch("[0-9]{1,10}", key) for key in bias):
        raise ApiError("The keys of logit_bias must be token ids.", param="logit_bias")
    return {int(key): amount for key, amount in bias.items()}


def _schema(body: Mapping[str, Any]) -> dict[str, Any] | None:
    wanted = _get(body, "response_format", dict, {"type": "text"})
    if wanted.get("type") == "text":
        return None
    if wanted.get("type") == "json_object":
        return _get(wanted, "schema", dict) or {"type": "object"}
    if wanted.get("type") != "json_schema":
        raise ApiError("response_format.type must be text, json_object or json_schema.", param="response_format")
    if (schema := _get(_get(wanted, "json_schema", dict, {}), "schema", dict)) is None:
        raise ApiError("response_format needs the schema under json_schema.schema.", param="response_format")
    return dict(schema)


def _chat_options(body: Mapping[str, Any]) -> dict[str, Any]:
    template = dict(_get(body, "chat_template_kwargs", dict, {}))
    thinking = _get(template, "enable_thinking", bool, _get(body, "enable_thinking", bool))
    template.pop("enable_thinking", None)
    if thinking is None and (effort := _get(body, "reasoning_effort", str)):
        thinking = effort not in ("none", "minimal")
    top, wanted = whole("top_logprobs", body.get("top_logprobs", 0), 0), _get(body, "logprobs", bool, False)
    if top and not wanted:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    if len(str(body.get("session_id", ""))) > 256:
        raise ApiError("session_id can have up to 256 characters.", param="session_id")
    return {
        "tools": _get(body, "tools", list) or None,
        "tool_choice": None if body.get("tool_choice") == "auto" else body.get("tool_choice"),
        "thinking": thinking,
        "thinking_budget": body.get("thinking_budget"),
        "template_options": template or None,
        "session_id": body.get("session_id"),
        "logprobs": top if wanted else None,
    }
