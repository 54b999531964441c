"""The checkpoint's MTP head: from a position's hidden state and the token after it, a guess at the one after that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.model.comm import Comm
from qwlab.model.layers import Attention, Block
from qwlab.model.module import Module
from qwlab.ops import Ops
from qwlab.ops.types import Batch, Pages
from qwlab.ops.weights import ModelWeights, Projection
from qwlab.spec import ModelSpec


class DraftHead(Module):
    """Its methods take hidden states after their final norm, and a batch whose tokens are the ones that follow."""

    def __init__(self, weights: ModelWeights, spec: ModelSpec, comm: Comm) -> None:
        super().__init__()
        assert weights.draft
        self.weights, self.embedding, self.comm = weights.draft, weights.embedding, comm
        self.block = Block(weights.draft.block, spec, comm)
        for name in ("embedding_norm", "hidden_norm", "join", "norm"):
            self.register(getattr(weights.draft, name), name)
        # Only the first ids are ever drafted: tokenizers number by frequency, and the whole head is a gigabyte to read.
        self.vocab_size, self._first = spec.draft_vocab_size, spec.vocab_size * comm.rank // comm.ranks
        head, mine = weights.head.parts[0], slice(max(self.vocab_size - self._first, 0))
        self._head = head[mine] if isinstance(head, Tensor) else head.rows(mine)

    def forward(self, h: Tensor, ops: Ops, batch: Batch, pages: Pages) -> Tensor:
        return ops.rms_norm(self.block(self._join(h, ops, batch), ops, batch, pages), self.weights.norm)

    def remember(self, h: Tensor, ops: Ops, batch: Batch, pages: Pages) -> None:
        """Write keys and values, which is all that later drafts need of these positions."""
        assert isinstance(self.block.mixer, Attention)
        weights, spec = self.block.mixer.weights, self.block.mixer.spec
        qkv = ops.linear(self._join(h, ops, batch), weights.qkv, norm=weights.norm)
        ops.rotate_and_store(qkv, weights, spec, pages, batch)

    def logits(self, h: Tensor, ops: Ops) -> Tensor:
        """fp32 [tokens, `vocab_size`], the same on every rank."""
        rows = self._head.shape[0]
        mine = h.new_empty(len(h), rows, dtype=torch.float32)
        if rows:
            ops.linear(h, Projection((self._head,)), out=mine)
        if self.comm.ranks == 1:
            return mine
        before = min(self._first, self.vocab_size)
        return self.comm.sum(F.pad(mine, (before, self.vocab_size - before - rows)))

    def _join(self, h: Tensor, ops: Ops, batch: Batch) -> Tensor:
        embedded = ops.rms_norm(batch.embed(self.embedding), self.weights.embedding_norm)
        return ops.linear(torch.cat([embedded, ops.rms_norm(h, self.weights.hidden_norm)], 1), self.weights.join)
