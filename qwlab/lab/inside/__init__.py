"""Experiments with probes and edits."""

from qwlab.lab.inside.experts import ExpertStudy, compare_experts, expert_use
from qwlab.lab.inside.patching import Patching, sweep_patching
from qwlab.lab.inside.steering import Directions, Sweep, find_directions, sweep_steering

__all__ = [
    "Directions",
    "ExpertStudy",
    "Patching",
    "Sweep",
    "compare_experts",
    "expert_use",
    "find_directions",
    "sweep_patching",
    "sweep_steering",
]
