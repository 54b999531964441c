"""Figures of speed: steps, batches, replies and the benchmark."""

from collections.abc import Mapping, Sequence

import pandas
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, NullFormatter

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.errors import EngineError
from qwlab.lab.bench import Benchmark
from qwlab.lab.frames import replies_frame
from qwlab.lab.plots.canvas import AMBER, BLUE, GREY, ORANGE, frame, legend, number, whole_ticks
from qwlab.lab.stored import Conditions
from qwlab.lab.studies import BatchStudy
from qwlab.lab.watermarks import Recording

RATES = ("tokens_per_s", "decode_tokens_per_s", "served_tokens_per_s")  # a benchmark's row has one of these


def plot_latency(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """The time of each step in the trace, with steps that read a prompt set apart from those that only decode."""
    recording = Recording.of(source)
    steps = recording.some_steps()
    ax = frame(ax, recording.conditions, "Time of each step", "step", "milliseconds")
    reading = steps.prompt_tokens > 0
    for chosen, label, marker, colour in (
        (reading, "reads a prompt", "D", ORANGE),
        (~reading, "only decodes", "o", BLUE),
    ):
        if len(times := steps.step_ms[chosen]):
            label = f"{label} (median {number(times.median())} ms)"
            ax.plot(times.index + 1, times, marker, color=colour, label=label, markersize=4 if len(times) < 150 else 2)
    if steps.step_ms.max() > 20 * steps.step_ms.median():
        ax.set(yscale="log", ylabel="milliseconds, log scale")
        ax.yaxis.set(major_formatter=number, minor_formatter=NullFormatter())
    else:
        ax.set_ylim(0, steps.step_ms.max() * 1.1)
    ax.xaxis.set_major_locator(whole_ticks())
    return legend(ax)


def plot_batching(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """Decoding speed by the number of sequences in a step, from the median time of the trace's steps of that size."""
    recording = Recording.of(source)
    steps = decoding_steps(recording)
    each = (1000 * steps.new_tokens / steps.rows / steps.step_ms).groupby(steps.rows).median()
    ax = frame(ax, recording.conditions, "Decoding speed by batch size", "sequences in the step", "tokens per second")
    ax.plot(each.index, each * each.index, "o-", color=BLUE, markersize=4, label="all together")
    ax.plot(each.index, each, "s--", color=ORANGE, markersize=4, label="each sequence")
    ax.set(xlim=(0, None), ylim=(0, (each * each.index).max() * 1.1))
    ax.xaxis.set_major_locator(FixedLocator(each.index) if len(each) <= 6 else whole_ticks())
    ax.yaxis.set_major_formatter(number)
    return legend(ax)


def plot_gaps(study: BatchStudy, ax: Axes | None = None) -> Axes:
    """What a larger batch gains in throughput, against what it costs each reader in waiting."""
    rows = study.to_frame().dropna(subset="tokens_per_s")
    ax = frame(
        ax, study.conditions, "Throughput against waiting", "tokens per second, all together", "ms between tokens"
    )
    ax.plot(rows.tokens_per_s, rows.median_gap_ms, "o-", color=BLUE, label="median")
    ax.plot(rows.tokens_per_s, rows.p99_gap_ms, "s--", color=ORANGE, markersize=4, label="99th percentile")
    for row in rows.itertuples():
        at = row.tokens_per_s, row.median_gap_ms
        ax.annotate(row.run, at, (5, -5), textcoords="offset points", va="top", fontsize="small")
    ax.set(xlim=(0, rows.tokens_per_s.max() * 1.15), ylim=(0, rows.p99_gap_ms.max() * 1.1))
    ax.xaxis.set_major_formatter(number)
    return legend(ax)


def plot_replies(
    engine: InferenceEngine, replies: Sequence[Completion] | Mapping[str, Completion], ax: Axes | None = None
) -> Axes:
    """Where each reply's time went. A mapping gives them names."""
    rows = replies_frame(replies).iloc[::-1]
    first = rows.first_token_s.fillna(rows.total_s)
    ax = frame(ax, Conditions.of(engine), "Time of each reply", "seconds", "", height=2.4 + 0.17 * min(len(rows), 30))
    ax.grid(False)
    for label, colour, start, end in (
        ("queued", GREY, 0, rows.queued_s),
        ("reading the prompt", AMBER, rows.queued_s, first),
        ("decoding", BLUE, first, rows.total_s),
    ):
        bars = ax.barh(range(len(rows)), end - start, 0.6, start, color=colour, label=label)
    if not isinstance(replies, Mapping):
        ax.set_ylabel("reply")
    if len(rows) <= 30 and rows.cached_tokens.any():
        notes = [f"{row.cached_tokens:,} of {row.prompt_tokens:,} cached" for row in rows.itertuples()]
        ax.bar_label(bars, notes, padding=4, fontsize="small")
    every = -(-len(rows) // 30)
    ax.set_yticks(range(0, len(rows), every), [f"{name!s:.40}" for name in rows.index[::every]], parse_math=False)
    ax.set(xlim=(0, rows.total_s.max() * (1.35 if len(ax.texts) > 1 else 1.02) or 1), ylim=(-0.6, len(rows) - 0.4))
    return legend(ax)


def plot_bench(benchmark: Benchmark, ax: Axes | None = None) -> Axes:
    """Each case's speed, with its time to the first token if it has one."""
    rows, source = benchmark.rows[::-1], benchmark.conditions
    ax = frame(ax, source, "Decoding speed", "tokens per second, all together", "", height=1.8 + 0.3 * len(rows))
    ax.grid(False)
    rates = [next(row[name] for name in RATES if name in row) for row in rows]
    names = [", ".join(row[part] for part in ("case", "engine") if part in row) for row in rows]
    bars = ax.barh(range(len(rows)), rates, 0.6, color=BLUE, tick_label=names)
    waits = [f", first after {number(row['first_token_ms'])} ms" if "first_token_ms" in row else "" for row in rows]
    ax.bar_label(
        bars, [number(rate) + wait for rate, wait in zip(rates, waits, strict=True)], padding=4, fontsize="small"
    )
    ax.set_xlim(0, max(rates) * 1.4)
    ax.xaxis.set_major_formatter(number)
    return ax


def decoding_steps(recording: Recording) -> pandas.DataFrame:
    steps = recording.some_steps().query("prompt_tokens == 0 and new_tokens > 0").reset_index()
    if steps.empty:
        raise EngineError("The trace has no decoding steps. Generate two tokens or more first.")
    return steps
