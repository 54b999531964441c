"""What the APIs' requests have in common: JSON within limits, checked by pydantic and turned into a `Query`.

The engine checks the options that it knows by name, and the messages and tools.
"""

import json
import sys
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from qwlab.checks import nearest
from qwlab.server.errors import ApiError
from qwlab.textfile import warn_once

MAX_BODY_BYTES = 16 * 2**20  # 250,000 tokens take under 2 MiB as ids, and about 5 MiB as escaped Chinese
MAX_DEPTH = 64
MAX_BRACKETS = 500_000  # counted before parsing, which holds the interpreter lock
MAX_VALUES = 200_000  # not counting token ids
MAX_MESSAGES = 16_384
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024  # every token of the reply is checked against them
MAX_DIGITS = 40
MAX_LOGGED = 8  # ignored fields of one request

SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "presence_penalty", "frequency_penalty"),
    *("repetition_penalty", "stop_token_ids", "ignore_eos", "min_new_tokens", "choices", "regex"),
)
_IDS = ("prompt", "logit_bias")
Messages = Annotated[list[Any], Field(max_length=MAX_MESSAGES)]


class Fields(BaseModel):
    """A JSON object. A null is a field left out, and fields that are not declared are kept as extras."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data

    @classmethod
    def read(cls, data: Any, where: str = "") -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            # The rest of the location names the members of a union.
            path = [str(part) for part in first["loc"] if part not in ("str", "bool") and "[" not in str(part)]
            param = ".".join(filter(None, [where, *path]))
            if first["type"] == "missing":
                raise ApiError(f"{param} is required.", param=param) from None
            cause = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise ApiError(f"{param}: {cause}; got {first['input']!r:.100}.", param=param) from None

    @property
    def extras(self) -> dict[str, Any]:
        return self.model_extra or {}


@dataclass(frozen=True)
class Query:
    """One HTTP request. Its choices are numbered prompt by prompt, `n` for each."""

    body: Any  # the API's own
    prompts: list[Any]  # strings or lists of ids; for a chat, one list of messages
    options: dict[str, Any]
    n: int = 1

    @property
    def chat(self) -> bool:
        return isinstance(self.body, ChatBody)

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n


class Body(Fields):
    model: str = ""
    stream: bool = False

    # Fields whose meaning we cannot honour: the value that means "off", and what to do instead.
    REFUSED: ClassVar[dict[str, tuple[Any, str]]] = {}
    # Clients send these all the time, and they cannot change a reply.
    QUIET: ClassVar[tuple[str, ...]] = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "stream_options"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "cache_control", "client_metadata"),
    )

    @classmethod
    def parse(cls, data: bytes) -> Query:
        given = _read_json(data)
        for name, (off, advice) in cls.REFUSED.items():
            if (value := given.get(name)) is not None and value != off and (value or off):
                if off is not None:
                    raise ApiError(f"{name} is supported only as {json.dumps(off)}. {advice}".strip(), param=name)
                raise ApiError(f"{name} is not supported here. {advice}".strip(), param=name, code="unknown_parameter")
        body = cls.read(given)
        known = (*cls.model_fields, *SAME_NAME, *cls.REFUSED, *cls.QUIET)
        for name in [name for name in body.extras if name not in known][:MAX_LOGGED]:
            close = nearest(name, known, 0.75)
            warn_once(f"The field {name!r:.100} is ignored." + (f" Did you mean {close}?" if close else ""))
        return body.query()

    def query(self) -> Query:
        raise NotImplementedError

    def _query(self, prompts: list[Any], options: dict[str, Any], n: int = 1) -> Query:
        """`options` are the API's own. Every API also takes those that have the engine's name."""
        same = {name: self.extras[name] for name in SAME_NAME if name in self.extras}
        return Query(self, prompts, {name: value for name, value in (options | same).items() if value is not None}, n)


class ChatBody(Body):
    """The further fields that every chat API takes."""

    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    thinking_budget: Any = None
    session_id: Any = None
    continue_final_message: bool | None = None

    def _chat_query(self, messages: list[Any], options: dict[str, Any], n: int = 1) -> Query:
        template = dict(self.chat_template_kwargs)
        if not isinstance(thinking := template.pop("enable_thinking", None), bool | None):
            raise ApiError(f"enable_thinking must be true or false; got {thinking!r:.100}.", param="enable_thinking")
        if len(str(self.session_id)) > 256:
            raise ApiError("session_id can have up to 256 characters.", param="session_id")
        ours = {"thinking": self.enable_thinking if thinking is None else thinking, "session_id": self.session_id}
        ours |= {"thinking_budget": self.thinking_budget, "template_options": template or None}
        ours |= {"continue_final_message": self.continue_final_message}
        return self._query([messages], options | {name: value for name, value in ours.items() if value is not None}, n)


def stops(given: str | list[Any], name: str) -> list[str]:
    listed = [given] if isinstance(given, str) else given
    if len(listed) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in listed):
        raise ApiError(f"{name} takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters.", param=name)
    return [stop for stop in listed if stop]


def schema_of(wanted: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The schema of a reply's format, which is beside its type or, in a chat completion, under `json_schema`."""
    if (kind := wanted.get("type")) == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ApiError(f"{name}.type must be text, json_object or json_schema.", param=name)
    holder = wanted["json_schema"] if isinstance(wanted.get("json_schema"), dict) else wanted
    schema = holder.get("schema") or {"type": "object"} if kind == "json_object" else holder.get("schema")
    if not isinstance(schema, dict):
        place = "json_schema.schema" if name == "response_format" else "schema"
        raise ApiError(f"{name} needs the schema under {place}.", param=name)
    return schema


def function_tool(name: str, description: str | None, parameters: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _read_json(data: bytes) -> dict[str, Any]:
    too_deep = ApiError(f"The body is nested more than {MAX_DEPTH} levels deep.")
    too_many = ApiError(f"The body has more than {MAX_VALUES:,} values, not counting token ids.")
    if data.count(b"{") + data.count(b"[") > MAX_BRACKETS:
        raise ApiError(f"The body has more than {MAX_BRACKETS:,} opening brackets.")
    try:
        body = json.loads(data, parse_int=_integer, parse_float=_real, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    ids = [body.get(name) for name in _IDS]
    for level, most in ([value for name, value in body.items() if name not in _IDS], MAX_VALUES), (ids, len(data)):
        count = len(body)
        for _ in range(MAX_DEPTH):
            nested = [node for node in level if isinstance(node, dict | list)]
            if (count := count + sum(map(len, nested))) > most:
                raise too_many
            level = [item for node in nested for item in (node.values() if isinstance(node, dict) else node)]
        if nested:
            raise too_deep
    return body


def _integer(digits: str) -> int:
    if len(digits) > MAX_DIGITS:
        raise ValueError(f"a number has more than {MAX_DIGITS} digits")
    return int(digits)


def _real(digits: str) -> float:
    """Kept finite, so that it can be sent back."""
    return max(-sys.float_info.max, min(float(digits), sys.float_info.max))


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
