"""Images on the device: the tower's rows in place of embeddings, and positions with three axes.

A token's index still says where it is cached and what it attends to. Only its line in the table of rotations moves,
by its seat's shift. That is all that text after an image needs, so it runs in graphs. A step with an image's own
tokens has no graph, and gets a table of its own with a line for each token.
"""

from collections import OrderedDict
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from qwlab.model.tower import Tower
from qwlab.ops.types import Batch
from qwlab.step import Image, Row
from qwlab.worker.inputs import Shape
from qwlab.worker.seats import download, upload

KEPT_BYTES = 256 * 2**20  # of the tower's results, in host memory: 32 images of 2,048 tokens for the 35B model


class Images:
    def __init__(self, tower: Tower, seats: int, device: torch.device) -> None:
        self._tower, self._device = tower, device
        self._shifts = torch.zeros(seats + 1, dtype=torch.int32, device=device)  # padding, seat -1, has the last
        self._known = [0] * seats  # the host's copy
        self._axes = torch.tensor(tower.spec.axes, device=device)
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()  # by digest; the oldest goes first
        self._weights = 0  # the version that made those
        self._rows: list[tuple[int, Row, list[Tensor]]] = []  # the step's with images: first token, row, their results
        if device.type == "cuda":  # a product with a bias may take a lasting workspace, which must not come from ours
            bias = tower.get_buffer("merger_norm_bias")
            F.linear(bias.expand(16, -1).contiguous(), tower.get_buffer("blocks_0_attn_proj_weight"), bias)

    def prepare(self, rows: list[Row], shape: Shape) -> Shape:
        """Take in the rows' shifts. Returns the shape of the step."""
        shifted = pictured = False
        for row in rows:
            if row.shift != self._known[row.seat]:
                self._known[row.seat] = row.shift
                self._shifts[row.seat].fill_(row.shift)
            if row.shift or row.images:
                shifted, pictured = True, pictured or bool(row.images)
        return shape._replace(shifted=True, pictured=pictured) if shifted else shape

    def look(self, rows: list[Row], weights: int, *, hooked: bool) -> None:
        """Run the tower on the rows' images, unless it has lately. Nothing that passed through hooks is kept."""
        if weights != self._weights:
            self._weights, self._kept = weights, OrderedDict()
        self._rows, first = [], 0
        for row in rows:
            if row.images:
                self._rows.append((first, row, list(map(self.run_tower if hooked else self._recall, row.images))))
            first += row.n

    def run_tower(self, image: Image) -> Tensor:
        """On the host, once the stream has got this far. So the card holds one image's temporaries at most."""
        pinned = self._device.type == "cuda"
        pixels = torch.empty(image.pixels.shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        pixels.numpy()[:] = image.pixels
        return download(self._tower(pixels.to(self._device, non_blocking=pinned)))

    def place(self, batch: Batch, shape: Shape) -> Batch:
        if not shape.pictured:
            return replace(batch, shifts=self._shifts)
        offsets = torch.zeros(shape.tokens, 3, dtype=torch.int32, device="cpu")
        own, following = [], []
        for first, row, results in self._rows:
            offsets[first : first + row.n] = _offsets(row)
            for image, result in zip(row.images, results, strict=True):
                own.append(_overlap(image, result, row.start, first, row.n))
                following.append(_overlap(image, result, row.start + 1, first, row.n))
        self._rows = []
        places = upload(offsets.flatten().tolist(), self._device).view(-1, 3)
        places += (batch.positions + self._shifts[batch.seats]).clamp_(min=0)[:, None]
        rope = batch.rope.gather(0, places.long()[:, None, self._axes].expand(-1, 2, -1))
        shifts, lines = torch.zeros_like(self._shifts), torch.arange(len(rope), dtype=torch.int32, device=self._device)
        shifts[batch.seats] = lines - batch.positions  # a row's tokens all agree
        return replace(batch, rope=rope, shifts=shifts, images=own, next_images=following)

    def _recall(self, image: Image) -> Tensor:
        kept = self._kept
        if image.digest not in kept:
            kept[image.digest] = self.run_tower(image)
            while len(kept) > 1 and sum(result.nbytes for result in kept.values()) > KEPT_BYTES:
                kept.popitem(last=False)
        kept.move_to_end(image.digest)
        return kept[image.digest]


def _offsets(row: Row) -> Tensor:
    """[tokens, 3]: each one's time, row and column, less its index and the row's shift."""
    index = torch.arange(row.start, row.start + row.n, device="cpu")
    offsets = index.new_zeros(row.n, 3)
    for image in row.images:
        inside = (index >= image.start) & (index < image.end)
        k = index[inside] - image.start
        offsets[inside] += torch.stack([0 * k, k // image.columns, k % image.columns], 1) - k[:, None]
        offsets[index >= image.end] += image.shift
    return offsets


def _overlap(image: Image, result: Tensor, start: int, first: int, n: int) -> tuple[int, Tensor]:
    """An entry of `Batch.images`, for n tokens from the step's `first` on whose indexes begin at `start`."""
    low = max(image.start, start)
    return first + low - start, result[low - image.start : start + n - image.start]
