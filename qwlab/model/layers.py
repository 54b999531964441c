"""A block and its parts. A part takes the residual stream h [tokens, hidden] and returns residual + its branch."""

from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from qwlab.model.comm import ALONE, Comm
from qwlab.model.module import Module
from qwlab.ops import Ops
from qwlab.ops.attention import split_heads
from qwlab.ops.delta import split_inputs
from qwlab.ops.types import Batch, Pages, Slots
from qwlab.ops.weights import (
    AttentionWeights,
    Bank,
    BlockWeights,
    DeltaWeights,
    DenseWeights,
    ExpertWeights,
)
from qwlab.spec import AttentionSpec, DeltaSpec, ExpertSpec, ModelSpec


class Part(Module):
    def __init__(self, weights: object) -> None:
        super().__init__()
        self.banks: dict[str, Bank] = {}  # by the name of the projection in `weights`
        self.register(weights)

    def adapt(self, name: str, x: Tensor, ops: Ops, batch: Batch, **options: Any) -> Tensor | None:
        """The `residual` among the options, plus what the batch's adapters add to a projection."""
        if batch.adapters is None or name not in self.banks:
            return options.get("residual")
        return ops.lora(x, self.banks[name], batch.adapters, **options)

    def project(self, name: str, x: Tensor, ops: Ops, batch: Batch, **options: Any) -> Tensor:
        options["residual"] = ops.linear(x, getattr(self.weights, name), **options)
        return cast(Tensor, self.adapt(name, x, ops, batch, **options))


class Attention(Part):
    def __init__(self, weights: AttentionWeights, spec: AttentionSpec) -> None:
        super().__init__(weights)
        self.weights, self.spec = weights, spec

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch, pages: Pages) -> Tensor:
        qkv = self.project("qkv", h, ops, batch, norm=self.weights.norm)
        q = ops.rotate_and_store(qkv, self.weights, self.spec, pages, batch)
        if batch.taps:
            batch.taps.see("attention", q)
        gate = split_heads(qkv, self.spec)[1] if self.spec.gated else None
        y = ops.attend(q, gate, pages, batch)
        return self.project("out", batch.taps.heads(y) if batch.taps else y, ops, batch, residual=residual)


class DeltaNet(Part):
    def __init__(self, weights: DeltaWeights, spec: DeltaSpec) -> None:
        super().__init__(weights)
        self.weights, self.spec = weights, spec

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch, slots: Slots) -> Tensor:
        x = self.project("inputs", h, ops, batch, norm=self.weights.norm)
        if batch.taps:
            batch.taps.see("decay", split_inputs(x, self.spec)[3])
        y = h.new_empty(len(h), self.spec.value_heads * self.spec.value_dim)
        if batch.decodes:
            step = ops.delta_step if batch.deferred is None else ops.delta_defer
            step(x, self.weights, self.spec, slots, batch, y)
        if len(batch.prefills):
            ops.delta_scan(x, self.weights, self.spec, slots, batch, y)
        return self.project("out", batch.taps.heads(y) if batch.taps else y, ops, batch, residual=residual)


class Dense(Part):
    def __init__(self, weights: DenseWeights) -> None:
        super().__init__(weights)
        self.weights = weights

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch) -> Tensor:
        x = self.project("gate_up", h, ops, batch, norm=self.weights.norm)
        return self.project("down", x, ops, batch, gated=True, residual=residual)


class Experts(Part):
    def __init__(self, weights: ExpertWeights, spec: ExpertSpec) -> None:
        super().__init__(weights)
        self.weights, self.spec = weights, spec

    def forward(self, h: Tensor, residual: Tensor | None, ops: Ops, batch: Batch) -> Tensor:
        inputs = self.adapt("inputs", h, ops, batch, norm=self.weights.norm)
        taps, width = batch.taps if batch.taps and batch.taps.routes else None, 2 * self.spec.shared_width
        if inputs is None and (taps or (batch.adapters is not None and "shared_down" in self.banks)):
            inputs = h.new_zeros(len(h), self.weights.inputs.outputs)
        if taps and inputs is not None:
            taps.mask(logits := inputs[:, width : width + self.spec.count])
        out = ops.moe(h, self.weights, self.spec, residual=residual, inputs=inputs)
        if taps:
            taps.see("routing", logits)
        if inputs is None or not width:
            return out
        mix = inputs[:, width + self.spec.count]
        return cast(Tensor, self.adapt("shared_down", inputs[:, :width], ops, batch, gated=True, mix=mix, residual=out))


class Block(Module):
    """A forward hook here, on `mixer` or on `ffn` sees the residual stream [tokens, hidden] after that part."""

    def __init__(self, weights: BlockWeights, spec: ModelSpec, comm: Comm = ALONE) -> None:
        """`spec` is the whole model's; `weights` are this rank's."""
        super().__init__()
        self.comm, spec = comm, spec.share(comm.ranks, comm.rank)
        self.mixer: Attention | DeltaNet
        self.ffn: Dense | Experts
        if isinstance(weights.mixer, AttentionWeights):
            self.mixer = Attention(weights.mixer, spec.attention)
        else:
            assert spec.delta is not None
            self.mixer = DeltaNet(weights.mixer, spec.delta)
        if isinstance(weights.ffn, DenseWeights):
            self.ffn = Dense(weights.ffn)
        else:
            assert spec.experts is not None
            shared = 0 if weights.ffn.shared_down is None else weights.ffn.shared_down.shape[-1]
            self.ffn = Experts(
                weights.ffn, replace(spec.experts, width=weights.ffn.down.shape[-1], shared_width=shared)
            )
        self.post_norms = (weights.mixer_post_norm, weights.ffn_post_norm) if spec.post_norms else None
        self.register(self.post_norms, "post_norms")

    def forward(self, h: Tensor, ops: Ops, batch: Batch, cache: Pages | Slots) -> Tensor:
        return self._through("ffn", self._through("mixer", h, ops, batch, cache), ops, batch)

    def _through(self, name: str, h: Tensor, ops: Ops, batch: Batch, *cache: Pages | Slots) -> Tensor:
        part, index = (self.mixer, 0) if name == "mixer" else (self.ffn, 1)
        if self.post_norms is None:  # the residual must enter the ranks' sum once
            after = self.comm.sum(part(h, h if self.comm.rank == 0 else None, ops, batch, *cache))
        else:
            after = ops.rms_norm(self.comm.sum(part(h, None, ops, batch, *cache)), self.post_norms[index], residual=h)
        return batch.taps.end_part(name, h, after) if batch.taps else after
