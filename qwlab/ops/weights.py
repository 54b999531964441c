"""One rank's weights as the loader hands them to the model: renamed, sliced, fused and contiguous."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

from torch import Tensor

from qwlab.ops.quant import Matrix


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # fp32, with the family's offset already added
    eps: float


class Origin(NamedTuple):
    """Some outputs and inputs of a module, which is named as in the checkpoint from `layers.` on."""

    module: str
    rows: range
    columns: range


@dataclass(frozen=True)
class Bank:
    """Every loaded adapter's share of one projection, stacked along the rank, so that a mixed batch is two products."""

    a: Tensor  # [lines, in]; lines are a multiple of 16
    b: Tensor  # [out, lines], scaled, and zero outside the outputs of a line's module
    owners: Tensor  # int32 [lines]: each one's adapter slot, from 1; -1 for padding


@dataclass(frozen=True)
class Projection:
    """Matrices [out, in] on one input, outputs side by side. Neighbours stored alike are fused into one part."""

    parts: tuple[Matrix, ...]
    bias: Tensor | None = None  # over all outputs
    origins: tuple[Origin, ...] = ()  # of the outputs, in order

    @property
    def outputs(self) -> int:
        return sum(part.shape[0] for part in self.parts)


@dataclass(frozen=True)
class AttentionWeights:
    norm: Norm
    qkv: Projection  # queries (each head followed by its gate, if gated), keys, values
    q_norm: Norm | None
    k_norm: Norm | None
    out: Projection


@dataclass(frozen=True)
class DeltaWeights:
    norm: Norm
    inputs: Projection  # q, k, v, z, b, a
    conv: Tensor  # [4, channels], oldest tap first
    decay_rate: Tensor  # fp32 [value heads]: -exp(A_log)
    dt_bias: Tensor  # fp32 [value heads]
    out_norm: Norm
    out: Projection


@dataclass(frozen=True)
class DenseWeights:
    norm: Norm
    gate_up: Projection
    down: Projection


@dataclass(frozen=True)
class ExpertWeights:
    norm: Norm
    # The shared expert's gate and up, the router, the shared expert's mixing logit, then zero rows up to a multiple
    # of 16 outputs, which keeps the product aligned. Without a shared expert: the router and the zero rows.
    inputs: Projection
    gate: Matrix  # [experts, width, hidden]; gate and up are stored alike, but each may have its own order
    up: Matrix
    down: Matrix  # [experts, hidden, width]
    shared_down: Matrix | None
    shared_origins: tuple[Origin, ...] = ()
    cache: Any = None  # an `ExpertCache`, if gate, up and down are in host memory


@dataclass(frozen=True)
class BlockWeights:
    mixer: AttentionWeights | DeltaWeights
    ffn: DenseWeights | ExpertWeights
    mixer_post_norm: Norm | None = None
    ffn_post_norm: Norm | None = None


@dataclass(frozen=True)
class DraftWeights:
    embedding_norm: Norm
    hidden_norm: Norm
    join: Projection  # of the two side by side, the embedding first
    block: BlockWeights
    norm: Norm


@dataclass(frozen=True)
class ModelWeights:
    embedding: Tensor
    blocks: tuple[BlockWeights, ...]
    norm: Norm
    head: Projection  # shares the embedding's tensor when tied
    draft: DraftWeights | None = None


def named_tensors(weights: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Every tensor under one of these records, with its path joined by underscores."""
    if isinstance(weights, Tensor):
        yield name.lstrip("_"), weights
    elif isinstance(weights, tuple):
        for index, item in enumerate(weights):
            yield from named_tensors(item, f"{name}_{index}")
    elif is_dataclass(weights):
        for field in fields(weights):
            yield from named_tensors(getattr(weights, field.name), f"{name}_{field.name}")


def form_of(weights: object) -> Hashable:
    """A record without its values and origins. Those of one form run on the same kernels."""
    if isinstance(weights, Tensor):
        return weights.shape, weights.dtype
    if is_dataclass(weights):
        return tuple(form_of(getattr(weights, field.name)) for field in fields(weights))
    if isinstance(weights, tuple) and not isinstance(weights, Origin):
        return tuple(map(form_of, weights))
    return weights if isinstance(weights, int | str) else None
