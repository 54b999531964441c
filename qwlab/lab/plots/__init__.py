"""A figure for each result. Each takes and returns an Axes, and names the model and the machine."""

# ruff: noqa: F401

from qwlab.lab.plots.accuracy import plot_check, plot_drift, plot_recall, plot_thinking, plot_tokens, plot_twins
from qwlab.lab.plots.context import plot_chunks, plot_first_token, plot_ops
from qwlab.lab.plots.drafts import plot_acceptance, plot_payoff, plot_rounds
from qwlab.lab.plots.inside import (
    plot_directions,
    plot_experts,
    plot_masking,
    plot_patching,
    plot_picture,
    plot_reading,
    plot_sweep,
)
from qwlab.lab.plots.memory import plot_expert_cache, plot_footprint, plot_memory, plot_plan, plot_pool
from qwlab.lab.plots.ranks import plot_agreement, plot_ranks
from qwlab.lab.plots.speed import plot_batching, plot_bench, plot_gaps, plot_latency, plot_replies

__all__ = [name for name in dir() if name.startswith("plot_")]
