"""Causal attention over paged keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.ops.norm import rms_norm
from qwlab.ops.types import Batch, Pages
from qwlab.ops.weights import AttentionWeights
from qwlab.spec import AttentionSpec, RopeSpec

SCORES_AT_ONCE = 2**25
FP8, FP8_LARGEST = torch.float8_e4m3fn, 448.0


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
    q, k, v = heads.split_with_sizes([spec.heads * (1 + spec.gated), spec.kv_heads, spec.kv_heads], 1)
    return (q[:, ::2], q[:, 1::2], k, v) if spec.gated else (q, None, k, v)


def _rotate_(x: Tensor, rotations: Tensor, rope: RopeSpec) -> Tensor:
    cos, sin = rotations.chunk(2, 1)
    half = rope.dims // 2
    first, second = slice(half), slice(half, rope.dims)
    if rope.adjacent:
        first, second = slice(0, rope.dims, 2), slice(1, rope.dims, 2)
    a, b = x[..., first], x[..., second]
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


def rotate_and_store(qkv: Tensor, weights: AttentionWeights, spec: AttentionSpec, pages: Pages, batch: Batch) -> Tensor:
    """Norm and turn q and k; write k and v into `pages`. Returns q [tokens, heads, dim]."""
    q, _, k, v = split_heads(qkv, spec)
    if weights.q_norm is not None and weights.k_norm is not None:
        q, k = rms_norm(q, weights.q_norm), rms_norm(k, weights.k_norm)
    q, k = _rotate_(torch.cat([q, k], 1), batch.rotations, spec.rope).split_with_sizes([spec.heads, spec.kv_heads], 1)
    places = batch.places(pages.keys.shape[1])
    for pool, new in zip(pages, (k, v), strict=True):
        if pool.dtype == FP8:
            pool, new = pool.view(torch.uint8), new.clamp(-FP8_LARGEST, FP8_LARGEST).to(FP8).view(torch.uint8)
        pool.flatten(0, 1).index_copy_(0, places.written, new if places.live is None else new[places.live])
    return q.contiguous()  # as the attention kernel expects, should it be the one to follow


def attend(q: Tensor, gate: Tensor | None, pages: Pages, batch: Batch) -> Tensor:
    """Each query attends to its sequence up to itself; then times sigmoid(gate). Returns [tokens, heads * dim]."""
    out = q.new_zeros(q.shape)
    _, page_size, kv_heads, dim = pages.keys.shape
    keys, values = (pool.view(1, -1, kv_heads, dim) for pool in pages)
    for row, lines in zip(batch.rows, batch.places(page_size).context, strict=True):
        k, v = (pool.index_select(1, lines).to(q.dtype).transpose(1, 2) for pool in (keys, values))
        # The heads that share a kv head become more rows of one query matrix, so k and v are not repeated.
        if len(lines) == row.position + 1:
            y = F.scaled_dot_product_attention(q[row.tokens].reshape(1, kv_heads, -1, dim), k, v)
            out[row.tokens] = y.reshape(-1, dim)
            continue
        step = max(SCORES_AT_ONCE // (len(lines) * q.shape[1]), 1)
        end = row.position
        for queries, answers in zip(q[row.tokens].split(step), out[row.tokens].split(step), strict=True):
            piece, n = queries.unflatten(1, (kv_heads, -1)).transpose(0, 1), len(queries)
            seen = torch.arange(end := end + n, device=q.device)
            mask = seen <= seen[-n:].repeat_interleave(piece.shape[2])[:, None]
            y = F.scaled_dot_product_attention(piece.flatten(1, 2)[None], k[:, :, :end], v[:, :, :end], mask)
            answers.copy_(y[0].unflatten(1, (n, -1)).transpose(0, 1).flatten(1, 2))
    if gate is not None:
        out *= gate.sigmoid()
    return out.flatten(1)
