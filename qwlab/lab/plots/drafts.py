"""Figures of speculation: which drafts were kept, when the engine backed off, and what a round would buy."""

import numpy as np
from matplotlib.axes import Axes

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.bench import Benchmark
from qwlab.lab.drafting import DraftStudy
from qwlab.lab.plots.canvas import AMBER, BLUE, GREY, frame, legend, number, series, whole_ticks
from qwlab.lab.plots.speed import decoding_steps
from qwlab.lab.watermarks import Recording
from qwlab.step import ROUND


def plot_acceptance(study: DraftStudy, ax: Axes | None = None) -> Axes:
    """The share of rounds that kept each draft. A draft counts only if those before it were kept too."""
    ax = frame(ax, study.conditions, "Drafts accepted, by place in the round", "draft", "share of rounds", height=4)
    places = range(1, ROUND)
    for run in study.runs:
        if run["rounds"]:
            label = f"{run['drafts']}, {run['sampling']}: {run['tokens_a_round']:.2f} tokens a round"
            style = series(1 if run["drafts"] == "ngram" else 0)
            style["linestyle"] = "-" if run["sampling"] == "greedy" else "--"
            ax.plot(places, [run[f"draft_{place}"] for place in places], label=label, **style)
    ax.set(xticks=places, xlim=(0.8, ROUND - 0.8), ylim=(0, 1))
    ax.yaxis.set_major_formatter("{x:.0%}")
    return legend(ax, 2) if ax.lines else ax


def plot_rounds(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """The tokens that each decoding step of the trace made for a sequence, with and without drafts."""
    recording = Recording.of(source)
    steps = decoding_steps(recording)
    title = f"{steps.new_tokens.sum():,} tokens from {len(steps):,} steps"
    ax = frame(ax, recording.conditions, title, "decoding step", "tokens for each sequence")
    for name, colour, which in (("rounds", BLUE, steps.drafts > 0), ("plain steps", AMBER, steps.drafts == 0)):
        if len(chosen := steps[which]):
            label = f"{name} ({len(chosen):,})"
            ax.bar(chosen.index + 1, chosen.new_tokens / chosen.rows, 0.8, color=colour, label=label)
    ax.set(xlim=(0, len(steps) + 1), ylim=(0, ROUND + 0.1), yticks=range(ROUND + 1))
    ax.xaxis.set_major_locator(whole_ticks())
    return legend(ax)


def plot_payoff(benchmark: Benchmark, case: str = "1x1024+256", ax: Axes | None = None) -> Axes:
    """The speed that a round's measured time would give, for any number of tokens that it is assumed to yield."""
    rows = {row["case"]: row for row in benchmark.rows}
    rounds, plain = (rows.get(f"{case}, {how} drafting") for how in ("always", "never"))
    if not (rounds and plain):
        raise ConfigError(f"The benchmark needs the rows '{case}, always drafting' and '{case}, never drafting'.")
    title = "What a round would buy, at an assumed acceptance"
    ax = frame(ax, benchmark.conditions, title, "tokens a round", "tokens per second", height=4.2)
    round_ms, level, tokens = rounds["round_ms"], plain["decode_tokens_per_s"], np.array([1, ROUND])
    ax.plot(
        tokens, tokens * 1000 / round_ms, "--", color=BLUE, label=f"assumed: rounds that still take {round_ms:.2f} ms"
    )
    label = f"measured: {rounds['tokens_a_round']:.2f} tokens a round, {number(rounds['decode_tokens_per_s'])} tokens/s"
    ax.plot(rounds["tokens_a_round"], rounds["decode_tokens_per_s"], "o", color=BLUE, label=label)
    ax.axhline(level, color=AMBER, label=f"measured: no drafts, {number(level)} tokens/s")
    even = level * round_ms / 1000
    ax.axvline(even, color=GREY, linestyle=":", label=f"break-even: {even:.2f} tokens a round")
    ax.set_ylim(0, None)
    ax.yaxis.set_major_formatter(number)
    return legend(ax, 2)
