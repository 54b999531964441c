"""The generation widget: a conversation with branches, on `engine.stream`."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import traitlets

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion, Piece
from qwlab.engine.request.parser import PROMPT_OPTIONS
from qwlab.errors import ConfigError, RequestError
from qwlab.lab.branch import Branch
from qwlab.lab.conversation import Conversation, Turn, user_message
from qwlab.lab.describe import count
from qwlab.lab.stored import Conditions
from qwlab.lab.widgets.base import AS_TEXT, Task, explain, static
from qwlab.lab.widgets.markdown import Blocks
from qwlab.lab.widgets.pictures import as_seen, thumbnail
from qwlab.lab.widgets.spans import Span, Spans
from qwlab.lab.widgets.turns import draw_question, draw_turn, static_copy

FRAME_S = 0.1  # a message for every token would slow generation down
COLOURED_TURNS = 4  # older ones are sent without their tokens until asked for, so that a long conversation stays cheap
# Those that the page may call by name.
_METHODS = "ask edit regenerate branch switch remove clear undo load inspect attach detach stop".split()


class _Job(NamedTuple):
    place: int  # how many turns of the path come before it
    question: str
    options: dict[str, Any]
    typed: bool  # so the question goes back to the page if it gets no reply
    branch: tuple[Completion, int, int | str] | None = None
    images: Sequence[str] = ()
    attached: bool = False  # the images are the attached ones, and go back if they get no reply


class Chat(Task):
    """`options` are those of `engine.stream`; `logprobs` is how many alternatives a token shows.

    With a `path`, the conversation is loaded from that file if it exists, and saved there after every change.
    `conversation` has every branch. Of the one that is shown, `messages` is in OpenAI's shape, `replies` has the
    Completions, and a method's `turn` is an index. Methods that generate return at once: `wait()` for the reply.
    """

    _esm = static("dom.js", "chat_controls.js", "chat_pictures.js", "chat_turn.js", "chat.js")
    _work = "conversation"
    controls: Any = traitlets.Dict().tag(sync=True)
    # Whole at the start and the end of each reply. In between only `news` is sent, which is what the last turn gained.
    turns: Any = traitlets.List().tag(**AS_TEXT)
    news: Any = traitlets.Dict().tag(**AS_TEXT)
    attached: Any = traitlets.List().tag(sync=True)  # thumbnails of the pictures for the next question
    undoable = traitlets.Unicode().tag(sync=True)  # what `undo` would bring back, in words
    inspectable = traitlets.Bool().tag(sync=True)
    file = traitlets.Unicode().tag(sync=True)  # the last that was saved or loaded

    def __init__(
        self, engine: InferenceEngine, system: str | None = None, *, path: Path | str | None = None, **options: Any
    ) -> None:
        options = {"logprobs": 5, "max_new_tokens": 1024} | options
        request = self._checked(engine).runtime.parser.read([{"role": "user", "content": "Hi"}], options, chat=True)
        controls = {name: getattr(request.options.sampling, name) for name in ("temperature", "top_p", "top_k")}
        controls |= {
            name: options.pop(name, None) for name in ("max_new_tokens", "seed", "thinking", "thinking_budget")
        }
        self._options = options | {"logprobs": request.options.logprobs or 0}
        self.conversation = Conversation(
            Conditions.of(engine), [{"role": "system", "content": system}] if system else [], []
        )
        self.messages: list[dict[str, Any]] = []
        self._images: list[str] = []
        self._path: Path | str | None = None
        self._on_inspect: Callable[..., object] | None = None
        self._unfolded: set[int] = set()  # older turns whose tokens were asked for
        self._drawn: dict[tuple[int, bool], dict[str, Any]] = {}
        super().__init__(engine, controls=controls)
        self._earlier: Conversation | None = self._inherited
        try:
            if path and os.path.exists(os.path.expanduser(path)):
                self.conversation = Conversation.load(path)
        except ConfigError:
            self.close()
            raise
        if self._earlier and self._earlier.records() != self.conversation.records():
            self.undoable = (
                f"The last run of this cell had a conversation of {count(len(self._earlier.turns), 'turn')}."
            )
        self._changed()
        self._path, self.file = path, str(path or "")

    @property
    def replies(self) -> list[Completion]:
        return [turn.reply for turn in self.conversation.path()]

    def attach(self, image: Any) -> Self:
        """Add a picture to the next question: a PIL image, a file's bytes, a path or a data URL."""
        self._hold([*self._images, as_seen(self.engine, image)])
        return self

    def detach(self, index: int = -1) -> None:
        if not self._images:
            raise RequestError("No picture is attached.")
        images = list(self._images)
        del images[whole("index", index, -len(images), len(images) - 1)]
        self._hold(images)

    def ask(self, question: str) -> Self:
        """As if it were typed."""
        self._refuse_if_busy()
        if self.messages != self.conversation.messages():  # the caller has changed the list
            self._replace(replace(self.conversation, opening=list(self.messages), turns=[]), "`messages` was changed.")
        place, options = len(self.conversation.path()), self._options | self.controls
        return self._begin(_Job(place, question, options, True, images=tuple(self._images), attached=True))

    def edit(self, question: str, turn: int = -1) -> Self:
        """Ask something else in a turn's place. The old version stays, with the turns after it."""
        place, old = self._find(turn)
        return self._begin(_Job(place, question, self._options | self.controls, True, images=old.images))

    def regenerate(self, turn: int = -1) -> Self:
        """Ask a turn again. A seed is raised by one for each version that the turn has, so that the replies differ."""
        (place, old), options = self._find(turn), self._options | self.controls
        if options["seed"] is not None:
            options["seed"] += len(self.conversation.after(old.parent))
        return self._begin(_Job(place, old.question, options, False, images=old.images))

    def branch(self, at: int, choice: int | str, turn: int = -1) -> Self:
        """Put an id or some text in the place of the reply's token of index `at`, and go on from there."""
        place, old = self._find(turn)
        self._refuse_other_model(old)
        whole("The token's index", at, 0, len(old.reply.tokens) - 1)
        options = self._options | self.controls | {"thinking": old.thinking}
        return self._begin(_Job(place, old.question, options, False, (old.reply, at, choice), old.images))

    def switch(self, step: int, turn: int = -1) -> Self:
        """Show the version of a turn that lies `step` after the one shown, with the turns that follow it."""
        old = self._find(turn)[1]
        versions = self.conversation.after(old.parent)
        self.conversation.show(versions[(versions.index(old) + whole("step", step, -(2**31))) % len(versions)])
        self._changed()
        return self

    def remove(self, turn: int = -1) -> None:
        """Take out the version of a turn that is shown. The turns after it stay."""
        self._replace(self.conversation.without(self._find(turn)[1]), "A turn was removed.")

    def clear(self) -> None:
        """Start again from the system message."""
        self.stop()
        self.wait()
        system = [message for message in self.messages[:1] if message["role"] == "system"]
        self._replace(replace(self.conversation, opening=system, turns=[]), "The conversation was cleared.")

    def undo(self) -> None:
        """Bring back the conversation from before the last remove, clear, load or run of the cell. Again, to redo."""
        self._refuse_if_busy()
        if self._earlier is None:
            raise RequestError("There is no earlier conversation.")
        earlier, self._earlier, self.undoable = self._earlier, None, ""
        self._replace(earlier, "This took the place of a later conversation.")

    def save(self, path: Path | str) -> None:
        self.conversation.save(path)
        self.file = str(path)

    def load(self, path: Path | str) -> None:
        self._refuse_if_busy()
        self._replace(Conversation.load(path), "The file took the place of a conversation.")
        self.file = str(path)

    def on_inspect(self, show: Callable[..., object]) -> None:
        """Give each turn an Inspect button, which calls `show(messages, reply, **options)`."""
        self._on_inspect, self.inspectable = show, True

    def inspect(self, turn: int = -1) -> None:
        """Show a turn in the Inspector that was made for this chat."""
        place, found = self._find(turn)
        self._refuse_other_model(found)
        if self._on_inspect is None:
            raise RequestError("This chat has no Inspector. Make one with widgets.Inspector(engine, chat).")
        messages = [*self.conversation.messages(place), user_message(found.question, found.images)]
        shared = {name: self._options.get(name) for name in ("adapter", "steer", *PROMPT_OPTIONS)}
        self._on_inspect(messages, found.reply, **shared | {"thinking": found.thinking})

    def _receive(self, message: dict[str, Any]) -> Any:
        kind, arguments = message["type"], {name: message[name] for name in message.keys() - {"type", "ticket", "id"}}
        if "id" in message:
            ids = [turn.id for turn in self.conversation.path()]
            if message["id"] not in ids:
                raise RequestError("That turn is no longer shown.")
            arguments["turn"] = ids.index(message["id"])
        if kind == "question":
            return self._find(arguments["turn"])[1].question
        if kind == "tokens":
            self._refuse_other_model(self._find(arguments["turn"])[1])
            self._unfolded.add(message["id"])
            self._changed()
        elif kind == "save":
            path = message["path"]
            if path != self.file and not message["overwrite"] and os.path.exists(os.path.expanduser(path)):
                self._tell(f"{path} exists. Press Save again to replace it.", failed=True)
                return "exists"
            self.save(path)
            self._tell(f"Saved to {os.path.abspath(os.path.expanduser(path))}.")
        elif kind in _METHODS:
            getattr(self, kind)(**arguments)
        return None

    def _hold(self, images: list[str]) -> None:
        self._images, self.attached = images, [*map(thumbnail, images)]

    def _find(self, index: int) -> tuple[int, Turn]:
        self._refuse_if_busy()
        if not (path := self.conversation.path()):
            raise RequestError("The conversation has no turns yet.")
        place = whole("turn", index, -len(path), len(path) - 1) % len(path)
        return place, path[place]

    def _refuse_other_model(self, turn: Turn) -> None:
        if turn.model != (model := Conditions.of(self.engine).model):
            raise RequestError(f"This reply's tokens are {turn.model}'s, and {model} is loaded. Regenerate it first.")

    def _replace(self, conversation: Conversation, what: str) -> None:
        if self.conversation.turns:
            self._earlier, self.undoable = self.conversation, what
        self.conversation, self._drawn = conversation, {}
        self._unfolded.clear()
        self._changed()

    def _changed(self) -> None:
        self.messages[:] = self.conversation.messages()
        self._keep()
        self.turns = self._draw(self.conversation.path())
        try:
            if self._path:
                self.conversation.save(self._path)
        except ConfigError as error:
            self._tell(f"{error} The conversation is still here.", failed=True)

    def _draw(self, path: list[Turn]) -> list[dict[str, Any]]:
        drawn, pages = {}, []
        for turn in path:
            wanted = turn in path[-COLOURED_TURNS:] or turn.id in self._unfolded
            own = self.source.startswith((f"{turn.model},", f"{turn.model} ("))
            key = turn.id, wanted and own
            drawn[key] = self._drawn.get(key) or draw_turn(turn, self._engine.tokenizer if key[1] else None)
            versions = self.conversation.after(turn.parent)
            place = {"version": versions.index(turn) + 1, "versions": len(versions)}
            pages.append(drawn[key] | place | {"other_model": None if own else turn.model})
        self._drawn = drawn
        return pages

    def _begin(self, job: _Job) -> Self:
        if not isinstance(job.question, str) or not (job.question.strip() or job.images):
            raise RequestError("The question must be text that is not empty.")
        self._start(lambda: self._answer(job))
        return self

    def _answer(self, job: _Job) -> None:
        before, live = self.conversation.path()[: job.place], time.time()
        chosen = job.branch[1] if job.branch else None
        waiting = {"id": live, "spans": [], "blocks": [], "chosen": chosen, "status": "Waiting", "busy": True}
        returned = job.question.encode(errors="replace").decode() if job.typed else None
        sent = job.images if job.attached else ()
        self._hold(self._images[len(sent) :])
        try:
            self.notice, self.turns = {}, [*self._draw(before), draw_question(job.question, job.images) | waiting]
            conditions = Conditions.of(self.engine)
            reply = self._generate(job, live)
            if reply.finish_reason == "abort" and reply.timings.first_token_s is None:
                self._tell("Stopped before the first token, so the conversation is as it was.", returned=returned)
            else:
                id_ = max((turn.id for turn in self.conversation.turns), default=0) + 1
                parent, thinking = before[-1].id if before else None, job.options["thinking"]
                self.conversation, self.source = replace(self.conversation, conditions=conditions), conditions.line
                turn = Turn(id_, parent, job.question, reply, conditions.model, thinking, chosen, images=job.images)
                self.conversation.add(turn)
                sent = ()
        except Exception as error:  # nobody is on this thread to catch it, so it goes on the page
            self._tell(explain(error), failed=True, returned=returned)
        self._hold([*sent, *self._images])
        self._changed()

    def _generate(self, job: _Job, live: float) -> Completion:
        engine = self.engine
        messages = [*self.conversation.messages(job.place), user_message(job.question, job.images)]
        branch = Branch(engine, messages, *job.branch, **job.options) if job.branch else None
        stream = branch.stream if branch else engine.stream(messages, **job.options)
        pieces: Iterable[Piece] = branch or stream
        cutter, blocks, spans = Spans(engine.tokenizer), Blocks(), list[Span]()
        sent, sent_at, tokens, first_at = 0, 0.0, 0, 0.0

        def tell(status: str, share: float | None = None) -> None:
            nonlocal sent, sent_at
            first = blocks.add("".join(span.text for span in spans[sent:] if not span.thinking))
            growth = {"at": sent, "spans": spans[sent:], "blocks_at": first, "blocks": blocks.html[first:]}
            self.news = {"id": live, "status": status, "share": share, **growth}
            sent, sent_at = len(spans), time.perf_counter()

        with self._stoppable(stream, tell):
            for index, piece in enumerate(pieces):
                spans += cutter.add(piece)
                if branch and index == 0:  # the tokens that were kept
                    tell("Waiting")
                    continue
                now, tokens = time.perf_counter(), tokens + len(piece.tokens)
                first_at = first_at or now
                if now - sent_at >= FRAME_S:
                    rate = f" at {(tokens - 1) / (now - first_at):,.1f} tokens/s" if now > first_at else ""
                    tell(count(tokens, "token") + rate)
            return branch.finish() if branch else stream.completion

    def _static(self) -> tuple[str, str]:
        return static_copy(self.source, self.conversation)

    def _legacy(self) -> Conversation | None:
        return self.conversation if self.conversation.turns else self._earlier
