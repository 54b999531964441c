"""Messages to prompt tokens through the checkpoint's chat template, with marks where later requests may branch."""

import bisect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qwlab.checks import flag
from qwlab.errors import RequestError
from qwlab.text.messages import Message, plain_messages, plain_tools
from qwlab.text.parse import END_THINK, THINK
from qwlab.text.tokenizer import Tokenizer
from qwlab.text.tool_formats import call_format

# Arguments of the renderer itself, which a template option must not take over.
_RESERVED = (
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    marks: tuple[int, ...]  # Ascending token counts: the end of a leading system turn, and of the final message.
    thinking_open: bool  # The prompt ends inside <think>, so the reply holds only the closing tag.
    may_think: bool  # The reply may open <think> itself.
    call_format: str


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    thinking: bool | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> ChatPrompt:
    """The prompt that asks for the assistant's next turn. `thinking=None` leaves the choice to the template."""
    thinking = None if thinking is None else flag("thinking", thinking)
    chat, functions = plain_messages(messages), plain_tools(tools)
    variables = tokenizer.special_tokens | _options(template_options, thinking)
    template = _choose_template(tokenizer, bool(functions))
    if "observation" in template and "tool_calls" not in template:
        chat = _as_observations(chat)

    def render(turns: list[Message], generation_prompt: bool = False) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [turns],
                tools=functions or None,
                chat_template=template,
                add_generation_prompt=generation_prompt,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The model's chat template failed on these messages: {error}") from error
        return str(texts[0])

    text = render(chat, generation_prompt=True)
    thinking_open = text.rstrip().endswith(THINK)
    if thinking_open and thinking is False:
        # QwQ's template has no switch. An empty block is how the later templates turn thinking off.
        text, thinking_open = text.rstrip() + f"\n\n{END_THINK}\n\n", False

    heads = [render(chat)]
    system = chat[:1] if chat[0]["role"] == "system" else []
    if system or functions:
        heads.append(_system_turn(render, system))

    # The template writes any BOS itself.
    encoding = tokenizer.encoding(text, add_special_tokens=False)
    marks = {_tokens_within(encoding, _shared_length(text, head)) for head in heads}
    may_think = THINK in template and thinking is not False and not text.rstrip().endswith("think>")
    return ChatPrompt(encoding.ids, tuple(sorted(marks - {0})), thinking_open, may_think, call_format(template))


def _options(options: Mapping[str, Any] | None, thinking: bool | None) -> dict[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise RequestError(f"template_options must be a dict, not {type(options).__name__}.")
    for name in options or {}:
        if not isinstance(name, str) or name in _RESERVED:
            raise RequestError(f"{name!r} cannot be set through template_options.")
    return dict(options or {}) | ({} if thinking is None else {"enable_thinking": thinking})


def _choose_template(tokenizer: Tokenizer, with_tools: bool) -> str:
    templates = tokenizer.chat_templates
    template = (with_tools and templates.get("tool_use")) or templates.get("default")
    if not template:
        instead = "Use complete() with a prompt" if tokenizer.available else "Pass token ids to complete()"
        raise RequestError(f"{tokenizer.folder} has no chat template. {instead}, or choose an instruct model.")
    if with_tools and "tools" not in template:
        raise RequestError(
            "This model's chat template has no place for tools. Leave them out, or choose another model."
        )
    return template


def _as_observations(chat: list[Message]) -> list[Message]:
    """GLM-4's template skips calls and results unless each call is a turn, and each result an `observation`."""
    turns = []
    for message in chat:
        calls = [call["function"] for call in message.get("tool_calls", [])]
        if message["content"] or not calls:
            turns.append(message | {"role": "observation"} if message["role"] == "tool" else message)
        for call in calls:
            arguments = json.dumps(call["arguments"], ensure_ascii=False, default=str)
            turns.append({"role": "assistant", "metadata": call["name"], "content": arguments})
    return turns


def _system_turn(render: Callable[[list[Message]], str], system: list[Message]) -> str:
    """What comes before the first user turn, tool descriptions included; empty if the template will not say.

    Qwen3.5's template refuses a chat with no user turn, so one is rendered and then cut off by its length.
    """
    user = {"role": "user", "content": "?"}
    try:
        once, twice = render([*system, user]), render([*system, user, user])
    except RequestError:
        return ""
    return once[: len(once) - (len(twice) - len(once))]


def _shared_length(text: str, head: str) -> int:
    return len(head) if text.startswith(head) else len(os.path.commonprefix([text, head]))


def _tokens_within(encoding: Any, characters: int) -> int:
    """How many tokens lie wholly inside the first `characters` of the encoded text."""
    return bisect.bisect_right(range(len(encoding)), characters, key=lambda token: encoding.token_to_chars(token)[1])
