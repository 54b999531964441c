"""Embedding, blocks and head. With several ranks each holds a slice, and all hold the whole residual stream."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from qwlab.model.comm import ALONE, Comm
from qwlab.model.draft import DraftHead
from qwlab.model.layers import Block
from qwlab.model.module import Module
from qwlab.model.tower import Tower
from qwlab.ops import Ops
from qwlab.ops.types import Batch, Pages, Slots
from qwlab.ops.weights import ModelWeights, form_of
from qwlab.spec import ModelSpec


class Decoder(Module):
    def __init__(self, weights: ModelWeights, spec: ModelSpec, comm: Comm = ALONE) -> None:
        super().__init__()
        self.spec, self.comm, self.norm, self.head = spec, comm, weights.norm, weights.head
        self.embedding: Tensor
        self.register(weights.embedding, "embedding")
        self.blocks = nn.ModuleList(Block(block, spec, comm) for block in weights.blocks)
        self.register(weights.norm, "norm")
        self.register(weights.head, "head")
        self.draft_head = DraftHead(weights, spec, comm) if weights.draft else None
        self.tower: Tower | None = None  # a part of its own in the memory plan, so it is added later
        self._left_out: set[nn.Module] = set()

    @property
    def nbytes(self) -> int:
        """Without the tower. A tied head is counted once, also where it is a slice of the embedding."""
        table = self.embedding.data_ptr()
        inside = range(table, table + self.embedding.nbytes)
        tensors = (tensor for name, tensor in self.named_buffers() if not name.startswith("tower."))
        return len(inside) + sum(tensor.nbytes for tensor in tensors if tensor.data_ptr() not in inside)

    def forward(self, ops: Ops, batch: Batch, caches: Sequence[Pages | Slots]) -> Tensor:
        """Advance the batch's rows in `caches`, one for each block. Returns the stream before the final norm."""
        h = batch.embed(self.embedding)
        for block, cache in zip(self.blocks, caches, strict=True):
            if block in self._left_out:
                continue
            h = block(h, ops, batch, cache)
            if batch.taps:
                h = batch.taps.end_block(h)
        return h

    @contextmanager
    def abridged(self) -> Iterator[None]:
        """Inside, a step has one block of each form: every kernel runs, in a fraction of the time.

        With offloaded experts it has them all. A block that missed its turn would evict what is being copied ahead.
        """
        blocks = cast(list[Block], list(self.blocks))
        if not any(getattr(block.ffn.weights, "cache", None) for block in blocks):
            forms = [form_of((block.mixer.weights, block.ffn.weights)) for block in blocks]
            firsts = [self.comm.most(int(form not in forms[:index])) for index, form in enumerate(forms)]
            self._left_out = {block for block, first in zip(blocks, firsts, strict=True) if not first}
        try:
            yield
        finally:
            self._left_out = set()

    def logits(self, h: Tensor, ops: Ops, out: Tensor | None = None) -> Tensor:
        """fp32 [tokens, vocabulary], the same on every rank."""
        if out is None:
            out = h.new_empty(len(h), self.spec.vocab_size, dtype=torch.float32)
        if (ranks := self.comm.ranks) == 1:
            return ops.linear(h, self.head, norm=self.norm, out=out)
        # Each rank computes its columns into a line of its own, padded to the widest share.
        columns = out.tensor_split([self.spec.vocab_size * rank // ranks for rank in range(1, ranks)], 1)
        lines = out.new_empty(ranks, max(part.numel() for part in columns))
        shares = [line[: part.numel()].view(part.shape) for line, part in zip(lines, columns, strict=True)]
        ops.linear(h, self.head, norm=self.norm, out=shares[self.comm.rank])
        self.comm.gather(lines)
        for part, share in zip(columns, shares, strict=True):
            part.copy_(share)
        return out
