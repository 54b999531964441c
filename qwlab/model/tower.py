"""Qwen3.5's vision tower, in plain torch: from an image's pixels to the rows that replace its tokens' embeddings."""

import math
from collections.abc import Mapping
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from qwlab.model.module import Module
from qwlab.spec import VisionSpec

EPS, ROPE_BASE = 1e-6, 10_000.0
# Not the plain one, which would hold every score, nor cuDNN's, which compiles for each size of image.
_ON_A_GPU = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Tower(Module):
    """Its buffers have the checkpoint's names, with underscores. Every rank holds all of it."""

    def __init__(self, tensors: Mapping[str, Tensor], spec: VisionSpec) -> None:
        super().__init__()
        self.spec = spec
        for name, tensor in tensors.items():
            self.register_buffer(name.replace(".", "_"), tensor)

    def forward(self, pixels: Tensor) -> Tensor:
        """From uint8 [height, width, 3] to [tokens, the text model's hidden size], row by row."""
        spec = self.spec
        rows, columns = len(pixels) // spec.patch, pixels.shape[1] // spec.patch
        h = self._linear("patch_embed_proj", self._patches(pixels)).add_(self._positions(rows, columns))
        cos, sin = self._rotations(rows, columns, h.device)
        for index in range(spec.depth):
            block = f"blocks_{index}"
            h += self._attend(block, self._norm(f"{block}_norm1", h), cos, sin)
            h += self._mlp(f"{block}_mlp", self._norm(f"{block}_norm2", h), "tanh")
        return self._mlp("merger", self._norm("merger_norm", h).view(-1, spec.merge**2 * spec.width), "none")

    def _patches(self, pixels: Tensor) -> Tensor:
        """[patches, channels x frames x y x x]. A still image is the same frame repeated."""
        spec, x = self.spec, pixels.float()
        for channel, mean, std in zip(x.unbind(2), spec.mean, spec.std, strict=True):
            channel.div_(255).sub_(mean).div_(std)
        x = (
            x.to(self.get_buffer("pos_embed_weight").dtype)
            .unflatten(1, (-1, spec.patch))
            .unflatten(0, (-1, spec.patch))
        )
        return self._grouped(x.permute(0, 2, 4, 1, 3))[:, :, None].expand(-1, -1, spec.frames, -1, -1).flatten(1)

    def _positions(self, rows: int, columns: int) -> Tensor:
        table = self.get_buffer("pos_embed_weight")
        square = table.float().unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]
        resampled = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        return self._grouped(resampled[0].to(table.dtype).permute(1, 2, 0))

    def _rotations(self, rows: int, columns: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """fp32 [patches, 1, 1, head dim / 2]. The first half of the pairs turn by the row, the rest by the column."""
        half = self.spec.width // self.spec.heads // 2
        frequencies = 1 / ROPE_BASE ** (torch.arange(0, half, 2, dtype=torch.float32, device=device) / half)
        axes = torch.meshgrid(torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij")
        angles = (self._grouped(torch.stack(axes, 2))[:, :, None] * frequencies).view(-1, 1, 1, half)
        return angles.cos(), angles.sin()

    def _grouped(self, grid: Tensor) -> Tensor:
        """From [rows, columns, ...] to [patches, ...], where the patches of one token lie together."""
        merge = self.spec.merge
        return grid.unflatten(1, (-1, merge)).unflatten(0, (-1, merge)).transpose(1, 2).flatten(0, 3)

    def _attend(self, block: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self._linear(f"{block}_attn_qkv", x).view(len(x), 3, self.spec.heads, -1)
        a, b = qkv[:, :2].chunk(2, -1)
        a[:], b[:] = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
        with sdpa_kernel(_ON_A_GPU) if x.is_cuda else nullcontext():
            y = F.scaled_dot_product_attention(*qkv[None].permute(2, 0, 3, 1, 4))
        return self._linear(f"{block}_attn_proj", y[0].transpose(0, 1).flatten(1))

    def _mlp(self, name: str, x: Tensor, approximate: str) -> Tensor:
        x = F.gelu(self._linear(f"{name}_linear_fc1", x), approximate=approximate)
        return self._linear(f"{name}_linear_fc2", x)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.get_buffer(f"{name}_weight").flatten(1), self.get_buffer(f"{name}_bias"))

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias"), EPS)
