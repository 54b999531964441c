"""The delta rule for a large batch, which would spend half of its time writing states back.

A decode step leaves the state as it is, and notes its update: the key, the written value and the log of the decay.
The true state is the stored one with the noted updates applied in order. A flush stores that.
"""

import torch
from torch import Tensor

from qwlab.ops.delta import rule_inputs, split_inputs, with_history
from qwlab.ops.norm import gated_norm
from qwlab.ops.types import Batch, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import CONV_WIDTH, DeltaSpec


def true_state(state: Tensor, updates: Tensor, spec: DeltaSpec) -> Tensor:
    """From state [..., value heads, value dim, key dim] and updates [..., count, DeltaSpec.update_parts]."""
    for update in updates.unbind(-2):
        k, written, g, _ = update.split(spec.update_parts, -1)
        k = k.unflatten(-1, (spec.key_heads, 1, -1)).repeat_interleave(spec.value_heads // spec.key_heads, -3)
        state = state * g.exp()[..., None, None] + written.unflatten(-1, (spec.value_heads, -1, 1)) * k
    return state


def delta_defer(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    """As `delta_step`. Each row's update goes after the `batch.deferred` that its seat has already."""
    assert slots.updates is not None and batch.deferred is not None
    out[: batch.decodes] = 0
    for row in (row for row in batch.rows if not row.chunks):
        u, z, b, a = split_inputs(x[row.tokens], spec)
        q, k, v, beta, g = rule_inputs(with_history(u, row, slots), b, a, weights, spec)
        updates, count = slots.updates[row.seat], int(batch.deferred[row.tokens.start])
        if not row.position:
            slots.states[row.slot] = 0
        state = true_state(slots.states[row.slot], updates[:count], spec) * g.exp()
        written = beta * (v - k @ state.mT)
        out[row.tokens] = gated_norm((q @ (state + written.mT * k).mT).view(1, -1), z, weights.out_norm)
        update = torch.cat([t.flatten() for t in (k[:: spec.value_heads // spec.key_heads], written, g)])
        updates[count, : len(update)] = update
        slots.rings[row.slot, row.position % CONV_WIDTH] = u[0]


def delta_flush(slots: Slots, spec: DeltaSpec, due: Tensor, counts: Tensor) -> None:
    """Apply `counts[seat]` updates for each (seat, slot) in `due`, in all blocks: `slots` has them in a first axis."""
    assert slots.updates is not None
    for seat, slot in due.tolist():
        if count := int(counts[seat]):
            slots.states[:, slot] = true_state(slots.states[:, slot], slots.updates[:, seat, :count], spec)
