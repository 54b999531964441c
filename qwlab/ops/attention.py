"""Causal attention over paged keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.norm import rms_norm
from qwlab.ops.types import Batch, Pages
from qwlab.ops.weights import AttentionWeights
from qwlab.spec import AttentionSpec, RopeSpec

SCORES_AT_ONCE = 2**25


def rope_table(rope: RopeSpec, length: int, device: torch.device) -> Tensor:
    """fp32 [length, 2, dims / 2]: cos and sin. In 16 bits a position past 256 would already be rounded."""
    angles = torch.outer(
        torch.arange(length, dtype=torch.float32, device=device),
        torch.tensor(rope.frequencies, dtype=torch.float32, device=device),
    )
    return torch.stack([angles.cos(), angles.sin()], 1).mul_(rope.amplitude)


def split_heads(qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Views [tokens, heads, dim] of the queries, their gates, the keys and the values."""
    heads = qkv.unflatten(-1, (-1, spec.head_dim))
    q, k, v = heads.split([spec.heads * (1 + spec.gated), spec.kv_heads, spec.kv_heads], 1)
    return (q[:, ::2], q[:, 1::2], k, v) if spec.gated else (q, None, k, v)


def _rotate(x: Tensor, turns: Tensor, rope: RopeSpec) -> Tensor:
    cos, sin = turns[:, :1], turns[:, 1:]
    half = rope.dims // 2
    first, second = slice(half), slice(half, rope.dims)
    if rope.adjacent:
        first, second = slice(0, rope.dims, 2), slice(1, rope.dims, 2)
    a, b, y = x[..., first], x[..., second], x.clone()
    y[..., first], y[..., second] = a * cos - b * sin, b * cos + a * sin
    return y


def rotate_and_store(qkv: Tensor, weights: AttentionWeights, spec: AttentionSpec, pages: Pages, batch: Batch) -> Tensor:
    """Norm and turn q and k; write k and v into `pages`. Returns q [tokens, heads, dim]."""
    q, _, k, v = split_heads(qkv, spec)
    if weights.q_norm is not None and weights.k_norm is not None:
        q, k = rms_norm(q, weights.q_norm), rms_norm(k, weights.k_norm)
    q, k = _rotate(torch.cat([q, k], 1), batch.rope[batch.positions], spec.rope).split([spec.heads, spec.kv_heads], 1)
    page_size = pages.keys.shape[1]
    for row in batch.rows:
        positions = batch.positions[row.tokens]
        where = batch.page_table[row.seat, positions // page_size], positions % page_size
        pages.keys[where], pages.values[where] = k[row.tokens], v[row.tokens]
    return q.contiguous()  # as the attention kernel expects, should it be the one to follow


def attend(q: Tensor, gate: Tensor | None, pages: Pages, batch: Batch) -> Tensor:
    """Each query attends to its sequence up to itself; then times sigmoid(gate). Returns [tokens, heads * dim]."""
    out = q.new_zeros(q.shape)
    _, page_size, kv_heads, _ = pages.keys.shape
    group = q.shape[1] // kv_heads
    for row in batch.rows:
        queries, answers = q[row.tokens], out[row.tokens]
        length = row.position + len(queries)
        ids = batch.page_table[row.seat, : -(-length // page_size)]
        k, v = (pool.index_select(0, ids).flatten(0, 1)[:length].transpose(0, 1)[None] for pool in pages)
        step = max(SCORES_AT_ONCE // (length * q.shape[1]), 1)
        for first in range(0, len(queries), step):
            # The heads that share a kv head become more rows of one query matrix, so k and v are not repeated.
            piece = queries[first : first + step].unflatten(1, (kv_heads, group)).transpose(0, 1)
            n = piece.shape[1]
            end = row.position + first + n
            mask = None
            if n > 1:
                keys = torch.arange(end, device=q.device)
                mask = keys <= keys[-n:].repeat_interleave(group)[:, None]
            y = F.scaled_dot_product_attention(piece.flatten(1, 2)[None], k[:, :, :end], v[:, :, :end], mask)
            answers[first : first + n] = y[0].unflatten(1, (n, group)).transpose(0, 1).flatten(1, 2)
    if gate is not None:
        out *= gate.sigmoid()
    return out.flatten(1)
