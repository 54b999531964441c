"""Figures of several ranks: what each holds, and how far they agree with another engine."""

from matplotlib.axes import Axes

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.describe import count
from qwlab.lab.plots.canvas import draw_differences, frame, legend, memory_parts, size, unit
from qwlab.lab.ranks import Agreement
from qwlab.lab.stored import Conditions


def plot_ranks(engine: InferenceEngine, ax: Axes | None = None) -> Axes:
    """What each rank has set aside, by part."""
    devices = engine.memory().devices
    budget, most = devices[0].budget_bytes, max(device.total_bytes for device in devices)
    scale, name = unit(most)
    title = "Memory set aside by each rank" + (f", of a budget of {size(budget)}" if budget else "")
    ax = frame(ax, Conditions.of(engine), title, name, "", height=2.3 + 0.35 * len(devices))
    ax.grid(False)
    for rank, device in enumerate(devices):
        left = 0.0
        for part, colour, held in memory_parts(device.parts):
            bar = ax.barh(rank, held / scale, 0.6, left, color=colour, label="" if rank else part)
            left += held / scale
        ax.bar_label(bar, [size(device.total_bytes)], padding=4)
    ax.set_yticks(range(len(devices)), [f"rank {rank}" for rank in range(len(devices))])
    ax.set(xlim=(0, 1.15 * most / scale), ylim=(len(devices) - 0.5, -0.5))
    return legend(ax, 5 if len(memory_parts(devices[0].parts)) <= 5 else 4)


def plot_agreement(agreement: Agreement, ax: Axes | None = None) -> Axes:
    """How far the two engines' log-probabilities are apart. A cross marks the first token on which they differ."""
    title = f"Agreement with {count(agreement.other_ranks, 'rank')}"
    ax = frame(ax, agreement.conditions, title, "token of the reply", "", height=4)
    replies = enumerate(agreement.replies, 1)
    draw_differences(ax, [(f"prompt {n}", reply["differences"], reply["first_changed"]) for n, reply in replies])
    return legend(ax, 3)
