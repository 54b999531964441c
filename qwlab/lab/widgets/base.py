"""What the widgets share: a display that outlives the kernel, closing, and work in the background.

A click reaches the kernel only between cells, so a widget's work runs in a thread and its cell returns at once. Pages
are drawn in the browser from synced traits, which costs the engine next to nothing and survives a reload.
"""

import json
import threading
from collections.abc import Callable
from importlib.resources import files
from typing import Any, Self

from qwlab.errors import EngineError, QwlabError

try:
    import anywidget
    from IPython import get_ipython
    from IPython.display import DisplayHandle, display
except ModuleNotFoundError as error:
    advice = 'Install qwlab with its lab extra: pip install ".[lab]"'
    raise ModuleNotFoundError(f"The widgets need {error.name}. {advice}", name=error.name) from None

_OPEN: list["Widget"] = []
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

    def __init__(self, **traits: Any) -> None:
        self._displays: list[DisplayHandle] = []
        self._thread: threading.Thread | None = None
        # Thread.is_alive() is wrong after an interrupted join, so the end of the work has an event of its own.
        self._idle, self._stopping = threading.Event(), threading.Event()
        self._idle.set()
        request = getattr(get_ipython(), "parent_header", None) or {}
        self._cell, self._execution = request.get("metadata", {}).get("cellId"), request.get("msg_id")
        for widget in list(_OPEN):
            if self._cell and widget._cell == self._cell and widget._execution != self._execution:
                widget.close()
        super().__init__(**traits)
        self.on_msg(lambda _, message, __: self._receive(message))
        _OPEN.append(self)

    def _receive(self, message: dict[str, Any]) -> None:
        """A message from the page."""

    def _static(self) -> tuple[str, str]:
        """What stays in the notebook: plain text, and HTML."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}, a live view for JupyterLab>"

    def _ipython_display_(self) -> None:
        if self not in _OPEN:
            display(self._bundle(), raw=True)
            return
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        bundle = {"text/plain": repr(self), "application/vnd.jupyter.widget-view+json": view}
        self._displays.append(display(bundle, raw=True, display_id=True))

    def _bundle(self) -> dict[str, str]:
        text, page = self._static()
        note = '<p style="opacity: 0.7"><i>A closed widget. Run its cell for the live one.</i></p>'
        return {"text/plain": text, "text/html": f'<div class="mathjax_ignore tex2jax_ignore">{page}{note}</div>'}

    def close(self) -> None:
        """Stop any work, and replace the live view by a static one. The engine stays as it is."""
        if self not in _OPEN:
            return
        _OPEN.remove(self)
        self.stop()
        if self._thread:
            self._idle.wait()
            self._thread.join()
        for handle in self._displays:
            handle.update(self._bundle(), raw=True)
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


class Task(Widget):
    """A widget that does one piece of work at a time, which ends."""

    def wait(self) -> Self:
        """Block until the work is done. Buttons are deaf meanwhile, so interrupt the kernel to stop it."""
        try:
            while not self._idle.wait(0.05):
                pass
        except KeyboardInterrupt:
            self.stop()
            raise
        return self

    def _refuse_if_busy(self) -> None:
        if not self._idle.is_set():
            raise EngineError(f"This {type(self).__name__} is busy. Call wait() or stop() first.")


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, QwlabError) else f"{type(error).__name__}: {error}"
