"""A speculative step on the device: draft, run the model on all drafts at once, keep what it would have chosen anyway.

A draft is accepted only if it is the token that sampling picks at its position, so drafts never change the output.
Nothing here reads the device, so a whole round is one CUDA graph.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.memory import MemoryPlan
from qwlab.model.decoder import Decoder
from qwlab.ops import Ops
from qwlab.ops.types import Batch, Field, Seats
from qwlab.step import ROUND
from qwlab.worker.pools import Pools


class Speculator:
    def __init__(self, model: Decoder, pools: Pools, seats: Seats, plan: MemoryPlan) -> None:
        self.model, self.pools, self.seats = model, pools, seats
        device = model.embedding.device
        self._counting = torch.arange(max(ROUND, plan.drafting_rows), dtype=torch.int32, device=device)
        self._own = torch.full_like(self._counting, -1)
        # What each seat's last token was chosen from. Padding, whose seat is -1, writes to the spare last line.
        self._hidden = model.embedding.new_zeros(plan.seats + 1, model.spec.hidden_size)

    def run(self, given: Batch, width: int, ops: Ops, logits: Tensor, chosen: Tensor) -> Tensor:
        """`given` has `width` tokens a row: its own last one, then any drafts from the host. Returns the stream."""
        tokens, start, seat_ids = (t.view(-1, width) for t in (given.tokens, given.positions, given.seats))
        seat_ids, rows = seat_ids[:, 0].contiguous(), len(tokens)
        positions = start[:, :1] + self._counting[:width]
        room = self.seats.table[:, Field.LIMIT].index_select(0, seat_ids.clamp(min=0))[:, None] - 1
        positions.masked_fill_((start[:, :1] < 0) | (positions >= room), -1)
        columns = positions.T.clone(memory_format=torch.contiguous_format)  # a copy even of one row: it is written to
        if self.model.draft_head:
            tokens = self._draft(
                tokens[:, 0].contiguous(), columns, replace(given, seats=seat_ids, decodes=rows, adapters=None), ops
            )
        batch = replace(given, tokens=tokens.flatten(), positions=positions.flatten(), width=width)
        h = self.model(ops, batch, self.pools.caches)
        lines, picks = self.model.logits(h, ops, logits).view(rows, width, -1), chosen.view(rows, width, 2)

        # One position at a time, so that penalties, stop ids and limits act as in plain steps.
        own = self._own[:rows]
        for index in range(width):
            at = columns[index]
            if index:
                token, position, _ = ops.read_cursors(own, own, seat_ids, self.seats)
                at.masked_fill_((token != tokens[:, index]) | (position != at), -1)
            ops.sample(lines[:, index], at, seat_ids, self.seats, picks[:, index])
        accepted = picks[..., 0] >= 0
        kept = replace(batch, positions=torch.where(accepted, positions, -1).flatten())
        if spec := self.pools.delta:
            ops.delta_commit(self.pools.slots, spec, kept)
        if self.model.draft_head:
            last = self._counting[:rows] * width + (accepted.sum(1) - 1).clamp(min=0)
            self._remember(h, replace(kept, tokens=chosen[:, 0].clamp(min=0)), ops, last, seat_ids)
        return h

    def follow(self, h: Tensor, batch: Batch, ops: Ops, sampled: Tensor, chosen: Tensor) -> None:
        """After a plain step, bring the draft head's cache up to date.

        The last position of a piece of prompt is paired with the wrong token, as is the last of a cached prefix that
        continues differently. That can cost a draft, and nothing else.
        """
        if self.model.draft_head:
            following, seat_ids, last = chosen[:, 0].clamp(min=0), batch.seats, None
            if len(sampled) < len(h) or len(batch.prefills):
                # Padding, whose index is -1, writes to a spare last place.
                following = F.pad(batch.tokens[1:], (0, 2)).index_put_((sampled,), following)[:-1]
                seat_ids, last = seat_ids[sampled].masked_fill_(sampled < 0, -1), sampled.clamp(min=0)
            self._remember(h, replace(batch, tokens=following, images=batch.next_images), ops, last, seat_ids)

    def _remember(self, h: Tensor, batch: Batch, ops: Ops, last: Tensor | None, seat_ids: Tensor) -> None:
        assert self.model.draft_head
        h = ops.rms_norm(h, self.model.norm)
        self.model.draft_head.remember(h, ops, batch, self.pools.draft_caches[0])
        self._hidden[seat_ids] = h if last is None else h.index_select(0, last)

    def _draft(self, token: Tensor, columns: Tensor, batch: Batch, ops: Ops) -> Tensor:
        """A token for each of `columns`, sampled from copies of the seats with the noise that the model will get."""
        head, seats, ids = self.model.draft_head, self.seats, batch.seats.clamp(min=0)
        assert head
        bias, seen = (table[:, : head.vocab_size].index_select(0, ids) for table in (seats.bias, seats.seen))
        copies = seats._replace(table=seats.table.index_select(0, ids), bias=bias, seen=seen)
        copies.table[:, Field.MASKED] = 0
        h, tokens, earlier = self._hidden.index_select(0, ids), [token], (columns - 1).clamp(min=-1)
        picks = token.new_empty(len(ids), 2)
        for index in range(len(columns) - 1):
            step = replace(batch, tokens=tokens[-1], positions=earlier[index])
            h = head(h, ops, step, self.pools.draft_caches[0])
            ops.sample(head.logits(h, ops), columns[index], self._counting[: len(ids)], copies, picks)
            tokens.append(picks[:, 0].clamp(min=0))
        return torch.stack(tokens, 1)
