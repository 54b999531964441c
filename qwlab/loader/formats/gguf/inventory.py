"""Finds a spec's tensors under llama.cpp's names, and undoes what its converter did to their order and values."""

import math
import re
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape, TensorInfo, Unclaimed
from qwlab.loader.formats.gguf.blocks import BLOCK_TYPES, Blocks
from qwlab.loader.formats.gguf.header import Header, decodable_types
from qwlab.loader.inventory import Inventory, Linear
from qwlab.loader.layout import Layout, model_layout
from qwlab.loader.sources import Form
from qwlab.spec import ModelSpec

# Tensors in which the converter may have put several modules, one under another.
JOINED = {
    "attn_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn_qkv_gate": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "ssm_beta_alpha": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
}
DRAFT = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
}


class GgufInventory(Inventory):
    """With `exact`, scales and zeros are fp32 where fp16 would round them."""

    def __init__(self, header: Header, spec: ModelSpec, *, exact: bool) -> None:
        import gguf

        self.paths, self.left = list(header.paths), Unclaimed(header.entries, header.paths[0], "GGUF header")
        self.tensors, self.linears, self.experts = {}, {}, {}
        self._spec, self._exact, self._decodable = spec, exact, decodable_types()
        architecture = header.values["general.architecture"]
        names = gguf.MODEL_ARCH["QWEN35MOE" if architecture == "qwen3next" else architecture.upper()]
        self._names = gguf.get_tensor_name_map(names, len(spec.blocks) + 1)
        self._tiled = header.values.get(f"{architecture}.ssm.v_head_reordered", architecture != "qwen3next")

        layout = model_layout(spec)
        for index in range(len(spec.blocks)):
            self._part_joined(index, f"layers.{index}", layout)
            if dt_bias := self.left.pop(f"blk.{index}.ssm_dt", None):  # Ollama's name
                self.left[f"blk.{index}.ssm_dt.bias"] = dt_bias
        self._part_joined(len(spec.blocks), "mtp.layers.0", layout)
        # No setting tells of biases, so one that any block has is expected in all.
        self._biased = {name.split(".")[-2] for name in self.left if re.match(r"(blk\.|output).*\.bias$", name)}

        table = self._matrix("token_embd.weight", layout.tensors.pop("embed_tokens.weight"))
        self.embedding = Linear("token_embd", Blocks(table))
        for name, shape in layout.tensors.items():
            self.tensors[name] = self.left.take(self._name(name.replace("dt_bias", "dt_proj.bias")), shape)
        for name, shape in layout.linears.items():
            self.linears[name] = self._linear(name, shape)
        for name, shape in layout.experts.items():
            if name.endswith("gate_proj"):
                self.experts[name], self.experts[name.replace("gate_proj", "up_proj")] = self._gate_and_up(name, shape)
            elif name.endswith("down_proj"):
                stored = self._name(name.replace("{}.", "") + ".weight")
                stack = self._matrix(stored, shape)
                self.experts[name] = _each_expert(stored, stack, range(shape[1]), self._form(stack))

        drafts = range(len(spec.blocks), header.values[f"{architecture}.block_count"])
        skipped = [r"(rope_freqs|v|mm|mtp)\.", *(rf"blk\.{index}\." for index in drafts)]  # Ollama keeps every part
        self.left.refuse_all_but("|".join(skipped), spec.family)

    def restore(self, name: str, tensor: Tensor) -> Tensor:
        order = self._row_order(name)
        tensor = tensor if order is None else tensor[order]
        return (-tensor).log() if name.endswith("A_log") else tensor

    def _part_joined(self, block: int, stem: str, layout: Layout) -> None:
        for joined, parts in JOINED.items():
            modules = [f"{stem}.{part}" for part in parts]
            for suffix in ("weight", "bias"):
                name = f"blk.{block}.{joined}.{suffix}"
                if name in self.left and modules[0] in layout.linears:
                    ends = [0, *accumulate(layout.linears[module][0] for module in modules)]
                    shape = (ends[-1], self._spec.hidden_size) if suffix == "weight" else (ends[-1],)
                    entry = self._matrix(name, shape)
                    for module, rows in zip(modules, pairwise(ends), strict=True):
                        self.left[f"{self._name(module)}.{suffix}"] = entry.rows(*rows)

    def _name(self, name: str) -> str:
        if name.startswith("mtp."):  # the block after the last
            own = next((f"{DRAFT[part]}{name[len(part) :]}" for part in DRAFT if name.startswith(part)), None)
            if own:
                return f"blk.{len(self._spec.blocks)}.nextn.{own}"
            name = name.replace("mtp.layers.0", f"layers.{len(self._spec.blocks)}")
        stored = self._names.get_name(name if name.startswith("lm_head") else f"model.{name}", (".weight", ".bias"))
        if stored is None:
            raise CheckpointError(f"This gguf package has no name for {name}. Run `pip install --upgrade gguf`.")
        return stored

    def _matrix(self, name: str, shape: Shape) -> TensorInfo:
        return self.left.take(name, shape, self._decodable)

    def _form(self, entry: TensorInfo) -> Form | None:
        if entry.dtype not in BLOCK_TYPES:
            return None
        form = BLOCK_TYPES[entry.dtype].form
        return form if self._exact else form._replace(scale_dtype=torch.float16)

    def _linear(self, module: str, shape: Shape) -> Linear:
        name, rows, columns, delta = self._name(module), self._row_order(module), None, self._spec.delta
        joined = re.sub("ssm_(beta|alpha)", "ssm_ba", name) + ".weight"
        if "ssm_ba." in joined and joined in self.left and delta:  # Qwen3-Next: each key head's b, then its a
            entry, first = self._matrix(joined, (2 * shape[0], shape[1])), module.endswith("_b")
            rows = torch.arange(2 * shape[0], device="cpu").view(delta.key_heads, 2, -1)[:, 1 - first].flatten()
            if first:  # a takes it next
                self.left[joined] = entry
        else:
            entry = self._matrix(f"{name}.weight", shape)
        form = self._form(entry)
        if module.endswith("linear_attn.out_proj") and delta:
            columns, group = self._value_order(delta.value_dim), math.gcd(form.group if form else 1, delta.value_dim)
            form = form._replace(group=group) if form and group >= min(form.group, 32) else None
        bias = self.left.take(f"{name}.bias", shape[:1]) if name.rpartition(".")[2] in self._biased else None
        return Linear(name, Blocks(entry, form, rows, columns), bias, rows if bias else None)

    def _gate_and_up(self, pattern: str, shape: Shape) -> tuple[list[Linear], list[Linear]]:
        """One kernel reads both, so if their types differ they take a form that holds either."""
        count, width, hidden = shape
        names = [self._name(pattern.replace("{}.gate", kind) + ".weight") for kind in ("gate", "up")]
        joined = names[0].replace("gate", "gate_up")
        if joined in self.left:
            names, stacks, start = [joined] * 2, [self._matrix(joined, (count, 2 * width, hidden))] * 2, width
        else:
            stacks, start = [self._matrix(name, shape) for name in names], 0
        gate, up = map(self._form, stacks)
        if gate and up:
            bits, group = max(gate.bits, up.bits), min(gate.group, up.group)
            if gate.coding != up.coding:  # IQ4's levels are int8
                bits, gate, up = 8, gate._replace(coding="int"), up._replace(coding="int")
            gate, up = gate._replace(bits=bits, group=group), up._replace(bits=bits, group=group)
        else:
            gate = up = None
        return (
            _each_expert(names[0], stacks[0], range(width), gate),
            _each_expert(names[1], stacks[1], range(start, start + width), up),
        )

    def _row_order(self, name: str) -> Tensor | None:
        """Where each output of a module, or each line of a small tensor, lies in the file."""
        spec, kind = self._spec, name.removesuffix(".weight").rpartition(".")[2]
        if spec.family == "llama" and kind in ("q_proj", "k_proj"):
            # The two halves of each head are interleaved, for a RoPE that turns neighbours.
            heads = spec.attention.heads if kind == "q_proj" else spec.attention.kv_heads
            return torch.arange(heads * spec.attention.head_dim, device="cpu").view(heads, -1, 2).mT.flatten()
        if spec.delta is None:
            return None
        if kind in ("in_proj_qkv", "conv1d"):
            before = 2 * spec.delta.key_heads * spec.delta.key_dim
            return torch.cat((torch.arange(before, device="cpu"), before + self._value_order(spec.delta.value_dim)))
        if kind in ("in_proj_z", "in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return self._value_order(spec.delta.value_dim if kind == "in_proj_z" else 1)
        return None

    def _value_order(self, size: int) -> Tensor:
        """Value heads that share a key head are neighbours for us. In the file, head j uses key head j % key_heads."""
        delta = self._spec.delta
        assert delta is not None
        stored = torch.arange(delta.value_heads * size, device="cpu")
        return stored.view(-1, delta.key_heads, size).transpose(0, 1).flatten() if self._tiled else stored


def _each_expert(name: str, stack: TensorInfo, rows: range, form: Form | None) -> list[Linear]:
    entries = (stack.item(expert).rows(rows.start, rows.stop) for expert in range(stack.shape[0]))
    return [Linear(name, Blocks(entry, form)) for entry in entries]
