"""Figures of memory: how it divides, how full the pool was, and the plan against what was measured."""

import numpy as np
from matplotlib.axes import Axes

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import EngineError
from qwlab.lab.plots.canvas import BLUE, GREY, ORANGE, PALE, frame, legend, memory_parts, size, unit, whole_ticks
from qwlab.lab.watermarks import Footprint, Recording
from qwlab.memory import MemoryPlan

_MARKS = {"preempt": ("preemption", "v", "black", 1.07), "evict": ("state evicted", "|", GREY, 1.13)}


def plot_memory(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """What the engine has set aside, by part."""
    recording = Recording.of(source)
    return _parts(ax, recording.conditions, "Memory set aside", recording.parts, recording.budget_bytes)


def plot_plan(plan: MemoryPlan, model: str, ax: Axes | None = None) -> Axes:
    """What `qwlab.plan` foresees for the model of this name, by part."""
    source = f"{model}, up to {plan.max_sequence_length:,} tokens, {plan.seats} at a time\nComputed, on no device"
    return _parts(ax, source, "Fits" if plan.fits else "Does not fit", plan.parts, plan.budget_bytes)


def _parts(ax: Axes | None, source: object, verdict: str, parts: dict[str, int], budget: int | None) -> Axes:
    labels, colours, sizes = zip(*sorted(memory_parts(parts), key=lambda part: part[2]), strict=True)
    title = f"{verdict}: {size(sum(sizes))}" + (f" of a budget of {size(budget)}" if budget else "")
    scale, name = unit(max(sizes))
    ax = frame(ax, source, title, name, "", height=1.5 + 0.3 * len(sizes))
    ax.grid(False)
    ax.bar_label(ax.barh(labels, np.divide(sizes, scale), 0.6, color=colours), map(size, sizes), padding=4)  # type: ignore[arg-type]
    ax.margins(x=0.15)
    return ax


def plot_pool(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """How full the pool of KV pages was, with the watermarks if it came near them. Idle time is left out."""
    recording = Recording.of(source)
    steps, pages = recording.some_steps(), recording.pages
    ax = frame(ax, recording.conditions, f"KV pages in use, of {pages:,}", "seconds of work", "pages", height=4)
    edges = np.append(0, steps.step_ms.cumsum() / 1000)
    ax.stairs(steps.occupancy * pages, edges, fill=True, color=BLUE, label="running sequences", zorder=1.1)
    ax.stairs(steps.filled * pages, edges, fill=True, color=PALE, label="kept for reuse")
    top = pages * steps.filled.max() or 1
    if steps.filled.max() > recording.low_watermark / 2:
        top = pages
        for name, mark, style in (("high", recording.high_watermark, "-"), ("low", recording.low_watermark, "--")):
            ax.axhline(mark * pages, color=ORANGE, linestyle=style, label=f"{name} watermark, {mark:.0%}", zorder=2)
    for kind, (label, marker, colour, height) in _MARKS.items():
        if times := [event["time_s"] for event in recording.events if event["kind"] == kind]:
            at = edges[steps.time_s.searchsorted(times)]
            ax.plot(at, [height * top] * len(at), marker, color=colour, label=f"{label} ({len(at):,})", clip_on=False)
    ax.set(xlim=(0, edges[-1]), ylim=(0, top * (1.18 if recording.events else 1.05)))
    ax.set_yticks([tick for tick in whole_ticks().tick_values(0, top) if tick <= top])
    ax.yaxis.set_major_formatter("{x:,.0f}")
    return legend(ax, 3)


def plot_expert_cache(source: InferenceEngine | Recording, ax: Axes | None = None) -> Axes:
    """While experts are offloaded: the share of each step's experts that were in their cache already."""
    recording = Recording.of(source)
    steps = recording.some_steps()
    if "experts_wanted" not in steps or not steps.experts_wanted.any():
        raise EngineError(
            "No expert was offloaded in this trace. Set EXPERT_OFFLOAD=on, with a model that has experts."
        )
    ax = frame(ax, recording.conditions, "The expert cache's hit rate", "step", "found in the cache")
    hits, reads = (1 - steps.experts_fetched / steps.experts_wanted).clip(lower=0), steps.prompt_tokens > 0
    so_far = (1 - steps.experts_fetched.cumsum() / steps.experts_wanted.cumsum()).clip(lower=0)
    ax.plot(hits[reads], "s", color=ORANGE, label="a step that reads a prompt", clip_on=False)
    ax.plot(hits[~reads], ".", color=PALE, label="a decoding step", clip_on=False)
    ax.plot(so_far, color=BLUE, label=f"all so far: {so_far.iloc[-1]:.0%}")
    ax.set_ylim(0, 1)
    ax.xaxis.set_major_locator(whole_ticks())
    ax.yaxis.set_major_formatter("{x:.0%}")
    return legend(ax)


def plot_footprint(footprint: Footprint, ax: Axes | None = None) -> Axes:
    """The plan, by part, beside what was measured at each stage."""
    stages, planned = footprint.to_frame(), sum(footprint.planned.values())
    top = max(planned, stages.bytes.max(), footprint.budget_bytes or 0)
    scale, name = unit(top)
    ax = frame(ax, footprint.conditions, "Memory: the plan against what was measured", "", name, height=4.2)
    below = 0.0
    for label, colour, part in memory_parts(footprint.planned):
        bars = ax.bar(0, part / scale, 0.6, below, color=colour, label=label)
        below += part / scale
    ax.bar_label(bars, [size(planned)], padding=2)
    bars = ax.bar(stages.index + 1, stages.bytes / scale, 0.6, color="#bbbbbb", label=footprint.measure)
    ax.bar_label(bars, [size(held) for held in stages.bytes], padding=2)
    if footprint.budget_bytes:
        ax.axhline(footprint.budget_bytes / scale, color="black", linestyle="--", linewidth=1, label="budget")
    names = ["planned", *("\n".join(stage.rsplit(" ", 1)) for stage in stages.stage)]
    ax.set_xticks(range(len(names)), names, parse_math=False)
    ax.set_ylim(0, top / scale * 1.1)
    return legend(ax)
