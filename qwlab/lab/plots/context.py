"""Figures of a long-context profile."""

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from qwlab.errors import RequestError
from qwlab.lab.context import ContextProfile
from qwlab.lab.plots.canvas import BLUE, GREY, LAYERS, ORANGE, frame, legend, number


def plot_first_token(profile: ContextProfile, ax: Axes | None = None) -> Axes:
    """The wait for the first token by the prompt's length: cold, and with all but its end in the prefix cache."""
    if (rows := profile.to_frame()).empty:
        raise RequestError("This profile was stopped before its first length was done.")
    ax = frame(ax, profile.conditions, "Time to the first token", "prompt tokens, log scale", "seconds, log scale")
    for times, colour, label in ((rows.first_token_s, BLUE, "cold"), (rows.reused_first_token_s, ORANGE, "reused")):
        ax.loglog(rows.length, times, "o-", color=colour, label=label)
        for at in zip(rows.length, times, strict=True):
            text = f"{number(at[1])} s" if at[1] >= 1 else f"{number(1000 * at[1])} ms"
            ax.annotate(text, at, (0, 6), textcoords="offset points", ha="center", fontsize="small", color=colour)
    ax.set_xticks(rows.length, [f"{length:,}" for length in rows.length])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.yaxis.set(major_formatter=number, minor_formatter=lambda *_: "")
    ax.margins(0.07, 0.18)
    return legend(ax)


def plot_chunks(profile: ContextProfile, ax: Axes | None = None) -> Axes:
    """The cost of each chunk of the longest prompt by kind of layer, per token so that a short last chunk compares."""
    layers = profile.by_layer()
    ax = frame(ax, profile.conditions, "Reading the prompt, chunk by chunk", "position in the prompt", "", height=4)
    ax.set_ylabel("ms per 1,000 tokens")
    edges, below = np.append(0, layers.index), np.zeros(len(layers))
    for kind in (kind for kind in LAYERS if kind in layers):
        ax.stairs(below + layers[kind], edges, baseline=below, fill=True, color=LAYERS[kind], label=kind)
        below = below + layers[kind].to_numpy()
    chunks = pandas.DataFrame(profile.chunks).query("length == length.max()")
    whole = 1000 * chunks.ms / chunks.tokens
    ax.plot(chunks.context - chunks.tokens / 2, whole, "o", color="black", markersize=3, label="an ordinary step")
    ax.stairs(layers.limit, edges, baseline=None, color="black", linestyle="--", label="hardware's limit")
    ax.set(xlim=(0, edges[-1]), ylim=(0, None))
    ax.xaxis.set_major_formatter(number)
    ax.yaxis.set_major_formatter(number)
    return legend(ax, 5)


def plot_ops(profile: ContextProfile, ax: Axes | None = None) -> Axes:
    """Each op's time over the longest prompt, and what the hardware's limit would allow."""
    ops = profile.by_op().iloc[::-1]
    title = f"Time by op over {profile.ops[-1]['context']:,} tokens"
    ax = frame(ax, profile.conditions, title, "milliseconds", "", height=2 + 0.28 * len(ops))
    ax.grid(False)
    places, kinds = np.arange(len(ops)), ops.index.get_level_values("layer")
    for kind in (kind for kind in reversed(LAYERS) if kind in kinds):
        mine = ops[kinds == kind]
        ax.barh(places[kinds == kind], mine.ms, 0.65, color=LAYERS[kind], label=kind)
    ax.plot(ops.limit_ms, places, "|", color="black", markersize=14, markeredgewidth=1.5, label="hardware's limit")
    for place, (ms, limit_ms, share) in enumerate(zip(ops.ms, ops.limit_ms, ops["% of limit"], strict=True)):
        note, at = f"{number(ms)} ms, {share:.0f}% of the limit's speed", (max(ms, limit_ms), place)
        ax.annotate(note, at, (5, 0), textcoords="offset points", va="center", fontsize="small", color=GREY)
    ax.set_yticks(places, [op if op == layer else f"{layer}: {op}" for layer, op in ops.index], parse_math=False)
    ax.set(xlim=(0, ops.ms.max() * 1.6), ylim=(-0.6, len(ops) - 0.4))
    ax.xaxis.set_major_formatter(number)
    return legend(ax, 5)
