"""The Inspector: the probes behind a grid of tokens and layers. It asks the engine only for what is in view."""

import html
from pathlib import Path
from typing import Any, Self

import traitlets

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.engine.request.inspection import MOST_BINS
from qwlab.errors import RequestError
from qwlab.lab.widgets.base import AS_TEXT, Task, explain, static
from qwlab.lab.widgets.cells import draw_attention, draw_cell, draw_grid, draw_picture
from qwlab.lab.widgets.chat import Chat
from qwlab.probes import Ablate, MaskExperts, Probe, Readings

COLUMNS, NEW_TOKENS = 12, 32
PICTURES = 4  # the latest before a token, over which its attention is drawn


class _Stopped(Exception):
    pass


class Inspector(Task):
    """`prompt` is text, ids, messages, a Completion, or a Chat, whose turns then get an Inspect button.

    `readings` has the probes of the tokens in view, and `off` the (kind, layer, index) of what is switched off.
    Methods return at once: `wait()` for their results.
    """

    _esm = static("dom.js", "inspector_cell.js", "inspector.js")
    grid: Any = traitlets.Dict().tag(**AS_TEXT)
    cell: Any = traitlets.Dict().tag(**AS_TEXT)
    comparison: Any = traitlets.Dict().tag(**AS_TEXT)
    progress: Any = traitlets.Dict().tag(**AS_TEXT)

    def __init__(self, engine: InferenceEngine, prompt: Any = None, reply: Any = None, **options: Any) -> None:
        self.tokens: list[int] = []
        self.off: set[tuple[str, int, int]] = set()
        self.readings: Readings | None = None
        self._folder: Path | None = None  # of the model whose ids those are
        self._plain: dict[int, Completion] = {}  # the unedited continuation of the latest position
        super().__init__(engine)
        try:
            if isinstance(prompt, Chat):
                prompt.on_inspect(self.show)
                if prompt.wait().replies:
                    prompt.inspect()
            elif prompt is not None:
                self.show(prompt, reply, **options)
        except Exception:
            self.close()
            raise

    def show(self, prompt: Any, reply: Completion | str | None = None, **options: Any) -> Self:
        """Inspect a prompt and a reply to it. `options` are the request's, such as `thinking`, `adapter` or `steer`."""
        engine = self.engine
        if isinstance(prompt, Completion):
            prompt, reply = prompt.prompt_ids, prompt
        if not isinstance(reply, Completion | str | None):
            raise RequestError(f"reply must be a Completion or text, not {type(reply).__name__}.")
        tokens = engine.runtime.parser.read(prompt, options | {"max_new_tokens": 0}).tokens
        reply_start = len(tokens)
        if reply:
            tokens += engine.tokenizer.encode(reply, False) if isinstance(reply, str) else reply.tokens
        engine.runtime.parser.prompt_ids(tokens, reply=0)
        self._interrupt()
        if engine.folder != self._folder:
            self.off.clear()
        if isinstance(prompt, list) and prompt == tokens[:reply_start] and engine.tokenizer.available:
            prompt = engine.tokenizer.decode(prompt)  # which another model could read too
        self._given, self._folder = (prompt, reply and str(reply), options), engine.folder
        self.grid, self.cell, self.comparison = {}, {}, {}
        self.tokens, self._reply_start, self.readings, self._plain = tokens, reply_start, None, {}
        self._position, self._layer = reply_start - 1, len(engine.runtime.spec.blocks) - 1
        return self.scroll(reply_start - COLUMNS // 3)

    def scroll(self, start: int) -> Self:
        """Put the token at this position in the first column, or as near it as the text allows."""
        self._require_text()
        self.notice = {}
        start = max(min(whole("start", start, -(2**31)), len(self.tokens) - COLUMNS), 0)
        self._interrupt()
        self._first, self._position = start, min(max(self._position, start), start + COLUMNS - 1)
        self._start(self._refresh)
        return self

    def select(self, position: int, layer: int | None = None) -> Self:
        """Choose a cell. Negative numbers count from the end."""
        self._require_text()
        length, depth = len(self.tokens), len(self.engine.runtime.spec.blocks)
        position = whole("position", position, -length, length - 1) % length
        layer = self._layer if layer is None else whole("layer", layer, -depth, depth - 1) % depth
        self._interrupt()
        self._position, self._layer = position, layer
        in_view = self._first <= position < self._first + COLUMNS
        return self.scroll(self._first if in_view else position - COLUMNS // 2)

    def toggle(self, kind: str, layer: int, index: int) -> Self:
        """Switch a "head" or an "expert" off, or on again. `comparison` then has both replies from the chosen token."""
        self._require_text()
        if kind not in ("head", "expert"):
            raise RequestError(f'kind must be "head" or "expert"; got {kind!r:.40}.')
        off = self.off ^ {(kind, whole("layer", layer, 0), whole("index", index, 0))}
        self.engine.runtime.parser.options({"steer": _edits(off)}, 0)
        self._interrupt()
        self.off = off
        return self.scroll(self._first)

    def _receive(self, message: dict[str, Any]) -> None:
        kind, arguments = message["type"], message.get("arguments", [])
        if kind in ("show", "scroll", "select", "toggle", "stop"):
            getattr(self, kind)(*arguments)
        elif kind == "reset":
            self._interrupt()
            self.off, self.comparison = set(), {}

    def _engine_changed(self) -> None:
        self.readings, self._plain = None, {}
        if self.grid:
            self._tell("This grid is from the engine that was closed. Click in it to ask the new one.")

    def _require_text(self) -> None:
        if not self.tokens:
            raise RequestError("There is nothing to inspect yet. Give show() a prompt.")
        if self.engine.folder != self._folder:  # another model, with other ids and layers
            prompt, reply, options = self._given
            self.show(prompt, reply, **options)

    def _interrupt(self) -> None:
        self.stop()
        self.wait()

    def _refresh(self) -> None:
        try:
            self._look()
            self._compare()
        except _Stopped:
            pass
        except Exception as error:  # nobody is on this thread to catch it, so it goes on the page
            self._tell(explain(error), failed=True)
        self.progress = {}

    def _look(self) -> None:
        """A probe reuses the cache up to its first position, so a long text is read once and not at every click."""
        engine, position, layer = self.engine, self._position, self._layer
        spec, end = engine.runtime.spec, min(self._first + COLUMNS, len(self.tokens))
        if self.readings is None or self.readings["lens"].positions[0] != self._first:
            kinds = {"lens": True, "routing": spec.count("experts"), "decay": spec.count("delta")}
            probes = [Probe(kind, positions=slice(self._first, end)) for kind in kinds if kinds[kind]]
            self.readings = self._run(end, "Probing", max_new_tokens=0, probes=probes).probes
            assert self.readings
            self.grid = draw_grid(engine, self.tokens, self._reply_start, self.readings["lens"])
        cell = draw_cell(engine, self.readings, position, layer)
        if spec.blocks[layer].mixer == "attention":
            self.cell = cell
            images = getattr(self.tokens[: position + 1], "images", ())[-PICTURES:]
            probes = [Probe("attention", layer, -1, bins=MOST_BINS)]
            probes += [Probe("attention", layer, -1, bins=image.span, name=str(image.start)) for image in images]
            readings = self._run(position + 1, "Probing attention", max_new_tokens=0, probes=probes).probes
            assert readings
            pictures = [draw_picture(image, readings[str(image.start)]) for image in images]
            cell = cell | {
                "attention": draw_attention(engine, self.tokens, readings["attention"]) | {"pictures": pictures}
            }
        self.cell = cell

    def _compare(self) -> None:
        position, off = self._position, sorted(self.off)
        if not off:
            self.comparison = {}
            return
        before = self.engine.tokenizer.decode(self.tokens[max(position - 15, 0) : position + 1])
        self.comparison = {"off": off, "before": before}
        options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "temperature": 0}
        if position not in self._plain:
            self._plain = {position: self._run(position + 1, "Continuing unedited", **options)}
        edited = self._run(position + 1, "Continuing with the edits", _edits(self.off), **options)
        self.comparison = self.comparison | {"plain": self._plain[position].text, "edited": edited.text}

    def _run(self, end: int, doing: str, edits: list[Any] | None = None, **options: Any) -> Completion:
        def tell(status: str, share: float | None = None) -> None:
            self.progress = {"status": status, "share": share}

        tell(doing)
        given = self._given[2]
        steer = given.get("steer") or []
        steer = [*(steer if isinstance(steer, list | tuple) else [steer]), *(edits or ())]
        stream = self.engine.stream(self.tokens[:end], adapter=given.get("adapter"), steer=steer, **options)
        with self._stoppable(stream, tell):
            for index, _ in enumerate(stream):
                if index == 0:
                    tell(doing)
            if self._stopping.is_set():
                raise _Stopped
            return stream.completion

    def _static(self) -> tuple[str, str]:
        if not self.grid:
            return self.source, f"<p>{html.escape(self.source)}</p>"
        rows = [["layer", *self.grid["read"]]]
        rows += [[str(layer), *(text for text, _ in row)] for layer, row in enumerate(self.grid["cells"])][::-1]
        rows = [[repr(text)[1:-1] for text in row] for row in rows]
        lines = [self.source, f"The logit lens from position {self.grid['start']:,}:"]
        if "edited" in self.comparison:
            off = ", ".join(f"{kind} {index} of layer {layer}" for kind, layer, index in self.comparison["off"])
            lines[1:1] = [f"Unedited: {self.comparison['plain']!r}", f"Without {off}: {self.comparison['edited']!r}"]
        page = "".join(f"<p>{html.escape(line)}</p>" for line in lines) + "<table>"
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False):
            page += "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in row) + "</tr>"
        return "\n".join([*lines, *(" | ".join(row) for row in rows)]), page + "</table>"


def _edits(off: set[tuple[str, int, int]]) -> list[Any]:
    return [
        MaskExperts(layer, index) if kind == "expert" else Ablate("heads", layer, heads=[index])
        for kind, layer, index in sorted(off)
    ]
