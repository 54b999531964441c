"""What the widgets share: a display that outlives the kernel, closing, and work in the background.

A click reaches the kernel only between cells, so a widget's work runs in a thread and its cell returns at once. Pages
are drawn in the browser from synced traits, which costs the engine next to nothing and survives a reload.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, Self

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.streams import PieceStream
from qwlab.errors import EngineError, QwlabError, RequestError
from qwlab.lab.stored import Conditions

try:
    import anywidget
    import markdown_it  # noqa: F401
    import traitlets
    from IPython import get_ipython
    from IPython.display import DisplayHandle, display
except ModuleNotFoundError as error:
    advice = 'Install qwlab with its lab extra: pip install ".[lab]"'
    raise ModuleNotFoundError(f"The widgets need {error.name}. {advice}", name=error.name) from None

_OPEN: list["Widget"] = []
_LEFT: dict[tuple[str | None, str], Any] = {}  # by cell and class name: what a closed widget leaves to the next

# Tags for a large trait that the page only reads, with JSON.parse. ipywidgets would walk through it in Python, and
# so hold the interpreter for longer than a GPU takes over the step that it was given.
AS_TEXT: dict[str, Any] = {"sync": True, "to_json": lambda value, _: json.dumps(value, separators=(",", ":"))}


def static(*names: str) -> str:
    return "\n".join(files(__package__).joinpath("static", name).read_text("utf-8") for name in names)


def close_all() -> None:
    """Close every open widget. Call it before saving a notebook, so that it reads well without a kernel."""
    for widget in list(_OPEN):
        widget.close()


class Widget(anywidget.AnyWidget):
    """Running a cell again closes the widgets that it made the last time."""

    _css = static("style.css")
    _revival = "run this cell again"
    _work = ""  # names what the user makes in it, of which a hidden second output then keeps a copy
    notice: Any = traitlets.Dict().tag(**AS_TEXT)

    def __init__(self, **traits: Any) -> None:
        self._displays: dict[str, list[DisplayHandle]] = {"view": [], "copy": []}
        self._thread: threading.Thread | None = None
        # Thread.is_alive() is wrong after an interrupted join, so the end of the work has an event of its own.
        self._idle, self._stopping = threading.Event(), threading.Event()
        self._idle.set()
        request = getattr(get_ipython(), "parent_header", None) or {}
        self._cell, self._execution = request.get("metadata", {}).get("cellId"), request.get("msg_id")
        for widget in list(_OPEN):
            if self._cell and widget._cell == self._cell and widget._execution != self._execution:
                widget.close()
        self._inherited = _LEFT.pop((self._cell, type(self).__name__), None)
        super().__init__(**traits)
        self.on_msg(lambda _, message, __: self._hear(message))
        _OPEN.append(self)

    def _hear(self, message: dict[str, Any]) -> None:
        """The page shows a request as waiting until it is told that the kernel has heard it."""
        try:
            self.notice = {}
            outcome = {"ok": True, "answer": self._receive(message)}
        except Exception as error:
            self._tell(explain(error), failed=True)
            outcome = {"ok": False}
        self.send({"type": "heard", "ticket": message.get("ticket"), **outcome})

    def _receive(self, message: dict[str, Any]) -> Any:
        """Act on a message from the page. What it returns goes back there."""

    def _tell(self, text: str, **more: Any) -> None:
        self.notice = {"text": text, "time": time.time(), **more}

    def _static(self) -> tuple[str, str]:
        """What stays in the notebook: plain text, and HTML."""
        raise NotImplementedError

    def _legacy(self) -> Any:
        """The user's work, which the cell's next widget of this kind gets as `_inherited`."""

    def __repr__(self) -> str:
        advice = 'If you see only this line, use the command "Trust Notebook", or run the cell again.'
        return f"<{type(self).__name__}, a live view for JupyterLab. {advice}>"

    def _ipython_display_(self) -> None:
        if self not in _OPEN:
            display(_joined(*self._closed()), raw=True)
            return
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        outputs = {"view": {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}}
        for role, bundle in (outputs | {"copy": self._copy()} if self._work else outputs).items():
            self._displays[role].append(display(bundle, raw=True, display_id=True, metadata=self._mark(role)))

    def _mark(self, role: str) -> dict[str, str]:
        return {"qwlab": f"{role} of {self.model_id}"} if self in _OPEN else {}

    def _update(self, role: str, bundle: dict[str, str]) -> None:
        for handle in self._displays[role]:
            handle.update(bundle, raw=True, metadata=self._mark(role))
        # A page that was reloaded has forgotten those handles, and finds the outputs by their mark.
        output = {"output_type": "display_data", "data": bundle, "metadata": self._mark(role)}
        self.send({"type": "output", "mark": f"{role} of {self.model_id}", "output": output})

    def _copy(self) -> dict[str, str]:
        text, page = self._static()
        summary = f"<summary>The {self._work}, as saved with this notebook. Running the cell replaces this.</summary>"
        return _bundle(text, f"<details>{summary}{page}</details>", " qwlab-copy")

    def _keep(self) -> None:
        """Call it when the user's work has changed, so that a saved notebook has it even if nothing is closed."""
        if self._displays["copy"] and self in _OPEN:
            self._update("copy", self._copy())

    def _closed(self) -> tuple[dict[str, str], dict[str, str]]:
        note = f"A closed widget. For the live one, {self._revival}."
        return _bundle(*self._static()), _bundle(note, f'<p style="opacity: 0.7"><i>{note}</i></p>')

    def close(self) -> None:
        """Stop any work, and replace the live view by a static one. The engine stays as it is."""
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        self.stop()
        if self._thread:
            self._idle.wait()
            self._thread.join()
        if self._cell and (work := self._legacy()):
            _LEFT[self._cell, type(self).__name__] = work
        content, note = self._closed()
        self._update("view", content if self._work else _joined(content, note))
        self._update("copy", note)
        self.layout.close()
        super().close()

    def stop(self) -> None:
        """End the work in progress at its next step."""
        self._stopping.set()

    def _start(self, work: Callable[[], None]) -> None:
        if self not in _OPEN:
            raise EngineError(f"This {type(self).__name__} is closed. Make a new one.")

        def run() -> None:
            try:
                work()
            finally:
                self._idle.set()

        self._idle.clear()
        self._stopping.clear()
        self._thread = threading.Thread(target=run, name="qwlab-widget", daemon=True)
        self._thread.start()


class EngineWidget(Widget):
    """When its engine is closed and the notebook's variable for it holds a new one, it goes on with that."""

    _revival = "run the cell that loads the model, and then this one"
    source = traitlets.Unicode().tag(sync=True)

    def __init__(self, engine: InferenceEngine, **traits: Any) -> None:
        self._engine = self._checked(engine)
        self._names = [name for name, value in list(_variables().items()) if value is engine]
        super().__init__(source=Conditions.of(engine).line, **traits)

    @classmethod
    def _checked(cls, engine: object) -> InferenceEngine:
        if not isinstance(engine, InferenceEngine):
            raise RequestError(f"{cls.__name__} takes an InferenceEngine first, not {type(engine).__name__}.")
        return engine

    @property
    def engine(self) -> InferenceEngine:
        if not _is_ready(self._engine):
            if successor := next(filter(_is_ready, map(_variables().get, self._names)), None):
                self.engine = successor
        return self._engine

    @engine.setter
    def engine(self, engine: InferenceEngine) -> None:
        self._engine, self.source = engine, Conditions.of(engine).line
        self._engine_changed()

    def _engine_changed(self) -> None:
        """Bring what is shown up to date."""

    def _hear(self, message: dict[str, Any]) -> None:
        self.engine  # noqa: B018  (looks for a successor)
        if message["type"] != "look":
            super()._hear(message)


class Task(EngineWidget):
    """A widget that does one piece of work at a time, which ends."""

    _stream: PieceStream | None = None

    def wait(self) -> Self:
        """Block until the work is done. Buttons are deaf meanwhile, so interrupt the kernel to stop it."""
        try:
            while not self._idle.wait(0.05):
                pass
        except KeyboardInterrupt:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        super().stop()
        if stream := self._stream:
            stream.close()

    @contextmanager
    def _stoppable(self, stream: PieceStream, on_prompt: Callable[[str, float], None]) -> Iterator[PieceStream]:
        """`on_prompt` is given words for how far the prefill has got, and the share that is done."""
        stream.on_prompt = lambda done, of: on_prompt(f"Reading the prompt: {done:,} of {of:,} tokens", done / of)
        self._stream = stream
        try:
            if self._stopping.is_set():
                stream.close()
            yield stream
        finally:
            self._stream = None
            stream.close()

    def _refuse_if_busy(self) -> None:
        if not self._idle.wait(0.5):  # the page hears of the end just before the thread has ended
            raise EngineError(f"This {type(self).__name__} is busy. Call wait() or stop() first.")


def _bundle(text: str, page: str, kind: str = "") -> dict[str, str]:
    return {"text/plain": text, "text/html": f'<div class="mathjax_ignore tex2jax_ignore{kind}">{page}</div>'}


def _joined(content: dict[str, str], note: dict[str, str]) -> dict[str, str]:
    return content | {"text/html": content["text/html"] + note["text/html"]}


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, QwlabError) else f"{type(error).__name__}: {error}"


def _variables() -> dict[str, Any]:
    return getattr(get_ipython(), "user_ns", {})


def _is_ready(engine: Any) -> bool:
    return isinstance(engine, InferenceEngine) and engine.status().state == "ready"
