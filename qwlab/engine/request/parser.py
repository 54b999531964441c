"""Where a request is parsed: from a caller's prompt and options to a checked `Request`."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from qwlab.checks import flag, suggest
from qwlab.engine.adapters import Adapters
from qwlab.engine.request.edits import place_edits, read_edits
from qwlab.engine.request.guide import ANSWERING, OPENING, THINKING, Grammar, Rules
from qwlab.engine.request.inspection import bytes_of, check_total, place_probes, read_probes
from qwlab.engine.request.options import OPTIONS, Defaults, Options
from qwlab.engine.sequence import new_seed
from qwlab.errors import BudgetError, RequestError
from qwlab.memory import MemoryPlan
from qwlab.spec import ModelSpec
from qwlab.step import Image
from qwlab.text.chat import ChatPrompt, render_chat
from qwlab.text.grammar import choose_tools, reply_grammar
from qwlab.text.images import PAD, START, ImageReader, PromptIds, with_images
from qwlab.text.masks import Vocabulary, mask_without
from qwlab.text.parse import ReplyParser
from qwlab.text.tags import CLOSE, OPEN, THINK
from qwlab.text.tokenizer import Tokenizer

_TEMPLATE_OPTIONS = ("thinking", "reasoning_effort", "template_options", "continue_final_message")
PROMPT_OPTIONS = ("tools", "tool_choice", *_TEMPLATE_OPTIONS)
CHAT_OPTIONS = (*PROMPT_OPTIONS, "parallel_tool_calls", "session_id")

CheckText = Callable[[str], None] | None  # sees a prompt's text before it is tokenised, and may refuse it


class Request(NamedTuple):
    """Checked, and not yet queued."""

    tokens: list[int]
    options: Options
    marks: tuple[int, ...] = ()  # lengths at which a later prompt is likely to part from this one
    reply_parser: ReplyParser | None = None
    session_id: Hashable | None = None
    remote: bool = False  # from a client of the server, so it must not pass through the notebook's hooks

    def sibling(self, number: int) -> "Request":
        """The same again with another seed: not seed + number, or the second of seed 1 would be the first of seed 2."""
        sampling = replace(self.options.sampling, seed=(self.options.sampling.seed + number * 0x9E3779B1) % 2**32)
        options = replace(self.options, sampling=sampling)
        return self._replace(options=options, reply_parser=copy.deepcopy(self.reply_parser), session_id=None)


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def listed(prompt: Any) -> Any:
    """An iterator can be read only once."""
    return list(prompt) if isinstance(prompt, Iterator) else prompt


def reusable(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options that can be read for one prompt after another. Only these two may be iterators."""
    return {name: listed(value) if name in ("tools", "stop_token_ids") else value for name, value in options.items()}


def chat_ids(tokenizer: Tokenizer, reader: ImageReader, messages: Any, **options: Any) -> list[int]:
    """The ids that `chat` would run. The options are those of its own that shape the prompt, such as `thinking`."""
    if unknown := options.keys() - PROMPT_OPTIONS:
        advice = suggest(min(unknown), PROMPT_OPTIONS, "options")
        raise RequestError(f"{min(unknown)} does not shape the prompt; {advice}")
    prompt = _render(tokenizer, reader, listed(messages), reusable(options))
    return with_images(prompt.tokens, prompt.images)


def _render(
    tokenizer: Tokenizer, reader: ImageReader, messages: Any, given: Mapping[str, Any], check_text: CheckText = None
) -> ChatPrompt:
    tools = given.get("tools") if choose_tools(given.get("tools"), given.get("tool_choice"))[0] else None
    options = {name: given.get(name) for name in _TEMPLATE_OPTIONS}
    return render_chat(tokenizer, messages, tools=tools, check_text=check_text, reader=reader, **options)


class RequestParser:
    """It changes no shared state, so it needs no guard and never holds up a step."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        defaults: Defaults,
        spec: ModelSpec,
        plan: MemoryPlan,
        adapters: Adapters,
        model: str,
        reader: ImageReader,
    ) -> None:
        self.tokenizer, self.defaults = tokenizer, defaults
        self.model = model  # as a `Reading` names it
        self._spec, self._plan, self._adapters, self._reader = spec, plan, adapters, reader

    def prompt_ids(self, prompt: Any, *, reply: int = 1) -> list[int]:
        """Refuses a prompt that leaves no room for `reply` tokens."""
        if is_chat(prompt):
            raise RequestError("The prompt is a list of messages. Use chat for those.")
        if isinstance(prompt, str) and prompt:
            prompt = self.tokenizer.encode(prompt)
        tokens = [] if isinstance(prompt, str) else self.defaults.token_ids(prompt, "The prompt")
        if not tokens:
            raise RequestError("The prompt is empty. It needs at least one token.")
        self.check_length(len(tokens), reply)
        return tokens

    def images_of(self, prompt: Any, tokens: list[int], *, reply: int = 1) -> tuple[Image, ...]:
        """Those that a prompt of ids brings. Ids that have lost theirs would give a fluent answer about nothing."""
        images, spec = prompt.images if isinstance(prompt, PromptIds) else (), self._reader.spec
        if not (spec or images):
            return ()
        start, pad = map(self.tokenizer.marker_ids.get, (START, PAD))
        found = [n + 1 for n, pair in enumerate(pairwise(tokens)) if pair == (start, pad)] if pad in tokens else []
        if found != [each.start for each in images] or any({*tokens[e.start : e.end]} != {pad} for e in images):
            raise RequestError(
                "The prompt has an image's ids without its pixels. Pass the messages, or the list that "
                "engine.tokenizer.apply_chat_template returned."
            )
        for image in images:
            if not (spec and len(image.span) <= spec.most_tokens and len(image.pixels) == image.rows * spec.token_side):
                raise RequestError("The prompt's images were prepared by an engine with another tower or limit.")
            if reply and image.end > len(tokens):
                raise RequestError("The prompt ends inside an image, so no reply can follow it.")
        return images

    def check_length(self, length: int, reply: int) -> None:
        plan = self._plan
        if length + reply <= plan.max_sequence_length:
            return
        if length + reply > self._spec.max_positions:
            advice = f"The model has {self._spec.max_positions:,} positions, so shorten it"
        elif length + reply <= plan.longest_possible:
            advice = f"Raise MAX_SEQUENCE_LENGTH; up to {plan.longest_possible:,} fits"
        else:
            advice = (
                f"The pool has room for {plan.longest_possible:,}: raise NUM_GPU_BLOCKS or MAX_GPU_MEMORY_GB, "
                "whichever limits it, and MAX_SEQUENCE_LENGTH if it is set"
            )
        raise BudgetError(
            f"{length:,} tokens{' and a reply' if reply else ''} do not fit in the longest sequence, which is "
            f"{plan.max_sequence_length:,}. {advice}."
        )

    def read(
        self,
        prompt: Any,
        given: Mapping[str, Any],
        *,
        chat: bool | None = None,
        check_text: CheckText = None,
        remote: bool = False,
    ) -> Request:
        """Without `chat`, the prompt's form says whether it is one. A `remote` prompt cannot name a file."""
        prompt, given = listed(prompt), reusable(given)
        if chat or (chat is None and is_chat(prompt)):
            return self._read_chat(prompt, given, check_text, remote)
        options = self.options(given, new_seed())
        if check_text and isinstance(prompt, str):
            check_text(prompt)
        tokens = self.prompt_ids(prompt, reply=min(options.max_new_tokens, 1))
        if images := self.images_of(prompt, tokens, reply=options.max_new_tokens):
            tokens, options = PromptIds(tokens, images), replace(options, images=images)
        return Request(tokens, self.with_rules(self.placed(options, len(tokens)), tokens), remote=remote)

    def render(
        self, messages: Any, given: Mapping[str, Any], check_text: CheckText = None, remote: bool = False
    ) -> ChatPrompt:
        """The prompt of a chat with these options, whether or not it fits."""
        return _render(self.tokenizer, replace(self._reader, paths=not remote), messages, given, check_text)

    def _read_chat(self, messages: Any, given: Mapping[str, Any], check_text: CheckText, remote: bool) -> Request:
        options = self.options({name: value for name, value in given.items() if name not in CHAT_OPTIONS}, new_seed())
        extras = {name: given[name] for name in CHAT_OPTIONS if given.get(name) is not None}
        if not isinstance(session_id := extras.get("session_id"), str | int | None):
            raise RequestError(f"session_id must be a string or a number, not {type(session_id).__name__}.")
        functions, mode = choose_tools(extras.get("tools"), extras.get("tool_choice"))
        one_call = not flag("parallel_tool_calls", extras.get("parallel_tool_calls", True))
        rendered = self.render(messages, extras, check_text, remote)
        tokens = self.prompt_ids(rendered.tokens, reply=min(options.max_new_tokens, 1))
        grammar = reply_grammar(options.json_schema, functions, mode, rendered.call_format, one_call=one_call)
        if grammar and options.pattern:
            raise RequestError("choices and regex leave no room for the call that tool_choice asks for.")
        # A grammar allows a call's tags however they are spelt.
        tags = {id_: tag for id_, tag in self.tokenizer.tag_tokens.items() if not (grammar and tag in (OPEN, CLOSE))}
        parser = ReplyParser(thinking_open=rendered.thinking_open, tools=functions, tag_tokens=tags, one_call=one_call)
        options = self._compile(options, grammar, rendered.thinking_open, rendered.may_think)
        session_id = None if options.steer else session_id  # an edited turn leaves its session's cache as it is
        options = replace(self.placed(options, len(tokens)), images=rendered.images)
        return Request(with_images(tokens, rendered.images), options, rendered.marks, parser, session_id, remote)

    def placed(self, options: Options, prompt: int) -> Options:
        """With its probes and edits at their positions, for a prompt of this length."""
        if not (options.probes or options.steer):
            return options
        # A reply's last token is never run.
        end = max(min(prompt + options.max_new_tokens, self._plan.max_sequence_length) - 1, prompt)
        probed = place_probes(options.probes, prompt, end, self._spec)
        return replace(options, probed=probed, edits=place_edits(options.steer, prompt, end, self._spec))

    def check_readings(self, requests: Iterable[Request]) -> None:
        """Refuses requests whose readings cannot all be held, counting a reply only if nothing can cut it short."""
        size = 0
        for request in requests:
            if (options := request.options).probed:
                reply = 0 if options.sampling.stop_ids or options.stop else max(options.max_new_tokens - 1, 0)
                size += bytes_of(options.probed, len(request.tokens) + reply, self._spec)
        check_total(size)

    def with_rules(self, options: Options, prompt: list[int]) -> Options:
        """For a plain prompt, whose reply is all text: it thinks before its JSON only if the prompt opened <think>."""
        thinking_open = options.reads_text and self.tokenizer.decode(prompt[-16:]).rstrip().endswith(THINK)
        return self._compile(options, reply_grammar(options.json_schema), thinking_open, may_think=False)

    def _compile(self, options: Options, source: str | None, thinking_open: bool, may_think: bool) -> Options:
        source, grammar = source or options.pattern, None
        no_stop = mask_without(options.sampling.stop_ids, self.defaults.vocab_size) if options.min_new_tokens else b""
        if source is None and options.thinking_budget is None:
            rules = Rules(self.tokenizer, ANSWERING, None, None, options.min_new_tokens, no_stop)
            return replace(options, rules=rules) if no_stop else options
        if source is not None:
            if not self.defaults.stop_ids or not set(self.defaults.stop_ids) <= set(options.sampling.stop_ids):
                raise RequestError(
                    "json_schema, choices, regex and tool_choice end a reply with the model's end-of-sequence id, so "
                    "they need a model that has one, and no ignore_eos."
                )
            grammar = Grammar(self._vocabulary, *self._vocabulary.compile(source))
        phase = THINKING if thinking_open else OPENING if may_think or not grammar else ANSWERING
        rules = Rules(self.tokenizer, phase, options.thinking_budget, grammar, options.min_new_tokens, no_stop)
        return replace(options, rules=rules)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.defaults.vocab_size, self.defaults.stop_ids)

    def options(self, given: Mapping[str, Any], seed: int) -> Options:
        for name in (name for name, value in given.items() if value is not None and name not in OPTIONS):
            if name in CHAT_OPTIONS:
                raise RequestError(f"{name} needs a list of messages rather than a plain prompt.")
            raise RequestError(f"{name} is not an option; {suggest(name, OPTIONS + CHAT_OPTIONS, 'options')}")
        options = self.defaults.options(given, seed)
        self._adapters.find(options.adapter)
        if "probes" in given or "steer" in given:
            probes = read_probes(given.get("probes"), self._spec)
            options = replace(options, probes=probes, steer=read_edits(given.get("steer"), self._spec, self.model))
        if options.stop and not self.tokenizer.available:
            raise RequestError("Stop strings need a tokenizer, and this model has none. Use stop_token_ids.")
        if options.reads_text and not self.tokenizer.available:
            raise RequestError(
                "choices, regex, json_schema and thinking_budget need a tokenizer, and this model has none."
            )
        return options
