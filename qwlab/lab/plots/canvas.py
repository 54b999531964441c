"""What all figures and widgets share: colours, names, number formats, and a frame that says where the data is from."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from qwlab.report import GIB

# Okabe and Ito's palette, which survives colour blindness and shows on light and dark pages.
BLUE, SKY, GREEN, AMBER, ORANGE, PINK = "#0072b2", "#56b4e9", "#009e73", "#e69f00", "#d55e00", "#cc79a7"
GREY, PALE = "#777777", "#b9d7ea"
_SERIES = ((BLUE, "o"), (AMBER, "s"), (GREEN, "^"), (PINK, "D"), (SKY, "v"), (ORANGE, "p"), (GREY, "h"))
LAYERS = {"experts": GREEN, "dense": PINK, "delta": AMBER, "attention": BLUE}  # in the order of stacking
_PARTS = {
    "weights": ("weights", GREEN),
    "expert cache": ("expert cache", "#7fcfb8"),
    "vision tower": ("vision tower", "#8f7fd0"),
    "pages": ("KV pages", BLUE),
    "state": ("recurrent state", AMBER),
    "workspace": ("workspace", PINK),
    "graphs": ("CUDA graphs", SKY),
    "tables": ("sequence tables", ORANGE),
    "speculation": ("speculation", "#d4c92a"),
    "deferred updates": ("deferred updates", "#8c564b"),
    "adapters": ("adapters", "#332288"),
    "encoders": ("encoders", "#882255"),
}


def memory_parts(parts: dict[str, int]) -> list[tuple[str, str, int]]:
    """The label, colour and bytes of each part that takes any."""
    names = [*_PARTS, *(name for name in parts if name not in _PARTS)]
    return [(*_PARTS.get(name, (name, GREY)), parts[name]) for name in names if parts.get(name)]


def frame(ax: Axes | None, source: object, title: str, x: str, y: str, *, height: float = 3.6) -> Axes:
    ax = ax or plt.subplots(figsize=(8, height), layout="constrained")[1]
    ax.set_title(title, loc="left", fontweight="bold", pad=32 if "\n" in str(source) else 20, parse_math=False)
    ax.annotate(
        str(source), (0, 1), (0, 5), xycoords="axes fraction", textcoords="offset points", va="bottom",
        fontsize="small", color="#555555", parse_math=False,
    )  # fmt: skip
    ax.set(xlabel=x, ylabel=y, axisbelow=True)
    ax.grid(axis="y", color="#e5e5e5")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def series(index: int) -> dict[str, Any]:
    """A style with hollow markers, so that lines which coincide all show."""
    colour, marker = _SERIES[index % len(_SERIES)]
    return {"color": colour, "marker": marker, "fillstyle": "none", "linewidth": 1, "clip_on": False}


def draw_differences(ax: Axes, lines: list[tuple[str, list[float], int | None]]) -> None:
    """Each line is a name, differences in log-probability by token, and the first token that changed: a cross."""
    for index, (name, differences, changed) in enumerate(lines):
        style, label = series(index), f"{name}: {'same tokens' if changed is None else f'differs from {changed}'}"
        ax.plot(differences, label=label, markevery=len(differences) // 40 + 1, **style)
        if changed is not None:
            height = differences[min(changed, len(differences) - 1)] if differences else 0  # a line may end before it
            ax.plot(changed, height, "X", color=style["color"], ms=11, clip_on=False)
    ax.set(ylabel="difference in log-probability", ylim=(0, None))
    ax.xaxis.set_major_locator(whole_ticks())
    ax.yaxis.set_major_formatter("{x:g}")


def legend(ax: Axes, columns: int = 4) -> Axes:
    """Under the x label, where it covers nothing. Labels may hold a user's names, so none is read as maths."""
    box = ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=3.6, ncols=columns, frameon=False)
    for entry in box.get_texts():
        entry.set_parse_math(False)
    return ax


def whole_ticks() -> MaxNLocator:
    return MaxNLocator(8, integer=True, steps=[1, 2, 5, 10])


def number(value: float, _position: object = None) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def token_label(text: str, most: int) -> str:
    """In ASCII, since the font lacks most scripts."""
    return ascii(text.strip(" ") or text.replace(" ", "_"))[1:-1].replace("\\\\x", "\\x")[:most]


def unit(size_bytes: float) -> tuple[int, str]:
    return (GIB, "GiB") if size_bytes >= GIB else (2**20, "MiB")


def size(size_bytes: float) -> str:
    scale, name = unit(size_bytes)
    return f"{number(size_bytes / scale)} {name}"
