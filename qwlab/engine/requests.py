"""From a caller's prompt and options to a queued run, and the operations on parked sequences."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from qwlab.cache.manager import CacheManager
from qwlab.engine.adapters import Adapters
from qwlab.engine.guide import ANSWERING, OPENING, THINKING, Grammar, Guide, Rules
from qwlab.engine.loop import Loop
from qwlab.engine.options import Defaults, Options
from qwlab.engine.probes import place_probes, read_probes, read_steer
from qwlab.engine.recorder import Recorder
from qwlab.engine.replies import Reply
from qwlab.engine.sequence import Run, Sequence, new_seed
from qwlab.engine.sessions import Sessions
from qwlab.errors import BudgetError, RequestError
from qwlab.text.chat import render_chat
from qwlab.text.grammar import choose_tools, reply_grammar
from qwlab.text.masks import Vocabulary
from qwlab.text.parse import THINK, ReplyParser
from qwlab.text.stream import TextStream
from qwlab.text.tokenizer import Tokenizer

CHAT_OPTIONS = ("tools", "tool_choice", "thinking", "session_id", "template_options")


class Request(NamedTuple):
    """Checked, and not yet queued."""

    tokens: list[int]
    options: Options
    marks: tuple[int, ...] = ()
    parser: ReplyParser | None = None
    session_id: Hashable | None = None


def is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class Requests:
    """`read`, `with_rules` and `prompt_ids` touch no shared state. The other methods need the loop's guard."""

    def __init__(self, loop: Loop, tokenizer: Tokenizer, defaults: Defaults, ids: Iterator[int]) -> None:
        self.loop, self.tokenizer, self.defaults = loop, tokenizer, defaults
        self.plan, self._positions = loop.worker.plan, loop.worker.model.spec.max_positions
        self.sessions, self._ids = Sessions(), ids
        self.adapters, self._spec = Adapters(loop), loop.worker.model.spec

    @property
    def cache(self) -> CacheManager:
        return self.loop.scheduler.cache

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

    def check_length(self, length: int, reply: int) -> None:
        plan = self.plan
        if length + reply <= plan.max_sequence_length:
            return
        if length + reply > self._positions:
            advice = f"The model has {self._positions:,} positions, so shorten it"
        elif length + reply <= plan.longest_possible:
            advice = f"Raise MAX_SEQUENCE_LENGTH; up to {plan.longest_possible:,} fits"
        else:
            advice = (
                f"The pool has room for {plan.longest_possible:,}: raise NUM_GPU_BLOCKS or MAX_GPU_MEMORY_GB, "
                "whichever limits it, and MAX_SEQUENCE_LENGTH if it is set"
            )
        raise BudgetError(
            f"{length:,} tokens{' and a reply' * reply} do not fit in the longest sequence, which is "
            f"{plan.max_sequence_length:,}. {advice}."
        )

    def read(self, prompt: Any, given: Mapping[str, Any], *, chat: bool) -> Request:
        given = dict(given)
        extras = [given.pop(name, None) for name in CHAT_OPTIONS]
        tools, tool_choice, thinking, session_id, template_options = extras
        options = self.options(given, new_seed())
        reply = min(options.max_new_tokens, 1)
        if not chat:
            if misplaced := [name for name, value in zip(CHAT_OPTIONS, extras, strict=True) if value is not None]:
                raise RequestError(f"{misplaced[0]} needs a list of messages rather than a plain prompt.")
            tokens = self.prompt_ids(prompt, reply=reply)
            return Request(tokens, self.with_rules(self._watch(options, len(tokens)), tokens))
        if not isinstance(session_id, str | int | None):
            raise RequestError(f"session_id must be a string or a number, not {type(session_id).__name__}.")
        functions, mode = choose_tools(tools, tool_choice)
        tools = tools if functions else None
        rendered = render_chat(
            self.tokenizer, prompt, tools=tools, thinking=thinking, template_options=template_options
        )
        parser = ReplyParser(thinking_open=rendered.thinking_open, tools=tools)
        tokens = self.prompt_ids(rendered.tokens, reply=reply)
        grammar = reply_grammar(options.json_schema, functions, mode, rendered.call_format)
        options = self._compile(options, grammar, rendered.thinking_open, rendered.may_think)
        session_id = None if options.edit else session_id  # an edited turn neither reads nor replaces its cache
        return Request(tokens, self._watch(options, len(tokens)), rendered.marks, parser, session_id)

    def _watch(self, options: Options, prompt: int) -> Options:
        if not options.probes:
            return options
        limit = min(prompt + options.max_new_tokens, self.plan.max_sequence_length)
        return replace(options, watches=place_probes(options.probes, prompt, limit, self._spec))

    def with_rules(self, options: Options, prompt: list[int]) -> Options:
        """For a plain prompt, whose reply is all text: it thinks before its JSON only if the prompt opened <think>."""
        if options.json_schema is None and options.thinking_budget is None:
            return options
        thinking_open = self.tokenizer.decode(prompt[-16:]).rstrip().endswith(THINK)
        return self._compile(options, reply_grammar(options.json_schema), thinking_open, may_think=False)

    def _compile(self, options: Options, source: str | None, thinking_open: bool, may_think: bool) -> Options:
        if source is None and options.thinking_budget is None:
            return options
        grammar = None
        if source is not None:
            if not self.defaults.stop_ids or not set(self.defaults.stop_ids) <= set(options.sampling.stop_ids):
                raise RequestError(
                    "json_schema and tool_choice end a reply with the model's end-of-sequence id, so they need a "
                    "model that has one, and no ignore_eos."
                )
            grammar = Grammar(self._vocabulary, *self._vocabulary.compile(source))
        phase = THINKING if thinking_open else OPENING if may_think or not grammar else ANSWERING
        return replace(options, rules=Rules(self.tokenizer, phase, options.thinking_budget, grammar))

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.defaults.vocab_size, self.defaults.stop_ids)

    def options(self, given: Mapping[str, Any], seed: int) -> Options:
        options = self.defaults.options(given, seed)
        self.adapters.find(options.adapter)
        if "probes" in given or "steer" in given:
            probes, edit = read_probes(given.get("probes"), self._spec), read_steer(given.get("steer"), self._spec)
            options = replace(options, probes=probes, edit=edit)
        if options.stop and not self.tokenizer.available:
            raise RequestError("Stop strings need a tokenizer, and this model has none. Use stop_token_ids.")
        if (options.json_schema, options.thinking_budget) != (None, None) and not self.tokenizer.available:
            raise RequestError("json_schema and thinking_budget need a tokenizer, and this model has none.")
        return options

    def submit(self, request: Request, on_finish: Callable[[], None] | None = None) -> Reply:
        """Queue a sequence that nobody else knows. When it ends it is freed, or kept for its session."""
        sequence, session_id = self.new_sequence(request.tokens), request.session_id
        sequence.cache.root = self.adapters.find(request.options.adapter).identity
        if session_id is not None and not self.loop.eager:
            self.sessions.resume(session_id, sequence, self.cache)

        def finished(run: Run) -> None:
            sequence.run = None
            if session_id is None or sequence.cache.private:
                self.cache.drop(sequence.cache)
            else:
                self.sessions.keep(session_id, sequence, self.cache)
            if on_finish:
                on_finish()

        run = self.new_run(sequence, request.options)
        run.marks, run.on_finish = request.marks, finished
        reply = Reply(run, self.tokenizer, request.parser)
        self.loop.start(run)
        return reply

    def new_sequence(self, tokens: list[int]) -> Sequence:
        return Sequence(next(self._ids), tokens)

    def new_run(self, sequence: Sequence, options: Options) -> Run:
        start = sequence.delivered
        run = Run(sequence, options, start, min(start + options.max_new_tokens, self.plan.max_sequence_length))
        run.adapter, identity, _ = self.adapters.find(options.adapter)
        self.cache.reroot(sequence.cache, identity)
        if options.stop:
            text = TextStream(self.tokenizer, options.stop, sequence.tokens[max(start - 8, 0) : start])

            def ends_at(token: int) -> bool:
                text.push(token)
                return text.stopped

            run.ends_at = ends_at
        run.guide = Guide(options.rules) if options.rules else None
        run.recorder = Recorder(options.watches, self._spec) if options.watches else None
        return run

    def settle(self, sequence: Sequence, *, keep_ahead: bool = False) -> None:
        """Stop any run, and forget the tokens that the user has not seen."""
        if sequence.run:
            self.loop.abort(sequence.run)
            sequence.run = None
        if not keep_ahead:
            self.cache.truncate(sequence.cache, sequence.delivered)

    def extend(self, sequence: Sequence, tokens: list[int]) -> None:
        self.check_length(sequence.delivered + len(tokens), 1)
        self.settle(sequence)
        sequence.tokens += tokens
        sequence.prompt_length = sequence.delivered = len(sequence.tokens)

    def fork(self, parent: Sequence) -> Sequence:
        self.loop.drain()
        child = self.new_sequence(parent.tokens[: parent.delivered])
        child.prompt_length = parent.prompt_length
        if not (parent.run and parent.run.options.edit):
            self.cache.fork(parent.cache, child.cache)
        return child

    def free(self, sequence: Sequence) -> None:
        self.settle(sequence, keep_ahead=True)
        self.cache.drop(sequence.cache)
