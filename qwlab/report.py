"""Results that show themselves: as text, as a table in a notebook, and as a DataFrame."""

import html
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas

GIB = 2**30


class Report:
    def headline(self) -> str:
        raise NotImplementedError

    def records(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_frame(self) -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(self.records())

    def shown(self) -> list[dict[str, Any]]:
        return self.records()

    def _cells(self) -> list[list[str]]:
        rows = self.shown()
        return [list(rows[0]), *([_cell(value) for value in row.values()] for row in rows)] if rows else []

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells]
        return "\n".join([self.headline(), *lines])

    def _repr_html_(self) -> str:
        rows = (
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for index, row in enumerate(self._cells())
            for tag in ["td" if index else "th"]
        )
        headline = html.escape(self.headline()).replace("\n", "<br>")
        return f'<div class="mathjax_ignore tex2jax_ignore"><p>{headline}</p><table>{"".join(rows)}</table></div>'


def _cell(value: object) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else str(value)
