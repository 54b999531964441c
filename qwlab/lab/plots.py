"""Figures of a ready engine's trace and memory. Each takes and returns an Axes, and names the model and the machine."""

import platform
import re
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullFormatter

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import EngineError
from qwlab.lab.synthetic import MARKER
from qwlab.report import GIB

__all__ = ["plot_batching", "plot_latency", "plot_memory", "plot_pool"]

BLUE, ORANGE, GREY, PALE = "#0072b2", "#d55e00", "#555555", "#b9d7ea"
_PARTS = {"pages": "KV pages", "state": "recurrent state", "graphs": "CUDA graphs", "tables": "sequence tables"}


def plot_latency(engine: InferenceEngine, ax: Axes | None = None) -> Axes:
    """The time of each step in the trace, with steps that read a prompt set apart from those that only decode."""
    steps = _steps(engine)
    ax = _frame(engine, ax, "Time of each step", "step", "milliseconds")
    reading = steps.prompt_tokens > 0
    for chosen, label, style in ((reading, "reads a prompt", f"D{ORANGE}"), (~reading, "only decodes", f".{BLUE}")):
        if len(times := steps.step_ms[chosen]):
            label = f"{label} (median {_number(times.median())} ms)"
            ax.plot(times.index + 1, times, linestyle="", marker=style[0], color=style[1:], label=label)
    if steps.step_ms.max() > 20 * steps.step_ms.median():
        ax.set(yscale="log", ylabel="milliseconds, log scale")
        ax.yaxis.set(major_formatter=FuncFormatter(_number), minor_formatter=NullFormatter())
    else:
        ax.set_ylim(0, steps.step_ms.max() * 1.1)
    ax.xaxis.set_major_locator(_whole_ticks())
    return _legend(ax)


def plot_batching(engine: InferenceEngine, ax: Axes | None = None) -> Axes:
    """Decoding speed by the number of sequences in a step, from the median time of the trace's steps of that size."""
    steps = _steps(engine)
    steps = steps[(steps.prompt_tokens == 0) & (steps.new_tokens > 0)]
    if steps.empty:
        raise EngineError("The trace has no decoding steps. Generate two tokens or more first.")
    each = 1000 / steps.groupby("new_tokens").step_ms.median()
    ax = _frame(engine, ax, "Decoding speed by batch size", "sequences in the step", "tokens per second")
    ax.plot(each.index, each * each.index, "o-", color=BLUE, markersize=4, label="all together")
    ax.plot(each.index, each, "s--", color=ORANGE, markersize=4, label="each sequence")
    ax.set(xlim=(0, None), ylim=(0, (each * each.index).max() * 1.1))
    ax.xaxis.set_major_locator(FixedLocator(each.index) if len(each) <= 6 else _whole_ticks())
    return _legend(ax)


def plot_memory(engine: InferenceEngine, ax: Axes | None = None) -> Axes:
    """What the engine has set aside, by part."""
    memory = engine.memory()
    sizes = memory.to_frame().groupby("part").bytes.sum().sort_values()
    sizes, budget = sizes[sizes > 0], sum(device.budget_bytes or 0 for device in memory.devices)
    title = f"Memory set aside: {_size(memory.total_bytes)}" + f" of a budget of {_size(budget)}" * bool(budget)
    unit, name = (GIB, "GiB") if sizes.max() >= GIB else (2**20, "MiB")
    ax = _frame(engine, ax, title, name, "")
    ax.grid(False)
    bars = ax.barh([_PARTS.get(part, part) for part in sizes.index], sizes / unit, color=BLUE, height=0.6)
    ax.bar_label(bars, [_size(size) for size in sizes], padding=4)
    ax.margins(x=0.15)
    return ax


def plot_pool(engine: InferenceEngine, ax: Axes | None = None) -> Axes:
    """How full the pool of KV pages was at each step in the trace, with the watermarks if it came near them."""
    steps, memory = _steps(engine), engine.memory()
    pages = memory.devices[0].pages
    ax = _frame(engine, ax, f"KV pages in use, of {pages:,}", "step", "pages")
    edges = [step + 0.5 for step in range(len(steps) + 1)]
    ax.stairs(steps.occupancy * pages, edges, fill=True, color=BLUE, label="running sequences", zorder=1.1)
    ax.stairs(steps.filled * pages, edges, fill=True, color=PALE, label="kept for reuse")
    if near := steps.filled.max() > memory.low_watermark / 2:
        ax.axhline(memory.high_watermark * pages, color=ORANGE, label="high watermark", zorder=2)
        ax.axhline(memory.low_watermark * pages, color=ORANGE, linestyle="--", label="low watermark", zorder=2)
    ax.set(xlim=(edges[0], edges[-1]), ylim=(0, pages * (1.02 if near else steps.filled.max() * 1.1 or 1)))
    ax.xaxis.set_major_locator(_whole_ticks())
    ax.yaxis.set(major_locator=_whole_ticks(), major_formatter="{x:,.0f}")
    return _legend(ax)


def _steps(engine: InferenceEngine) -> Any:
    engine.memory()  # raises unless the engine is ready
    if (steps := engine.trace.to_frame()).empty:
        raise EngineError("The trace is empty, so there is nothing to plot. Generate something first.")
    return steps


def _frame(engine: InferenceEngine, ax: Axes | None, title: str, x: str, y: str) -> Axes:
    ax = ax or plt.subplots(figsize=(8, 3.6), layout="constrained")[1]
    ax.set_title(title, loc="left", fontweight="bold", pad=32)
    ax.annotate(
        _conditions(engine), (0, 1), (0, 5), xycoords="axes fraction", textcoords="offset points", va="bottom",
        fontsize="small", color=GREY, parse_math=False,
    )  # fmt: skip
    ax.set(xlabel=x, ylabel=y, axisbelow=True)
    ax.grid(axis="y", color="#e5e5e5")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _whole_ticks() -> MaxNLocator:
    return MaxNLocator(8, integer=True, steps=[1, 2, 5, 10])


def _legend(ax: Axes) -> Axes:
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=4, frameon=False)
    return ax


def _conditions(engine: InferenceEngine) -> str:
    status, folder = engine.status(), engine.folder
    model = Path(status.model).resolve().name if Path(status.model).is_dir() else status.model
    random = " (random weights)" if folder and (folder / MARKER).exists() else ""
    machine = status.device if status.device != "cpu" else f"{_processor()}, threads: {torch.get_num_threads()}"
    return f"{model}{random}, {status.dtype}, {status.kernels} ops\n{machine}"


def _processor() -> str:
    table = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", table.read_text()) if table.exists() else None
    return f"CPU ({named[1] if named else platform.processor() or platform.machine()})"


def _number(value: float, _position: object = None) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _size(size: float) -> str:
    unit, name = (GIB, "GiB") if size >= GIB else (2**20, "MiB")
    return f"{_number(size / unit)} {name}"
