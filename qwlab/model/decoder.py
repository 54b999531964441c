"""Embedding, blocks and head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qwlab.model.layers import Attention, DeltaNet, Dense, Experts, register
from qwlab.ops import Ops
from qwlab.ops.types import Batch, Pages, Slots
from qwlab.ops.weights import AttentionWeights, BlockWeights, DenseWeights, ModelWeights
from qwlab.spec import ModelSpec


class Block(nn.Module):
    """A forward hook here, on `mixer` or on `ffn` sees the residual stream [tokens, hidden] after that part."""

    def __init__(self, weights: BlockWeights, spec: ModelSpec) -> None:
        super().__init__()
        self.mixer: nn.Module
        self.ffn: nn.Module
        if isinstance(weights.mixer, AttentionWeights):
            self.mixer = Attention(weights.mixer, spec.attention)
        else:
            assert spec.delta is not None
            self.mixer = DeltaNet(weights.mixer, spec.delta)
        if isinstance(weights.ffn, DenseWeights):
            self.ffn = Dense(weights.ffn)
        else:
            assert spec.experts is not None
            self.ffn = Experts(weights.ffn, spec.experts)
        self.post_norms = (weights.mixer_post_norm, weights.ffn_post_norm) if spec.post_norms else None
        register(self, self.post_norms, "post_norms")

    def forward(self, h: Tensor, ops: Ops, batch: Batch, cache: Pages | Slots) -> Tensor:
        if self.post_norms is None:
            h = self.mixer(h, h, ops, batch, cache)
            return self.ffn(h, h, ops)
        h = ops.rms_norm(self.mixer(h, None, ops, batch, cache), self.post_norms[0], residual=h)
        return ops.rms_norm(self.ffn(h, None, ops), self.post_norms[1], residual=h)


class Decoder(nn.Module):
    def __init__(self, weights: ModelWeights, spec: ModelSpec) -> None:
        super().__init__()
        self.spec, self.norm, self.head = spec, weights.norm, weights.head
        self.embedding: Tensor
        register(self, weights.embedding, "embedding")
        self.blocks = nn.ModuleList(Block(block, spec) for block in weights.blocks)
        register(self, weights.norm, "norm")
        register(self, weights.head, "head")

    def forward(self, ops: Ops, batch: Batch, caches: Sequence[Pages | Slots]) -> Tensor:
        """Advance the batch's rows in `caches`, one for each block. Returns the stream before the final norm."""
        h = F.embedding(batch.tokens, self.embedding)
        for block, cache in zip(self.blocks, caches, strict=True):
            h = block(h, ops, batch, cache)
        return h

    def logits(self, h: Tensor, ops: Ops, out: Tensor | None = None) -> Tensor:
        """fp32 [tokens, vocabulary]."""
        if out is None:
            out = h.new_empty(len(h), self.spec.vocab_size, dtype=torch.float32)
        return ops.linear(h, self.head, norm=self.norm, out=out)
