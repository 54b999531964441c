"""A model's shape and behaviour. The rest of the engine reads these fields and never a family's name."""

from dataclasses import dataclass
from typing import Literal

# A slot keeps the convolution's inputs in a ring, indexed by position. A step reads the last three and writes a
# fourth line, so its programs never race.
CONV_WIDTH = 4


@dataclass(frozen=True)
class RopeSpec:
    """Rotary positions. The first `dims` of each head turn; pair i turns by `position * frequencies[i]`."""

    dims: int
    frequencies: tuple[float, ...]  # after any YaRN or llama3 scaling; each is exactly an fp32 value
    amplitude: float = 1.0  # YaRN multiplies cos and sin by this
    adjacent: bool = False  # pairs are (2i, 2i + 1) rather than (i, i + dims / 2)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qk_norm: bool = False
    gated: bool = False  # each query head is followed by a gate on its output


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def channels(self) -> int:
        """Width of q, k and v together, which pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    picks: int
    width: int
    shared_width: int = 0
    renormalize: bool = True  # the picked weights are divided by their sum


@dataclass(frozen=True)
class BlockSpec:
    mixer: Literal["attention", "delta"]
    ffn: Literal["dense", "experts"]


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    blocks: tuple[BlockSpec, ...]
    attention: AttentionSpec
    delta: DeltaSpec | None = None
    experts: ExpertSpec | None = None
    dense_width: int = 0
    norm_eps: float = 1e-6
    norm_offset: float = 0.0  # stored norm weights lack this much; the delta net's own norm never does
    post_norms: bool = False  # each branch's output is normed before the residual add
    tied_head: bool = False
    dtype: str = "bfloat16"  # of the checkpoint's plain weights

    def count(self, kind: str) -> int:
        """How many blocks have this kind of mixer or feed-forward."""
        return sum(kind in (block.mixer, block.ffn) for block in self.blocks)

    def token_bytes(self, itemsize: int) -> int:
        """Keys and values of one token, over all blocks."""
        return self.count("attention") * 2 * self.attention.kv_heads * self.attention.head_dim * itemsize

    def slot_bytes(self, itemsize: int) -> int:
        """One sequence's recurrent state, which is always fp32, and its convolution rings."""
        if self.delta is None:
            return 0
        state = self.delta.value_heads * self.delta.value_dim * self.delta.key_dim * 4
        return self.count("delta") * (state + CONV_WIDTH * self.delta.channels * itemsize)
