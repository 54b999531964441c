"""Messages to prompt tokens through the checkpoint's chat template, with marks where later requests may branch."""

import itertools
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qwlab.checks import flag
from qwlab.errors import RequestError
from qwlab.step import Image
from qwlab.text.escape import Escaper, encode_escaped
from qwlab.text.images import PAD, ImagePart, ImageReader
from qwlab.text.messages import IMAGE, Message, left_out, plain_messages, plain_tools
from qwlab.text.tags import END_THINK, THINK
from qwlab.text.tokenizer import Tokenizer
from qwlab.text.tool_formats import call_format

# Arguments of the renderer itself, which a template option must not take over.
_RESERVED = (
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
RECENT_TURNS = 4  # that get a mark; each costs a slot of recurrent state when a history is first read
_USER = {"role": "user", "content": "?"}


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    marks: tuple[int, ...]  # Ascending token counts at which a later prompt may part from this one: see `_places`.
    thinking_open: bool  # The prompt ends inside <think>, so the reply holds only the closing tag.
    may_think: bool  # The reply may open <think> itself.
    call_format: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class _Template:
    source: str
    variables: dict[str, Any]

    def render(
        self, turns: list[Message], tools: Any = None, *, generation_prompt: bool = False, go_on: bool = False
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, _ = render_jinja_template(
                [[*map(_with_image_parts, turns)]],
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=generation_prompt,
                continue_final_message=go_on,
                **self.variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(f"The model's chat template failed on these messages: {error}") from error
        return str(texts[0])

    def probe(self, turns: list[Message], tools: Any = None, *, generation_prompt: bool = False) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(turns, tools, generation_prompt=generation_prompt)
        except RequestError:
            return ""


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    *,
    tools: Sequence[Mapping[str, Any]] | None = None,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    continue_final_message: bool | None = None,
    check_text: Callable[[str], None] | None = None,
    reader: ImageReader | None = None,
) -> ChatPrompt:
    """The prompt that asks for the assistant's next turn. `thinking=None` leaves the choice to the template.

    `check_text` sees the prompt before it is tokenised, which for a huge one takes seconds and gigabytes.
    """
    parts: list[ImagePart] = []
    chat, functions = plain_messages(messages, parts), plain_tools(tools)
    images = (reader or ImageReader()).read(parts)
    if parts:
        kinds = (str(each.part.get("type", "image")) for each in parts)
        texts = iter([IMAGE if image else left_out(kind) for image, kind in zip(images, kinds, strict=True)])
        chat = [each | {"content": re.sub(IMAGE, lambda _: next(texts), each["content"])} for each in chat]
    source, escape = _choose_template(tokenizer, bool(functions)), Escaper(tokenizer)
    if not isinstance(reasoning_effort, str | None):
        raise RequestError(f"reasoning_effort must be one of {', '.join(EFFORTS)}; got {reasoning_effort!r:.80}.")
    if thinking is None and reasoning_effort:
        thinking = reasoning_effort not in ("none", "minimal")
    thinking = None if thinking is None else flag("thinking", thinking)
    template = _Template(source, tokenizer.special_tokens | escape.value(_options(template_options, thinking)))
    if reasoning_effort in EFFORTS and "reasoning_effort" in source and "reasoning_effort" not in template.variables:
        template = _with_effort(template, reasoning_effort)
    chat, functions = _in_an_order_it_takes(template, [*map(escape.message, chat)]), escape.value(functions)
    if "observation" in source and "tool_calls" not in source:
        chat = _as_observations(chat)

    thought, go_on = None, flag("continue_final_message", continue_final_message or False)
    if go_on and chat[-1] == {"role": "assistant", "content": ""} and len(chat) > 1:
        chat, go_on = chat[:-1], False
    if go_on and (thought := _unfinished_thought(chat[-1])) is not None:
        template = _Template(source, template.variables | {"enable_thinking": True})
        text = template.render(chat[:-1], functions, generation_prompt=True)
        text += thought if text.rstrip().endswith(THINK) else f"{THINK}\n{thought}"
    else:
        text = template.render(chat, functions, generation_prompt=not go_on, go_on=go_on)
    if check_text:
        check_text(text)
    places = _places(template, chat, functions, text)
    thinking_open = thought is not None or text.rstrip().endswith(THINK)
    if thinking_open and thinking is False and not go_on:
        # QwQ's template has no switch. An empty block is how the later templates turn thinking off.
        text, thinking_open = text.rstrip() + f"\n\n{END_THINK}\n\n", False
    tokens, marks = encode_escaped(tokenizer, text, places)
    may_think = THINK in source and thinking is not False and not (go_on or text.rstrip().endswith("think>"))
    prompt = ChatPrompt(tokens, tuple(sorted({*marks} - {0})), thinking_open, may_think, call_format(source))
    return _with_images(prompt, [*filter(None, images)], tokenizer) if any(images) else prompt


def _with_image_parts(message: Message) -> Message:
    """The template writes an image's markers itself."""
    if IMAGE not in message["content"]:
        return message
    parts = [({"type": "image"}, {"type": "text", "text": text}) for text in message["content"].split(IMAGE)]
    return message | {"content": [*itertools.chain(*parts)][1:]}


def _with_images(prompt: ChatPrompt, images: list[Image], tokenizer: Tokenizer) -> ChatPrompt:
    """Each image's one token becomes as many as it needs. A mark follows the last, for another question about it."""
    pad = tokenizer.marker_ids.get(PAD)
    places = [index for index, token in enumerate(prompt.tokens) if token == pad]
    if len(places) != len(images):
        raise RequestError(
            f"The model's chat template wrote {PAD} {len(places)} times for {len(images)} images. Use the "
            "template and the tokenizer that were published with the vision tower."
        )
    tokens, marks, placed, done = [], list(prompt.marks), [], 0
    for place, image in zip(places, images, strict=True):
        tokens += prompt.tokens[done:place]
        placed.append(image := replace(image, start=len(tokens)))
        tokens += prompt.tokens[place : place + 1] * len(image.span)
        marks = [mark + (len(image.span) - 1) * (mark > image.start) for mark in marks]
        done = place + 1
    marks.append(len(tokens) + 1)
    return replace(prompt, tokens=tokens + prompt.tokens[done:], marks=tuple(sorted({*marks})), images=tuple(placed))


def _unfinished_thought(message: Message) -> str | None:
    """Of a message that is to be continued. A template would close it, and start the answer."""
    if message.get("tool_calls"):
        raise RequestError("continue_final_message cannot continue a message that has tool calls.")
    content = message["content"].lstrip()
    if message["role"] == "assistant" and content.startswith(THINK) and END_THINK not in content:
        return str(content.removeprefix(THINK).lstrip("\n"))
    return None if content else message.get("reasoning_content")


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


def _with_effort(template: _Template, effort: str) -> _Template:
    """The nearest level that the template takes; of two, the higher. Qwen3.8's raises at "high", and takes "xhigh"."""
    wanted = EFFORTS.index(effort)
    for level in sorted(EFFORTS, key=lambda level: abs(EFFORTS.index(level) - wanted - 0.1)):
        candidate = _Template(template.source, template.variables | {"reasoning_effort": level})
        if candidate.probe([_USER], generation_prompt=True):
            return candidate
    return template


def _in_an_order_it_takes(template: _Template, chat: list[Message]) -> list[Message]:
    """Qwen3.5's template wants a user's turn, and at most one system message, which comes first.

    A later one joins the message before it. Moved to the top, it would have the whole history read again.
    """
    if any(message["role"] == "system" for message in chat[1:]):
        systems = [{"role": "system", "content": f"system {number}"} for number in range(3)]
        shown = template.probe([*systems[:2], _USER, systems[2]])
        if not all(system["content"] in shown for system in systems):
            groups: list[list[Message]] = []
            for message in chat:
                if message["role"] != "system" or not groups:
                    groups.append([message])
                elif groups[-1][0]["role"] == "assistant":
                    groups.append([message | {"role": "user"}])
                else:
                    groups[-1].append(message)
            chat = [group[0] | {"content": "\n\n".join(each["content"] for each in group)} for group in groups]
    lacks_user = all(message["role"] != "user" for message in chat) and not template.probe([_USER | {"role": "system"}])
    # It also opens no turn for a result that nothing comes before.
    if lacks_user or (chat[0]["role"] == "tool" and template.probe([_USER | {"role": "tool"}, _USER])[:1].isspace()):
        first = int(chat[0]["role"] == "system")
        chat = [*chat[:first], _USER | {"content": ""}, *chat[first:]]
    return chat


def _places(template: _Template, chat: list[Message], functions: Any, text: str) -> list[int]:
    """Where in the text a later prompt is likely to part from it.

    That is after the system turn, and before an assistant's turn: the next; the latest few, whose thinking, calls and
    results agents edit; and the first since the user last spoke, from which on the template will drop the thinking.
    """
    places = []
    system = chat[:1] if chat[0]["role"] == "system" else []
    if system or functions:
        # Qwen3.5's template refuses a chat with no user turn, so one is rendered and then cut off by its length.
        once, twice = template.probe([*system, _USER], functions), template.probe([*system, _USER, _USER], functions)
        if twice:
            places.append(_shared_length(text, once[: len(once) - (len(twice) - len(once))]))
    closed, opened = template.probe([_USER]), template.probe([_USER], generation_prompt=True)
    if not (header := opened[_shared_length(opened, closed) :].partition(THINK)[0]):
        return [*places, len(text)]
    starts = [match.start() for match in re.finditer(re.escape(header), text)]
    since_user = itertools.takewhile(lambda message: message["role"] != "user", reversed(chat))
    first = -1 - sum(message["role"] == "assistant" for message in since_user)
    return [*places, *starts[first:][:1], *starts[-1 - RECENT_TURNS :]]


def _shared_length(text: str, head: str) -> int:
    return len(head) if text.startswith(head) else len(os.path.commonprefix([text, head]))
