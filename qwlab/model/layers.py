"""The mixers and feed-forwards. Each takes the residual stream h [tokens, hidden] and returns residual + its branch."""

from torch import Tensor, nn

from qwlab.ops import Ops
from qwlab.ops.attention import split_heads
from qwlab.ops.types import Batch, Pages, Slots
from qwlab.ops.weights import AttentionWeights, DeltaWeights, DenseWeights, ExpertWeights, named_tensors
from qwlab.spec import AttentionSpec, DeltaSpec, ExpertSpec


def register(module: nn.Module, weights: object, name: str = "") -> None:
    """Show a record's tensors in `named_buffers()` and `state_dict()`."""
    for path, tensor in named_tensors(weights, name):
        module.register_buffer(path, tensor)


class Attention(nn.Module):
    def __init__(self, weights: AttentionWeights, spec: AttentionSpec) -> None:
        super().__init__()
        self.weights, self.spec = weights, spec
        register(self, weights)

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch, pages: Pages) -> Tensor:
        qkv = ops.linear(h, self.weights.qkv, norm=self.weights.norm)
        q = ops.rotate_and_store(qkv, self.weights, self.spec, pages, batch)
        gate = split_heads(qkv, self.spec)[1] if self.spec.gated else None
        return ops.linear(ops.attend(q, gate, pages, batch), self.weights.out, residual=residual)


class DeltaNet(nn.Module):
    def __init__(self, weights: DeltaWeights, spec: DeltaSpec) -> None:
        super().__init__()
        self.weights, self.spec = weights, spec
        register(self, weights)

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch, slots: Slots) -> Tensor:
        x = ops.linear(h, self.weights.inputs, norm=self.weights.norm)
        y = h.new_empty(len(h), self.spec.value_heads * self.spec.value_dim)
        if batch.singles:
            ops.delta_step(x, self.weights, self.spec, slots, batch, y)
        if len(batch.spans):
            ops.delta_scan(x, self.weights, self.spec, slots, batch, y)
        return ops.linear(y, self.weights.out, residual=residual)


class Dense(nn.Module):
    def __init__(self, weights: DenseWeights) -> None:
        super().__init__()
        self.weights = weights
        register(self, weights)

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops) -> Tensor:
        x = ops.linear(h, self.weights.gate_up, norm=self.weights.norm)
        return ops.linear(x, self.weights.down, gated=True, residual=residual)


class Experts(nn.Module):
    def __init__(self, weights: ExpertWeights, spec: ExpertSpec) -> None:
        super().__init__()
        self.weights, self.spec = weights, spec
        register(self, weights)

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops) -> Tensor:
        return ops.moe(h, self.weights, self.spec, residual=residual)
