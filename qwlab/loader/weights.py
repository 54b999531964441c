"""A checkpoint to one rank's ModelWeights: which modules make up each record, and which slice of them a rank keeps.

Mixers are split by head and feed-forwards by width, so the ranks' outputs add up to the whole. The head is split by
vocabulary; the embedding, norms and routers are copied.
"""

import logging
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from torch import Tensor

from qwlab.errors import CheckpointError, ConfigError
from qwlab.loader.configs import Metadata
from qwlab.loader.formats.gguf.inventory import GgufInventory
from qwlab.loader.formats.gguf.metadata import GgufMetadata
from qwlab.loader.formats.rounding import Rounded, rounded_form
from qwlab.loader.inventory import Inventory, Linear, SafetensorsInventory, forget_shards, read_shards
from qwlab.loader.layout import EXPERT_MATRICES, ROUTER_MULTIPLE, joins_delta_inputs, joins_gate_and_up, model_layout
from qwlab.loader.matrices import Cut, load_experts, load_projection
from qwlab.loader.reader import Reader
from qwlab.ops.quant import MAX_GROUP, MIN_GROUP
from qwlab.ops.weights import (
    AttentionWeights,
    BlockWeights,
    DeltaWeights,
    DenseWeights,
    DraftWeights,
    ExpertWeights,
    ModelWeights,
    Norm,
    Origin,
    Projection,
)
from qwlab.progress import Bar
from qwlab.spec import BlockSpec, DeltaSpec, ModelSpec

MAX_THREADS = 16
log = logging.getLogger("qwlab")


def load_weights(
    folder: Path | str,
    metadata: Metadata,
    *,
    device: torch.device,
    dtype: torch.dtype,
    rank: int = 0,
    ranks: int = 1,
    progress: bool = True,
    offload: Callable[[object], None] = lambda weights: None,
) -> ModelWeights:
    """`offload` gets each block's routed experts, and an embedding that is not the head, once they are read."""
    assert 0 <= rank < ranks
    if obstacle := metadata.spec.cannot_split(ranks):
        raise ConfigError(obstacle)
    inventory: Inventory
    if isinstance(metadata, GgufMetadata):
        inventory = GgufInventory(metadata.header, metadata.spec, exact=dtype == torch.float32)
    else:
        inventory = SafetensorsInventory(read_shards(Path(folder)), metadata)
        forget_shards()
    if metadata.quantize:
        _round_plain_modules(inventory, metadata)
    if rank == 0:
        _report_expansion(inventory, dtype)
    total = inventory.left.taken_bytes
    with (
        ExitStack() as opened,
        ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool,
        Bar(desc="Loading weights", total=total, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        files = [opened.enter_context(open(path, "rb")) for path in inventory.paths]
        reader = Reader(files, device, pool, lambda count: bar.update(min(count, total - bar.n)))
        weights = _Builder(metadata.spec, inventory, reader, dtype, rank, ranks).model(offload)
        bar.update(total - bar.n)  # other ranks' slices and symmetric zeros go unread
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    return weights


def _round_plain_modules(inventory: Inventory, metadata: Metadata) -> None:
    layout, uneven = model_layout(metadata.spec), []

    def rounded(name: str, module: Linear, inputs: int) -> Linear:
        if form := rounded_form(metadata.quantize, name, inputs, module.weight.form):
            return module._replace(weight=Rounded(module.weight, form))
        if module.weight.form is None:
            uneven.append(module.name)
        return module

    for name, (_, inputs) in layout.linears.items():
        inventory.linears[name] = rounded(name, inventory.linears[name], inputs)
    for name, (_, _, inputs) in layout.experts.items():
        inventory.experts[name] = [rounded(name, module, inputs) for module in inventory.experts[name]]
    if uneven:
        message = "QUANTIZE leaves %d matrices plain, such as %s: their inputs are not a multiple of %d."
        log.warning(message, len(uneven), uneven[0], MIN_GROUP)


def _report_expansion(inventory: Inventory, dtype: torch.dtype) -> None:
    kinds, stored, held, plain = set(), 0, 0, False
    for modules in (*([module] for module in inventory.linears.values()), *inventory.experts.values()):
        weight = modules[0].weight
        if entry := weight.expanded:
            count = len(modules) * math.prod(entry.shape)
            kinds.add(entry.dtype)
            stored += len(modules) * entry.size
            held += len(modules) * weight.form.nbytes(entry.shape) if weight.form else count * dtype.itemsize
            plain |= weight.form is None
    if kinds:
        fate = f"expanded to {str(dtype).removeprefix('torch.')}" if plain else "expanded and rounded again"
        sizes = f"{Bar.format_sizeof(stored)}B in the file take {Bar.format_sizeof(held)}B in memory."
        hint = " QUANTIZE would shrink them." if plain else ""
        log.warning("Weights of type %s are %s: %s%s", ", ".join(sorted(kinds)), fate, sizes, hint)


@dataclass(frozen=True)
class _Builder:
    spec: ModelSpec
    inventory: Inventory
    reader: Reader
    dtype: torch.dtype
    rank: int
    ranks: int

    def model(self, offload: Callable[[object], None]) -> ModelWeights:
        vocabulary, hidden = range(self.spec.vocab_size), range(self.spec.hidden_size)
        cut = Cut([self.inventory.embedding], vocabulary, hidden)
        (embedding,) = load_projection(self.reader, [cut], self.dtype).parts
        assert isinstance(embedding, Tensor)
        offload(None if self.spec.tied_head else embedding)
        rows = self.share(len(vocabulary))
        if "lm_head" in self.inventory.linears:
            head = self.by_output([("lm_head", rows)])
        else:
            head = Projection((embedding if self.ranks == 1 else embedding[rows.start : rows.stop],))
        blocks: tuple[BlockWeights, ...] = ()
        for index, block in enumerate(self.spec.blocks):
            blocks += (self.block(f"layers.{index}", block),)
            if isinstance(ffn := blocks[-1].ffn, ExpertWeights):
                offload((ffn.gate, ffn.up, ffn.down))
        draft = self.draft_head() if self.spec.draft_vocab_size else None
        return ModelWeights(embedding, blocks, self.norm("norm"), head, draft)

    def draft_head(self) -> DraftWeights:
        cut = Cut([self.inventory.linears["mtp.fc"]], range(self.spec.hidden_size), range(2 * self.spec.hidden_size))
        norms = self.norm("mtp.pre_fc_norm_embedding"), self.norm("mtp.pre_fc_norm_hidden")
        join, block = load_projection(self.reader, [cut], self.dtype), self.block("mtp.layers.0", self.spec.draft_block)
        return DraftWeights(*norms, join, block, self.norm("mtp.norm"))

    def block(self, name: str, block: BlockSpec) -> BlockWeights:
        before_mixer, before_ffn = self.norm(f"{name}.input_layernorm"), self.norm(f"{name}.post_attention_layernorm")
        mixer: AttentionWeights | DeltaWeights
        if block.mixer == "attention":
            mixer = self.attention(f"{name}.self_attn", before_mixer)
        else:
            mixer = self.delta(f"{name}.linear_attn", before_mixer)
        ffn = (self.experts if block.ffn == "experts" else self.dense)(f"{name}.mlp", before_ffn)
        if not self.spec.post_norms:
            return BlockWeights(mixer, ffn)
        after_mixer, after_ffn = self.norm(f"{name}.post_self_attn_layernorm"), self.norm(f"{name}.post_mlp_layernorm")
        return BlockWeights(mixer, ffn, after_mixer, after_ffn)

    def attention(self, name: str, norm: Norm) -> AttentionWeights:
        spec = self.spec.attention
        heads, kv_heads = spec.heads_of(self.rank, self.ranks)
        queries, keys = _scale(heads, spec.head_dim * (2 if spec.gated else 1)), _scale(kv_heads, spec.head_dim)
        qkv = self.by_output([(f"{name}.q_proj", queries), (f"{name}.k_proj", keys), (f"{name}.v_proj", keys)])
        q_norm, k_norm = (self.norm(f"{name}.{kind}_norm") if spec.qk_norm else None for kind in "qk")
        out = self.by_input(f"{name}.o_proj", _scale(heads, spec.head_dim))
        return AttentionWeights(norm, qkv, q_norm, k_norm, out)

    def delta(self, name: str, norm: Norm) -> DeltaWeights:
        spec = self.spec.delta
        assert spec is not None
        keys, values = self.share(spec.key_heads, spec.key_dim), self.share(spec.value_heads, spec.value_dim)
        heads, key_width = self.share(spec.value_heads), spec.key_heads * spec.key_dim
        channels = [keys, _shift(keys, key_width), _shift(values, 2 * key_width)]
        rows = [("qkv", part) for part in channels] + [("z", values), ("b", heads), ("a", heads)]
        if joins_delta_inputs(self.spec):
            rows = _joined_delta_rows(spec, self.share(spec.key_heads))
        conv = self.small(f"{name}.conv1d.weight")[:, 0]
        conv = torch.cat([conv[part.start : part.stop] for part in channels]).T.contiguous()
        a_log, dt_bias = (self.small(f"{name}.{kind}")[heads.start : heads.stop] for kind in ("A_log", "dt_bias"))
        device = self.reader.device
        return DeltaWeights(
            norm=norm,
            inputs=self.by_output([(f"{name}.in_proj_{kind}", part) for kind, part in rows]),
            conv=conv.to(device, self.dtype),
            decay_rate=(-a_log.exp()).to(device),
            dt_bias=dt_bias.to(device, copy=True),
            out_norm=Norm(self.small(f"{name}.norm.weight").to(device), self.spec.norm_eps),
            out=self.by_input(f"{name}.out_proj", values),
        )

    def dense(self, name: str, norm: Norm) -> DenseWeights:
        width = self.share_width(self.spec.dense_width, self.inventory.linears[f"{name}.down_proj"])
        if joins_gate_and_up(self.spec):
            rows = [(f"{name}.gate_up_proj", width), (f"{name}.gate_up_proj", _shift(width, self.spec.dense_width))]
        else:
            rows = [(f"{name}.gate_proj", width), (f"{name}.up_proj", width)]
        return DenseWeights(norm, self.by_output(rows), self.by_input(f"{name}.down_proj", width))

    def experts(self, name: str, norm: Norm) -> ExpertWeights:
        spec, hidden = self.spec.experts, range(self.spec.hidden_size)
        assert spec is not None
        rows, shared_down = [(f"{name}.gate", range(spec.count))], None
        if spec.shared_width:
            gate_name, up_name, down_name = (f"{name}.shared_expert.{matrix}" for matrix in EXPERT_MATRICES)
            width = self.share_width(spec.shared_width, self.inventory.linears[down_name])
            rows = [(gate_name, width), (up_name, width), *rows, (f"{name}.shared_expert_gate", range(1))]
            shared = self.by_input(down_name, width)
            if shared.bias is not None:
                raise CheckpointError(f"{down_name} has a non-zero bias, which qwlab does not run.")
            (shared_down,) = shared.parts
        inputs = self.by_output(rows, multiple=ROUTER_MULTIPLE)

        gates, ups, downs = (self.inventory.experts[f"{name}.experts.{{}}.{matrix}"] for matrix in EXPERT_MATRICES)
        width = self.share_width(spec.width, downs[0])
        cuts = [Cut(gates, width, hidden), Cut(ups, width, hidden), Cut(downs, hidden, width)]
        gate, up, down = load_experts(self.reader, cuts, self.dtype)
        return ExpertWeights(norm, inputs, gate, up, down, shared_down, shared.origins if spec.shared_width else ())

    def norm(self, name: str) -> Norm:
        return Norm((self.small(f"{name}.weight") + self.spec.norm_offset).to(self.reader.device), self.spec.norm_eps)

    def small(self, name: str) -> Tensor:
        return self.inventory.restore(name, self.reader.host_tensor(self.inventory.tensors[name]).float())

    def by_output(self, rows: list[tuple[str, range]], multiple: int = 1) -> Projection:
        cuts = [Cut([self.inventory.linears[name]], part, range(self.spec.hidden_size)) for name, part in rows]
        origins = tuple(Origin(name, part, range(self.spec.hidden_size)) for name, part in rows)
        return replace(load_projection(self.reader, cuts, self.dtype, multiple=multiple), origins=origins)

    def by_input(self, name: str, columns: range) -> Projection:
        """The ranks' results are summed, so only the first has the bias."""
        cut = Cut([self.inventory.linears[name]], range(self.spec.hidden_size), columns)
        projection = replace(load_projection(self.reader, [cut], self.dtype), origins=(Origin(name, *cut[1:]),))
        return replace(projection, bias=None) if self.rank else projection

    def share(self, count: int, size: int = 1) -> range:
        """This rank's elements of `count` things of `size` elements each."""
        return range(count * self.rank // self.ranks * size, count * (self.rank + 1) // self.ranks * size)

    def share_width(self, width: int, down: Linear) -> range:
        """Whole groups of the down projection, unevenly if need be, and parts of groups if there are too few."""
        form = down.weight.form
        unit = math.gcd(width, form.span, MAX_GROUP) if form else math.gcd(width, MIN_GROUP)
        while width // unit < self.ranks and unit > (form.finest_cut if form else 1):
            unit //= 2
        if width // unit < self.ranks:
            raise ConfigError(f"The {width} inputs of {down.name} cannot be split over {self.ranks} devices.")
        return self.share(width // unit, unit)


def _joined_delta_rows(spec: DeltaSpec, key_heads: range) -> list[tuple[str, range]]:
    """Qwen3-Next stores each key head's q, k, v and z together, and likewise its b and a."""
    heads = spec.value_heads // spec.key_heads
    rows = []
    for kind, sizes in (("qkvz", [spec.key_dim] * 2 + [heads * spec.value_dim] * 2), ("ba", [heads] * 2)):
        for start, stop in pairwise(accumulate(sizes, initial=0)):
            rows += [(kind, _shift(range(start, stop), head * sum(sizes))) for head in key_heads]
    return rows


def _scale(items: range, by: int) -> range:
    return range(items.start * by, items.stop * by)


def _shift(items: range, by: int) -> range:
    return range(items.start + by, items.stop + by)
