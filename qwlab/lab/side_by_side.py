"""Source code in columns, for reading a kernel beside its twin."""

import html
import inspect
from typing import Any


class SideBySide:
    """The source of functions or Triton kernels, which a notebook shows next to each other where there is room."""

    def __init__(self, *functions: Any) -> None:
        plain = [getattr(function, "fn", function) for function in functions]
        self._sources = {f"{each.__module__}.{each.__name__}": inspect.getsource(each) for each in plain}

    def __repr__(self) -> str:
        return "\n".join(f"# {name}\n{source}" for name, source in self._sources.items())

    def _repr_html_(self) -> str:
        style = "flex: 1 1 auto; max-width: 100%; overflow-x: auto; border-left: 3px solid #888; padding-left: 10px"
        columns = "".join(
            f'<div style="{style}"><b>{html.escape(name)}</b>'
            f'<pre style="white-space: pre; font-size: 11px; margin: 4px 0">{html.escape(source)}</pre></div>'
            for name, source in self._sources.items()
        )
        return f'<div style="display: flex; flex-wrap: wrap; gap: 14px">{columns}</div>'
