"""The gated delta rule, a token at a time. For each value head, with state S [value dim, key dim]:

S = exp(g) * S;   S += outer(beta * (v - S k), k);   o = S q
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.norm import gated_norm
from qwlab.ops.types import Batch, RowView, Slots
from qwlab.ops.weights import DeltaWeights
from qwlab.spec import CONV_WIDTH, DeltaSpec


def split_inputs(x: Tensor, spec: DeltaSpec) -> tuple[Tensor, ...]:
    """Views of the convolution's input, z, b and a."""
    return x.split([spec.channels, spec.value_heads * spec.value_dim, spec.value_heads, spec.value_heads], -1)


def with_history(u: Tensor, row: RowView, slots: Slots) -> Tensor:
    """The convolution's input u [tokens, channels], after the three lines that came before it."""
    earlier = range(row.position - CONV_WIDTH + 1, row.position)
    lines = [slots.rings[row.slot, p % CONV_WIDTH] if p >= 0 else torch.zeros_like(u[0]) for p in earlier]
    return torch.cat([torch.stack(lines), u])


def keep(state: Tensor, history: Tensor, length: int, slots: Slots, slot: int) -> None:
    """Store what a sequence carries after `length` tokens; `history` ends at the last of them."""
    slots.states[slot] = state
    for back in range(1, CONV_WIDTH):
        slots.rings[slot, (length - back) % CONV_WIDTH] = history[-back]


def starting_state(row: RowView, slots: Slots) -> Tensor:
    return slots.states[row.slot] if row.position else torch.zeros_like(slots.states[0])


def rule_inputs(history: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, spec: DeltaSpec) -> tuple[Tensor, ...]:
    """In fp32: q, k, v [value heads, tokens, dim] and beta, g [value heads, tokens, 1]."""
    n = len(b)
    mixed = F.silu(
        torch.stack([history[tap : tap + n].float() * weights.conv[tap] for tap in range(CONV_WIDTH)]).sum(0)
    )
    keys = 2 * spec.key_heads * spec.key_dim
    qk = mixed[:, :keys].view(n, -1, spec.key_dim)
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(spec.value_heads // spec.key_heads, 1).chunk(2, 1)
    v = mixed[:, keys:].view(n, -1, spec.value_dim)
    g = weights.decay_rate * F.softplus(a.float() + weights.dt_bias)
    return tuple(
        t.transpose(0, 1) for t in (q * spec.key_dim**-0.5, k, v, b.float().sigmoid()[..., None], g[..., None])
    )


def delta_step(x: Tensor, weights: DeltaWeights, spec: DeltaSpec, slots: Slots, batch: Batch, out: Tensor) -> None:
    """Advance the rows of one token. x holds q, k, v, z, b, a; the normed, gated result goes into `out`.

    Rows of drafts leave their slots as they are, and write to the journal.
    """
    out[: batch.decodes] = 0
    for row in (row for row in batch.rows if not row.chunks):
        u, z, b, a = split_inputs(x[row.tokens], spec)
        history, state = with_history(u, row, slots), starting_state(row, slots)
        inputs = (t.split(1, 1) for t in rule_inputs(history, b, a, weights, spec))
        for index, (q, k, v, beta, g) in enumerate(zip(*inputs, strict=True)):
            state = state * g.exp()
            written = beta * (v - k @ state.mT)
            state.addcmul_(written.mT, k)
            token = row.tokens.start + index
            out[token] = gated_norm((q @ state.mT).view(1, -1), z[index, None], weights.out_norm)
            if batch.width > 1:
                assert slots.journal is not None
                notes = torch.cat([t.flatten() for t in (k, written, u[index], g.exp())])
                slots.journal[token, : len(notes)] = notes
        if batch.width == 1:
            keep(state, history, row.position + 1, slots, row.slot)


def delta_commit(slots: Slots, spec: DeltaSpec, batch: Batch) -> None:
    """Apply the journal for the tokens of `batch`, in all blocks at once: `slots` has them in a first dimension."""
    assert slots.journal is not None
    for row in batch.rows:
        state, ring = slots.states[:, row.slot], slots.rings[:, row.slot]
        for position, notes in enumerate(slots.journal[:, row.tokens].unbind(1), row.position):
            k, written, u, decay, _ = notes.split(spec.journal_parts, -1)
            state *= decay[..., None, None]
            state.addcmul_(written.view(*decay.shape, -1, 1), k.view(*decay.shape, 1, -1))
            ring[:, position % CONV_WIDTH] = u
