"""A model's shape and behaviour. The rest of the engine reads these fields and never a family's name."""

from dataclasses import dataclass, field, replace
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
    # What YARN_FACTOR starts from: the base, and the positions before any stretching. 0 if it does not apply.
    theta: float = field(default=0.0, compare=False)
    trained_positions: int = field(default=0, compare=False)


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: RopeSpec
    qk_norm: bool = False
    gated: bool = False  # each query head is followed by a gate on its output

    def heads_of(self, rank: int, ranks: int) -> tuple[range, range]:
        """A rank's query heads and key-value heads. With too few of the latter, neighbours keep copies of one."""
        units = max(self.kv_heads, ranks)
        first, end = (units * index // ranks * self.heads // units for index in (rank, rank + 1))
        group = self.heads // self.kv_heads
        return range(first, end), range(first // group, -(-end // group))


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

    @property
    def journal_parts(self) -> list[int]:
        """What is noted of a token that may be rejected: keys, written values, the convolution's input, decays."""
        heads = self.value_heads
        return [heads * self.key_dim, heads * self.value_dim, self.channels, heads, -heads % 16]

    @property
    def update_parts(self) -> list[int]:
        """What is noted of a token whose update is deferred: keys, written values, logs of decays, and padding."""
        heads = self.value_heads
        return [self.key_heads * self.key_dim, heads * self.value_dim, heads, -heads % 32]


@dataclass(frozen=True)
class ExpertSpec:
    count: int
    picks: int
    width: int
    shared_width: int = 0
    renormalize: bool = True  # the picked weights are divided by their sum


@dataclass(frozen=True)
class VisionSpec:
    """The tower cuts an image into square patches, and makes a token of every `merge` x `merge` of them."""

    depth: int
    width: int
    heads: int
    mlp_width: int
    out_width: int
    patch: int  # pixels on a side
    frames: int
    merge: int
    positions: int  # learned ones, on a square
    axes: tuple[int, ...]  # for each rotary pair of the text model: 0 turns by time, 1 by row and 2 by column
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    least_pixels: int = 65_536  # an image is scaled to lie between these two
    most_tokens: int = 16_384

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Its tensors, by their names in a checkpoint after `visual.`."""
        width, merged = self.width, self.width * self.merge**2
        modules: dict[str, tuple[int, ...]] = {
            "patch_embed.proj": (width, 3, self.frames, self.patch, self.patch),
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.out_width, merged),
        }
        block: dict[str, tuple[int, ...]] = {
            "norm1": (width,),
            "norm2": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.linear_fc1": (self.mlp_width, width),
            "mlp.linear_fc2": (width, self.mlp_width),
        }
        for index in range(self.depth):
            modules |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
        tensors: dict[str, tuple[int, ...]] = {"pos_embed.weight": (self.positions, width)}
        for name, shape in modules.items():
            tensors |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return tensors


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
    draft_vocab_size: int = 0  # the ids that the MTP head may draft; 0 if that head is not in use
    vision: VisionSpec | None = None  # if the tower is in use

    @property
    def draft_block(self) -> BlockSpec:
        return BlockSpec("attention", self.blocks[-1].ffn)

    def count(self, kind: str) -> int:
        """How many blocks have this kind of mixer or feed-forward, with the draft head's if it is in use."""
        blocks = (*self.blocks, self.draft_block) if self.draft_vocab_size else self.blocks
        return sum(kind in (block.mixer, block.ffn) for block in blocks)

    def cannot_split(self, ranks: int) -> str | None:
        """Why not, if so. Key-value heads are dealt out with their queries, unevenly if need be, or evenly copied."""
        heads = {}
        if ranks > self.attention.kv_heads:
            heads["query"] = self.attention.heads
            if ranks % self.attention.kv_heads:
                heads["key-value"] = self.attention.kv_heads
        if self.delta:
            heads["delta-net key"] = self.delta.key_heads
        for kind, count in heads.items():
            if count % ranks:
                return f"The model's {count} {kind} heads cannot be split over {ranks} devices."
        return None

    def share(self, ranks: int, rank: int | None = None) -> "ModelSpec":
        """One rank's heads; by default the last's, which has the most.

        The loader cuts widths at whole groups of up to 128, so those given here are upper bounds.
        """

        def width(whole: int) -> int:
            return min(-(-whole // (128 * ranks)) * 128, whole)

        attention, delta, experts = self.attention, self.delta, self.experts
        queries, keys = attention.heads_of(ranks - 1 if rank is None else rank, ranks)
        attention = replace(attention, heads=len(queries), kv_heads=len(keys))
        if delta:
            delta = replace(delta, key_heads=delta.key_heads // ranks, value_heads=delta.value_heads // ranks)
        if experts:
            experts = replace(experts, width=width(experts.width), shared_width=width(experts.shared_width))
        return replace(self, attention=attention, delta=delta, experts=experts, dense_width=width(self.dense_width))
