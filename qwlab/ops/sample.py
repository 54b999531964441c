"""The two ends of a step: read each seat's cursor, and choose its next token and move the cursor."""

import math
from typing import Any

import torch
from torch import Tensor

from qwlab.ops.types import GENERATED, NO_TOKEN, NOT_FINITE, Field, Seats

_WORD = 0xFFFFFFFF


def read_cursors(tokens: Tensor, positions: Tensor, seat_ids: Tensor, seats: Seats) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, positions and slots. A token of -1 means the seat's own; a seat of -1 is padding."""
    lines = seats.table[seat_ids.clamp(min=0)]
    own = tokens < 0
    idle = (seat_ids < 0) | (own & (lines[:, Field.HALTED] != 0))
    tokens = torch.where(own, lines[:, Field.TOKEN], tokens).masked_fill(idle, 0)
    positions = torch.where(own, lines[:, Field.POSITION], positions).masked_fill(idle, -1)
    return tokens, positions, lines[:, Field.SLOT].contiguous()


def _mix(x: Any) -> Any:
    """MurmurHash3's 32-bit finaliser, on an integer or a tensor."""
    x = ((x ^ x >> 16) * 0x85EBCA6B) & _WORD
    x = ((x ^ x >> 13) * 0xC2B2AE35) & _WORD
    return x ^ x >> 16


def gumbel_noise(seed: int, position: int, ids: Tensor) -> Tensor:
    """The argmax of scores plus this noise is a draw from softmax(scores)."""
    key = _mix(seed & _WORD)
    bits = _mix(_mix((ids + _mix((key + position) & _WORD)) & _WORD) ^ key)
    return -torch.log(-torch.log(((bits >> 9).float() + 0.5) / 2**23))


def _lowest_kept(scores: Tensor, top_k: int, top_p: float, min_p: float) -> float:
    """Top-k, then top-p of what is left, then min-p. Tokens that tie with the last one kept stay too."""
    floor = scores.max().item() + math.log(min_p) if min_p else -math.inf
    if top_k:
        scores = scores[scores >= scores.topk(min(top_k, len(scores))).values[-1]]
    if top_p < 1:
        scores = scores.sort(descending=True).values
        scores = scores[: int((scores.softmax(0).cumsum(0) < top_p).sum()) + 1]
    return max(floor, scores.min().item())


def sample(logits: Tensor, positions: Tensor, seat_ids: Tensor, seats: Seats, out: Tensor) -> None:
    """Choose from fp32 logits [rows, vocabulary], and advance or halt each seat.

    `out` is int32 [rows, 2]: the token, and the bits of its log-probability under the unadjusted logits.
    """
    for row, (position, seat) in enumerate(zip(positions.tolist(), seat_ids.tolist(), strict=True)):
        if position < 0:
            out[row, 0] = NO_TOKEN
            continue
        line, scores = seats.table[seat], logits[row]
        whole, real = line.tolist(), line.view(torch.float32).tolist()
        normaliser = scores.logsumexp(0)
        if not normaliser.isfinite():
            out[row, 0], line[Field.HALTED] = NOT_FINITE, 1
            continue
        if whole[Field.ADJUSTS]:
            penalised = torch.where(scores > 0, scores / real[Field.REPETITION], scores * real[Field.REPETITION])
            scores = torch.where(seats.seen[seat] != 0, penalised, scores) + seats.bias[seat]
        if whole[Field.MASKED]:
            bits = seats.allowed[seat, :, None] >> torch.arange(8, device=scores.device) & 1
            scores = scores.masked_fill(bits.flatten()[: len(scores)] == 0, -math.inf)
        if real[Field.TEMPERATURE]:
            scores = scores / real[Field.TEMPERATURE]
            floor = _lowest_kept(scores, whole[Field.TOP_K], real[Field.TOP_P], real[Field.MIN_P])
            ids = (scores >= floor).nonzero()[:, 0]
            token = int(ids[(scores[ids] + gumbel_noise(whole[Field.SEED], position, ids)).argmax()])
        else:
            token = int(scores.argmax())
        out[row, 0] = token
        out.view(torch.float32)[row, 1] = logits[row, token] - normaliser
        line[Field.POSITION], line[Field.TOKEN] = position + 1, token
        line[Field.HALTED] = token in whole[Field.STOP_IDS :] or position + 2 >= whole[Field.LIMIT]
        if whole[Field.ADJUSTS]:
            first_time = int(seats.seen[seat, token]) != GENERATED
            seats.bias[seat, token] -= real[Field.FREQUENCY] + first_time * real[Field.PRESENCE]
            seats.seen[seat, token] = GENERATED
