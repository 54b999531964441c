"""Figures of probes' readings, and of the experiments made with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap, LogNorm, PowerNorm

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import RequestError
from qwlab.lab.describe import token_text
from qwlab.lab.inside import Directions, ExpertStudy, Patching, Sweep, expert_use
from qwlab.lab.plots.canvas import BLUE, GREY, LAYERS, ORANGE, frame, legend, number, series, token_label, whole_ticks
from qwlab.lab.stored import Conditions
from qwlab.probes import Reading
from qwlab.step import Image

LARGEST = {
    "logits": ("The model's logits", "largest logit"),
    "router": ("The routers' logits", "largest logit"),
    "features": ("The strongest feature", "activation"),
}
SIZES = {
    "hidden": "the hidden state",
    "state": "the recurrent state",
    "recurrent": "the recurrent state",
    "mixer": "what the mixer adds",
    "ffn": "what the feed-forward adds",
    "heads": "the heads' output",
}
LABELLED_POSITIONS = 16
ROW_INCHES = 0.17  # of a layer whose cells have labels


def _map(ax: Axes, table: np.ndarray, columns: Sequence[int], rows: Sequence[int], label: str, **style: Any) -> Axes:
    """`table` is [rows, columns]."""
    blend = "nearest" if max(table.shape) <= 300 else "antialiased"  # beyond that, a pixel covers several cells
    style = {"cmap": "Blues", "interpolation": blend} | style
    image = ax.imshow(table, aspect="auto", origin="lower", **style)
    bar = ax.figure.colorbar(image, ax=ax, label=label, format=lambda value, _: number(value), pad=0.02)  # type: ignore[arg-type]
    bar.ax.yaxis.set_minor_formatter("")
    ax.grid(False)
    for axis, labels in ((ax.xaxis, columns), (ax.yaxis, rows)):
        places = range(0, len(labels), -(-len(labels) // 10))
        axis.set_ticks(places, [f"{labels[place]:,}" for place in places])
    return ax


def plot_reading(engine: InferenceEngine, reading: Reading, ax: Axes | None = None) -> Axes:
    """A map of one of `Completion.probes`. Heads are averaged."""
    if not isinstance(reading, Reading) or not reading.positions:
        raise RequestError('Give a reading that has positions, such as reply.probes["routing"].')
    values, source, layers = reading.values, Conditions.of(engine), reading.layers
    if reading.kind == "routing":
        use = 100 * expert_use(reading, engine.model.spec.experts.count)
        ax = frame(ax, source, "How often each expert is picked", "expert", "layer")
        return _map(ax, use, range(use.shape[1]), layers, "% of tokens", vmin=0)
    if reading.edges:
        ax = frame(ax, source, "Where attention goes", "first position of the bin; the last is the rest", "position")
        label = "mass, mean of layers and heads"
        return _map(ax, values.mean((1, 2)), reading.edges, reading.positions, label, norm=PowerNorm(0.5, 0))
    style: dict[str, Any] = {"vmin": 0, "vmax": 1}
    if reading.kind == "lens":
        title, label, table = "The logit lens", "probability of the likeliest token", np.exp(values[..., 0])
    elif reading.kind == "decay":
        title, label, table = "What the delta net keeps of its state", "decay, mean of heads", values.mean(-1)
        style = {}
    elif reading.kind in LARGEST:
        title, label, table, style = *LARGEST[reading.kind], values.max(-1), {}
    else:
        title, label = f"Size of {SIZES[reading.kind]}", "norm"
        table = np.linalg.norm(values.reshape(*values.shape[:2], -1), axis=-1)
        style = {"norm": LogNorm()} if table.max() > 100 * table.min() > 0 else {"vmin": 0}
    labelled = reading.kind == "lens" and len(table) <= LABELLED_POSITIONS
    height = max(3.6, 1.4 + ROW_INCHES * len(layers)) if labelled else 3.6
    ax = frame(ax, source, title, "position", "layer", height=height)
    _map(ax, table.T, reading.positions, layers, label, **style)
    if len(table) > LABELLED_POSITIONS:
        return ax

    def text(token: int) -> str:
        return token_label(token_text(engine, token), 80 // len(table))

    ax.set_xticks(range(len(table)), list(map(text, reading.tokens)), parse_math=False, fontsize="small")
    ax.set_xlabel("token read")
    if labelled and reading.ids is not None:
        points = min(8.3, 0.85 * 72 * ax.bbox.height / ax.figure.dpi / len(layers))  # the caller's Axes may be low
        for at, token in np.ndenumerate(reading.ids[..., 0]):
            colour = "white" if table[at] > 0.55 else "black"
            ax.annotate(text(int(token)), at, ha="center", va="center", color=colour, size=points, parse_math=False)  # type: ignore[arg-type]
    return ax


def plot_picture(engine: InferenceEngine, reading: Reading, image: Image, ax: Axes | None = None) -> Axes:
    """Attention over an image, from a probe with `bins=image.span`. Positions, layers and heads are averaged."""
    if not (isinstance(reading, Reading) and reading.positions and reading.edges == [*image.span, image.end]):
        raise RequestError('Give a reading that has positions, from Probe("attention", bins=image.span).')
    mass = 100 * reading.values.mean((0, 1, 2))[:-1].reshape(image.rows, image.columns)
    who = f"{len(reading.tokens):,} tokens"
    if len(reading.tokens) == 1:
        who = token_label(token_text(engine, reading.tokens[0]), 24)
    title = f"Attention from {who}: {mass.sum():.3g}% is on the picture"
    ax, extent = frame(ax, Conditions.of(engine), title, "", "", height=5), (0, image.columns, image.rows, 0)
    ax.imshow(image.pixels, extent=extent)
    tint = LinearSegmentedColormap.from_list("tint", ["#ff2d9500", "#ff2d95dd"])  # clear where there is none
    shades = ax.imshow(mass, extent=extent, cmap=tint, vmin=0, interpolation="nearest")
    ax.figure.colorbar(shades, ax.inset_axes((1.02, 0, 0.03, 1)), label="% of attention, mean of layers and heads")
    ax.set_axis_off()
    return ax


def plot_experts(study: ExpertStudy, ax: Axes | None = None) -> Axes:
    """How much more often the target text picks each expert than the other texts do."""
    table = 100 * pandas.DataFrame(study.use).pivot(index="layer", columns="expert", values="excess")
    ax = frame(ax, study.conditions, f"Experts that {study.target} favours", "expert", "layer")
    label = "% of its tokens, less % of the others'"
    return _map(ax, table.to_numpy(), list(table), list(table.index), label, cmap="RdBu_r", norm=CenteredNorm())


def plot_masking(study: ExpertStudy, ax: Axes | None = None) -> Axes:
    """Each text's rise in loss without the target's favoured experts, and without as many chosen at random."""
    title = f"Without the experts that {study.target} favours"
    ax = frame(ax, study.conditions, title, "experts masked in each layer", "rise in loss, nats a token", height=4)
    texts = study.to_frame().groupby("text", sort=False)
    for index, (name, rows) in enumerate(texts):
        for choice, line, label in (("favoured", "-", f"{name}"), ("random", ":", "at random")):
            mine = rows[rows.choice == choice]
            ax.plot(mine.masked, mine.loss - mine.loss.iloc[0], linestyle=line, label=label, **series(index))
    ax.xaxis.set_major_locator(whole_ticks())
    return legend(ax, min(len(texts), 5))


def plot_directions(directions: Directions, ax: Axes | None = None) -> Axes:
    """Each layer's accuracy on held-out prompts."""
    rows = directions.to_frame()
    ax = frame(ax, directions.conditions, "Telling the two groups apart", "layer", "held-out accuracy")
    ax.plot(rows.layer, rows.accuracy, color=GREY, linewidth=1)
    for kind, mine in rows.groupby("kind"):
        ax.plot(mine.layer, mine.accuracy, "o", color=LAYERS[str(kind)], label=kind, clip_on=False)
    ax.axhline(0.5, color="black", linestyle="--", linewidth=1, label="chance")
    ax.set_ylim(min(0.4, rows.accuracy.min()), 1)
    ax.xaxis.set_major_locator(whole_ticks())
    ax.yaxis.set_major_formatter("{x:.0%}")
    return legend(ax)


def plot_sweep(sweep: Sweep, ax: Axes | None = None, *, names: tuple[str, str] | None = None) -> Axes:
    """The steered replies' effect and perplexity by strength. `names` are the positive and the negative prompts'."""
    rows, title = sweep.to_frame(), f"Steering after layer {sweep.layer}"
    positive, negative = names or ("the positive prompts", "the negative prompts")
    ax = frame(ax, sweep.conditions, title, "strength", "", height=4.2)
    right = ax.twinx()
    right.spines["top"].set_visible(False)
    for side, name, colour in ((ax, "effect", BLUE), (right, "perplexity", ORANGE)):
        side.plot(rows.strength, rows[name], ".", color=colour, alpha=0.35)
        side.plot(rows.groupby("strength")[name].median(), "o-", color=colour)
        side.set_ylabel(name, color=colour)
        ax.plot([], [], "o-", color=colour, label=f"median {name}")
    ax.plot([], [], ".", color=GREY, label="one reply")
    for level, name, line in ((1, positive, "--"), (0, negative, ":")):
        ax.axhline(level, color=BLUE, linestyle=line, linewidth=1, label=f"effect {level}: like {name}")
    right.set_ylim(0, None)
    return legend(ax, 2 if names is None else 3)


def plot_patching(sweep: Patching, ax: Axes | None = None) -> Axes:
    """How much of the clean answer each patch brings back. Layers with fewer heads leave the rest blank."""
    rows, across = sweep.to_frame(), sweep.over.removesuffix("s")
    table = rows.pivot(index="layer", columns=across, values="recovered")
    title = f"Patching {sweep.part}: {sweep.answer!a} against {sweep.foil!a}"
    ax = frame(ax, sweep.conditions, title, across, "layer", height=4.4)
    style = {"cmap": "RdBu", "norm": CenteredNorm(halfrange=max(rows.recovered.abs().max(), 0.01))}
    _map(ax, table.to_numpy(), list(table), list(table.index), "recovered: 0 is corrupted, 1 is clean", **style)
    if across == "position" and len(table.columns) <= 2 * LABELLED_POSITIONS:
        words = [token_label(word, 12) for word in rows.groupby("position").token.first()]
        ax.set_xticks(range(len(words)), words, parse_math=False, fontsize="small", rotation=90 * (len(words) > 10))
        ax.set_xlabel("token of the clean prompt")
    return ax
