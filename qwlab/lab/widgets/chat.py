"""The generation widget: a conversation on `engine.stream`."""

import html
import time
from typing import Any, Self

import traitlets

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion, Piece
from qwlab.engine.reply.streams import PieceStream
from qwlab.errors import RequestError
from qwlab.lab.describe import describe_reply
from qwlab.lab.stored import Conditions
from qwlab.lab.widgets.base import AS_TEXT, Task, explain, static
from qwlab.lab.widgets.spans import Span, Spans

FRAME_S = 0.1  # a message for every token would slow generation down
COLOURED_TURNS = 4  # older ones are sent as plain text, so that a long conversation stays cheap
SHOWN_CHARACTERS = 2_000  # of a question


class Chat(Task):
    """`options` are those of `engine.stream`. `logprobs` is how many alternatives a token shows on hover.

    `messages` is the conversation in OpenAI's shape, and `replies` has a Completion for each answer.
    """

    _esm = static("dom.js", "chat.js")
    source = traitlets.Unicode().tag(sync=True)
    controls: Any = traitlets.Dict().tag(sync=True)
    # Whole at the start and the end of each reply. In between only `news` is sent, which is what the last turn gained.
    turns: Any = traitlets.List().tag(**AS_TEXT)
    news: Any = traitlets.Dict().tag(**AS_TEXT)

    def __init__(self, engine: InferenceEngine, system: str | None = None, **options: Any) -> None:
        options = {"logprobs": 5, "max_new_tokens": 1024} | options
        request = engine.runtime.parser.read([{"role": "user", "content": "Hi"}], options, chat=True)
        controls = {name: getattr(request.options.sampling, name) for name in ("temperature", "top_p", "top_k")}
        controls |= {
            name: options.pop(name, None) for name in ("max_new_tokens", "seed", "thinking", "thinking_budget")
        }
        self.engine, self._options = engine, options | {"logprobs": request.options.logprobs or 0}
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
        self.replies: list[Completion] = []
        self._stream: PieceStream | None = None
        super().__init__(source=Conditions.of(engine).line, controls=controls)

    def ask(self, question: str) -> Self:
        """As if it were typed. Returns at once: `wait()` for the answer."""
        if not isinstance(question, str) or not question.strip():
            raise RequestError("The question must be text that is not empty.")
        self._refuse_if_busy()
        self._start(lambda: self._answer(question))
        return self

    def stop(self) -> None:
        super().stop()
        if stream := self._stream:
            stream.close()

    def clear(self) -> None:
        """Forget all but the system message."""
        self.stop()
        self.wait()
        self.messages[:] = [message for message in self.messages[:1] if message["role"] == "system"]
        self.replies, self.turns = [], []

    def _receive(self, message: dict[str, Any]) -> None:
        if message["type"] == "stop":
            self.stop()
        elif message["type"] == "clear":
            self.clear()
        elif message["type"] == "ask" and not (self.turns and self.turns[-1]["busy"]):
            self.wait().ask(message["question"])

    def _answer(self, question: str) -> None:
        past = [turn for turn in self.turns if not turn["failed"]]
        past[:-COLOURED_TURNS] = [turn | {"spans": _plain(turn["spans"])} for turn in past[:-COLOURED_TURNS]]
        shown = question.encode(errors="replace").decode()
        if (more := len(shown) - SHOWN_CHARACTERS) > 0:
            shown = f"{shown[: SHOWN_CHARACTERS // 2]}\n[{more:,} more characters]\n{shown[-SHOWN_CHARACTERS // 2 :]}"
        turn = {"id": time.time(), "question": shown, "spans": [], "status": "Waiting", "busy": True, "failed": False}
        self.turns = [*past, turn]
        asked, spans = {"role": "user", "content": question}, list[Span]()
        try:
            reply = self._generate([*self.messages, asked], turn["id"], spans)
        except Exception as error:  # nobody is on this thread to catch it, so it goes on the page
            outcome = {"status": explain(error), "failed": True}
        else:
            self.messages += [asked, {"role": "assistant", "content": reply.text}]
            self.replies.append(reply)
            outcome = {"status": describe_reply(reply)}
        finally:
            self._stream = None
        self.turns = [*past, turn | {"spans": spans, "busy": False} | outcome]

    def _generate(self, messages: list[dict[str, Any]], turn: object, spans: list[Span]) -> Completion:
        cutter, sent, sent_at, count, first_at = Spans(self.engine.tokenizer), 0, 0.0, 0, 0.0

        def tell(status: str, share: float | None = None) -> None:
            nonlocal sent, sent_at
            self.news = {"id": turn, "at": sent, "spans": spans[sent:], "status": status, "share": share}
            sent, sent_at = len(spans), time.perf_counter()

        with self.engine.stream(messages, **self._options | self.controls) as stream:
            self._stream = stream
            stream.on_prompt = lambda done, of: tell(f"Reading the prompt: {done:,} of {of:,} tokens", done / of)
            if self._stopping.is_set():
                stream.close()
            for piece in stream:
                spans += cutter.add(piece)
                now, count = time.perf_counter(), count + len(piece.tokens)
                first_at = first_at or now
                if now - sent_at >= FRAME_S:
                    tell(
                        f"{count:,} tokens at {(count - 1) / (now - first_at):,.1f} tokens/s" if now > first_at else ""
                    )
            reply = stream.completion
        # A stop may leave tokens that no piece has carried.
        thought, said = (len(span.text) for span in _plain(spans))
        figures = (reply.logprobs or [])[count:], (reply.top_logprobs or [])[count:]
        spans += cutter.add(Piece(reply.text[said:], reply.reasoning[thought:], reply.tokens[count:], None, *figures))
        return reply

    def _static(self) -> tuple[str, str]:
        lines, blocks = [self.source], [f'<p style="opacity: 0.7">{html.escape(self.source)}</p>']
        for turn in self.turns:
            thought, answer = (span.text for span in _plain(turn["spans"]))
            lines += [f"> {turn['question']}", answer, f"({turn['status']})"]
            folded = f"<details><summary>Thinking</summary>{html.escape(thought)}</details>" if thought else ""
            blocks.append(
                f'<p style="white-space: pre-wrap"><b>{html.escape(turn["question"])}</b></p>'
                f'<div style="white-space: pre-wrap">{folded}{html.escape(answer)}</div>'
                f'<p style="opacity: 0.7">{html.escape(turn["status"])}</p>'
            )
        return "\n\n".join(lines), "".join(blocks)


def _plain(spans: list[Span]) -> list[Span]:
    return [Span("".join(s.text for s in spans if s.thinking == part), part, None, []) for part in (True, False)]
