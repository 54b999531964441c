"""The encoders of features probes on the device. They take from the part of the budget that is left for adapters."""

import torch
from torch import Tensor

from qwlab.errors import BudgetError
from qwlab.model.decoder import Decoder
from qwlab.step import Encoder
from qwlab.worker.device import release_memory


class DeviceEncoders:
    def __init__(self, model: Decoder) -> None:
        self.loaded: dict[bytes, tuple[Tensor, ...]] = {}
        self._model = model

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.loaded.values() for tensor in tensors)

    def replace(self, encoders: dict[bytes, Encoder | None], spare_bytes: int | None) -> int:
        """If it raises, those that were to stay are all that is left."""
        like, new = self._model.embedding, {digest: each for digest, each in encoders.items() if each}
        if self.loaded.keys() - encoders.keys():
            self.loaded = {digest: each for digest, each in self.loaded.items() if digest in encoders}
            release_memory()
        size = self.nbytes + sum(each.weight.size * like.itemsize + 2 * each.bias.nbytes for each in new.values())
        if new and spare_bytes is not None and size > spare_bytes:
            raise BudgetError(
                f"The encoders of the features probes would take {size / 2**20:,.0f} MiB, but the budget has "
                f"{spare_bytes / 2**20:,.0f} MiB for them. Use fewer at once, remove an adapter, or start the engine "
                "with a lower NUM_GPU_BLOCKS or a higher MAX_ADAPTERS."
            )
        made, full = {}, False
        try:
            for digest, each in new.items():
                weight, bias, threshold = map(torch.from_numpy, each)
                made[digest] = tuple(tensor.to(like.device) for tensor in (weight.to(like.dtype), bias, threshold))
        except torch.OutOfMemoryError:
            full = True
        if self._model.comm.most(int(full)):
            raise BudgetError(
                f"The card has no {size / 2**20:,.0f} MiB for encoders; is another program taking memory?"
            )
        self.loaded |= made
        return size
