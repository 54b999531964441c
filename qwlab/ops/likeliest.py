"""A row's likeliest tokens."""

import torch
from torch import Tensor

from qwlab.step import SCORE_SLICE


def likeliest(logits: Tensor, top: int) -> Tensor:
    """int32 [rows, top, 2] from fp32 logits [rows, vocabulary]: ids, best first, and their log-probabilities' bits."""
    best = [piece.log_softmax(-1).topk(top) for piece in logits.split(SCORE_SLICE)]
    return torch.cat([torch.stack([ids.int(), values.view(torch.int32)], -1) for values, ids in best])
