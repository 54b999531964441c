"""The gated delta rule for long rows, a chunk at a time.

With G the running sum of g in a chunk and D[i, j] = exp(G_i - G_j) for j <= i, the values that the tokens write solve

    (I + strictly_lower(beta * D * K K^T)) W = beta * (V - exp(G) * K S^T)

and then O = exp(G) * Q S^T + (D * Q K^T) W and S = exp(G_last) * S + (D[last] * W)^T K.
"""

import torch
from torch import Tensor

from qwlab.ops.delta import keep, rule_inputs, split_inputs, starting_state, with_history
from qwlab.ops.norm import gated_norm
from qwlab.ops.types import Batch, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import CONV_WIDTH, DeltaSpec


def delta_scan(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    """Advance the long rows, and store their snapshots. Arguments as for `delta_step`."""
    u, z, b, a = split_inputs(x, spec)
    for row in (row for row in batch.rows if row.chunks):
        whole, state = with_history(u[row.tokens], row, slots), starting_state(row, slots)
        for first, n, row_first, snapshot in row.chunks:
            tokens, done = slice(first, first + n), first + n - row_first
            history = whole[done - n : done + CONV_WIDTH - 1]
            q, k, v, beta, g = rule_inputs(history, b[tokens], a[tokens], weights, spec)
            total = g.cumsum(1)
            decay = (total - total.mT).clamp(max=0).exp().tril()
            target = beta * (v - total.exp() * (k @ state.mT))
            written = torch.linalg.solve_triangular(beta * decay * (k @ k.mT), target, upper=False, unitriangular=True)
            o = total.exp() * (q @ state.mT) + (decay * (q @ k.mT)) @ written
            state = total[:, -1:].exp() * state + (decay[:, -1:].mT * written).mT @ k
            out[tokens] = gated_norm(o.transpose(0, 1).flatten(1), z[tokens], weights.out_norm)
            if snapshot >= 0:
                keep(state, history, row.position + done, slots, snapshot)
        keep(state, history, row.position + done, slots, row.slot)
