"""FP8 weights with a scale for each block. Their steps are uneven, so codes cannot hold them and they are expanded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qwlab.loader.checkpoint import Entry
from qwlab.loader.sources import Source
from qwlab.ops.quant import Matrix

FP8 = "F8_E4M3"


@dataclass(frozen=True)
class BlockScaled(Source):
    entry: Entry
    scales: Entry  # [blocks of outputs, blocks of inputs]; the last ones may be short
    block: tuple[int, int]
    first_row: int = 0  # of `entry` in the matrix that the scales cover

    def __str__(self) -> str:
        return f"FP8 with {self.scales.dtype} scales"

    @property
    def expanded(self) -> Entry:
        return self.entry

    def needed(self, rows: range) -> dict[str, Entry]:
        return {"weight": self.entry.rows(rows.start, rows.stop), "scales": self.scales}

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> Matrix:
        weight, scales = stored["weight"][..., columns.start : columns.stop], stored["scales"].float()
        outputs, inputs = (torch.arange(part.start, part.stop, device=weight.device) for part in (rows, columns))
        scales = scales.index_select(-1, inputs // self.block[1])
        return weight.float().mul_(scales.index_select(-2, (outputs + self.first_row) // self.block[0]))
