"""Figures of what a model says, and of how far two ways of computing it agree."""

import numpy as np
from matplotlib.axes import Axes

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.lab.check import Check
from qwlab.lab.frames import tokens_frame
from qwlab.lab.plots.canvas import BLUE, ORANGE, draw_differences, frame, legend, series, token_label, whole_ticks
from qwlab.lab.stored import Conditions
from qwlab.lab.studies import BatchStudy, Recall
from qwlab.lab.thinking import ThinkingStudy
from qwlab.lab.twins import Twins

LABELLED_TOKENS = 48


def plot_tokens(engine: InferenceEngine, reply: Completion, ax: Axes | None = None) -> Axes:
    """The probability of each token of a reply that was asked for with `logprobs`."""
    tokens = tokens_frame(engine, reply)
    ax = frame(ax, Conditions.of(engine), "Probability of each token", "token of the reply", "probability")
    ax.bar(tokens.index, tokens.probability, 0.8 if len(tokens) < 200 else 1, color=BLUE)
    if len(tokens) <= LABELLED_TOKENS:
        labels = [token_label(text, 14) for text in tokens.text]
        ax.set_xticks(tokens.index, labels, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        ax.tick_params(axis="x", labelsize="small")
        ax.set_xlabel("")
    ax.set(xlim=(-0.7, len(tokens) - 0.3), ylim=(0, 1))
    return ax


def plot_recall(recall: Recall, ax: Axes | None = None) -> Axes:
    """The right answer's log-probability by where the fact was planted, for each length."""
    ax = frame(ax, recall.conditions, "Finding a planted fact", "depth of the fact in the text", "")
    for index, (length, rows) in enumerate(recall.to_frame().groupby("length")):
        ax.plot(rows.depth, rows.logprob, label=f"{length:,} tokens", **series(index))
    ax.axhline(recall.control, color="black", linestyle="--", linewidth=1, label="with no fact")
    ax.set(ylabel="log-probability of the answer", ylim=(None, -0.04 * ax.get_ylim()[0]))
    ax.xaxis.set_major_formatter("{x:.0%}")
    return legend(ax, 5)


def plot_drift(study: BatchStudy, ax: Axes | None = None) -> Axes:
    """How far each run's log-probabilities are from those of the run alone, up to its first changed token."""
    ax = frame(ax, study.conditions, "Does company change the answer?", "token of the reply", "", height=4)
    lines = [
        (run["run"], [row["difference"] for row in study.drift if row["run"] == run["run"]], run["first_changed"])
        for run in study.runs[1:]
    ]
    draw_differences(ax, lines)
    return legend(ax, 2)


def plot_thinking(study: ThinkingStudy, ax: Axes | None = None) -> Axes:
    """Accuracy against the thinking that each budget led to, and the share of replies that it cut off."""
    rows, x = study.to_frame(), "thinking tokens, the mean for each budget"
    ax = frame(ax, study.conditions, "What thinking buys", x, "share of questions", height=4)
    spent = rows.thinking_tokens
    ax.plot(spent, rows.accuracy, label="right, with a 95% interval", **series(0))
    ax.vlines(spent, rows.low, rows.high, color=BLUE, linewidth=1)
    ax.plot(spent, rows.cut_off, linestyle="--", label="cut off by the budget", **series(1))
    ax.set_xscale("symlog", linthresh=32, linscale=0.3)
    ax.set_xticks([0, *(4**n for n in range(2, 10) if 4**n < 4 * spent.max())])
    ax.set(xlim=(-4, 1.3 * spent.max() + 4), ylim=(0, 1))
    ax.minorticks_off()
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_formatter("{x:.0%}")
    return legend(ax)


def plot_check(engine: InferenceEngine, check: Check, ax: Axes | None = None) -> Axes:
    """Each layer's error against plain torch, from `run_check`."""
    layers = check.layers.to_frame()
    ax = frame(ax, Conditions.of(engine), "Error of each layer against plain torch", "block", "relative error")
    for index, phase in enumerate(layers.columns[2:]):
        ax.plot(layers.index / 2, layers[phase], linestyle="", label=phase, **series(index))
    ax.margins(0.08, 0.15)
    ax.set_ylim(0, None)
    ax.xaxis.set_major_locator(whole_ticks())
    if len(layers) <= 8:
        ax.set_xticks(layers.index / 2, [f"{index // 2}: {kind}" for index, kind in enumerate(layers.kind)])
    ax.yaxis.set_major_formatter("{x:g}")
    return legend(ax)


def plot_twins(twins: Twins, ax: Axes | None = None) -> Axes:
    """How far the log-probabilities move when one op is swapped for its kernel."""
    rows = twins.to_frame().iloc[::-1]
    title, x = "One kernel in place of its twin", "largest difference in log-probability"
    ax = frame(ax, twins.conditions, title, x, "", height=1.6 + 0.3 * len(rows))
    ax.grid(False)
    bars = ax.barh(rows.op, rows.difference, 0.6, color=np.where(rows.op == "all", ORANGE, BLUE))
    ax.bar_label(bars, [f"{value:.2g}" for value in rows.difference], padding=4)
    ax.set_xlim(0, rows.difference.max() * 1.15 or 1)
    ax.xaxis.set_major_formatter("{x:g}")
    return ax
