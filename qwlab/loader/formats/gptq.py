"""GPTQ: codes packed along the inputs, zero points along the outputs, and perhaps an order for the inputs."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import DTYPES, FLOATS, Shape, TensorInfo, Unclaimed
from qwlab.loader.fields import Fields
from qwlab.loader.sources import Form, Scheme, Source, name_pattern
from qwlab.ops.quant import MAX_GROUP, QuantWeight

# Quantisers leave these plain without saying so: the router, and projections with a handful of outputs.
_LEFT_PLAIN = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b", ".in_proj_ba")

Rule = tuple[re.Pattern[str], "GptqScheme | None"]
S = TypeVar("S", bound="GptqScheme")


@dataclass(frozen=True)
class GptqScheme(Scheme):
    bits: int
    group_size: int  # -1 means one group
    sym: bool = True
    v2: bool = False  # zero points are stored as they are, rather than less one
    lm_head: bool = False
    # The first pattern that matches the start of a module's name gives its settings; None means plain.
    rules: tuple[Rule, ...] = ()

    def of(self, module: str) -> "GptqScheme | None":
        if module.endswith(_LEFT_PLAIN) or (module == "lm_head" and not self.lm_head):
            return None
        return next((settings for pattern, settings in self.rules if pattern.match(module)), self)

    def expected(self, module: str) -> Form | None:
        own = self.of(module)
        return Form(own.bits, max(own.group_size, 0), not own.sym) if own else None

    def take_codes(self, tensors: Unclaimed, module: str, shape: Shape) -> tuple[TensorInfo, int]:
        """And their bits. Some writers vary those by module without saying so; the shape tells."""
        (outputs, inputs), stored = shape, tensors.get(f"{module}.qweight")
        bits = {inputs // 8: 4, inputs // 4: 8}.get(stored.shape[0] if stored and stored.shape else 0, self.bits)
        return tensors.take(f"{module}.qweight", (inputs * bits // 32, outputs), ("I32",)), bits

    def claim(self, tensors: Unclaimed, module: str, shape: Shape) -> Source | None:
        scales = tensors.get(f"{module}.scales")
        if not (scales or f"{module}.qweight" in tensors):
            return None
        own = next((rule for pattern, rule in self._deciding if pattern.match(module)), self)
        outputs, inputs = shape
        groups = scales.shape[0] if scales and scales.shape else 0
        group = own.group_size if own.group_size > 0 else inputs
        if groups and groups != -(-inputs // group) and inputs % groups == 0:
            group = inputs // groups
        require_whole_groups(module, inputs, group)
        groups = -(-inputs // group)
        qweight, bits = self.take_codes(tensors, module, shape)
        parts = {"qweight": qweight, "scales": tensors.take(f"{module}.scales", (groups, outputs), FLOATS[:3])}
        qzeros = tensors.take(f"{module}.qzeros", (groups, -(-outputs * bits // 32)), ("I32",))
        if not own.sym:  # A symmetric zero is always mid-range, and files disagree on how to store that.
            parts["qzeros"] = qzeros
        indexed = own.desc_act or f"{module}.g_idx" in tensors
        g_idx = tensors.take(f"{module}.g_idx", (inputs,), ("I32",)) if indexed else None
        form = Form(bits, math.gcd(group, MAX_GROUP), not own.sym, DTYPES[parts["scales"].dtype])
        return GptqMatrix(module, parts, group, own.v2, g_idx, form)

    @cached_property
    def _deciding(self) -> list[tuple[re.Pattern[str], "GptqScheme"]]:
        """Matching 30,000 modules takes a while, and the files show all but symmetry and a short last group."""
        rules = [(pattern, rule) for pattern, rule in self.rules if rule]
        return rules if any((rule.sym, rule.group_size) != (self.sym, self.group_size) for _, rule in rules) else []


@dataclass
class GptqMatrix(Source):
    name: str
    parts: dict[str, TensorInfo]
    group: int  # the last one may be shorter
    v2: bool
    g_idx: TensorInfo | None = None
    form: Form = Form(4, MAX_GROUP)

    def __str__(self) -> str:
        return f"integers in groups of {self.group}, {'with' if self.g_idx else 'without'} g_idx, for {self.form}"

    def needed(self, rows: range) -> dict[str, TensorInfo]:
        return self.parts

    def order(self, g_idx: Tensor, columns: range) -> Tensor | None:
        """The one that makes each group contiguous; None if they already are."""
        groups = g_idx.numpy()
        in_order = np.arange(groups.shape[1], dtype=np.int32) // self.group
        if (groups == in_order).all():
            return None
        if (np.sort(groups) != in_order).any():
            raise CheckpointError(f"{self.name}.g_idx, or a fellow expert's, has groups that are not of {self.group}.")
        if len(columns) < groups.shape[1]:
            raise CheckpointError(f"{self.name} uses desc_act, so its inputs cannot be split. Use one device.")
        return torch.from_numpy(groups.argsort(kind="stable").astype(np.int32))

    def codes(self, stored: dict[str, Tensor], rows: range, columns: range) -> Tensor:
        """uint8 [stack, rows, columns]."""
        each = 32 // self.form.bits
        words = stored["qweight"][..., columns.start // each : columns.stop // each, rows.start : rows.stop]
        return unpack(words.mT, self.form.bits)

    def scales(self, stored: dict[str, Tensor]) -> Tensor:
        """[stack, groups, out], as are the zeros."""
        return stored["scales"]

    def zeros(self, stored: dict[str, Tensor]) -> Tensor:
        """Version 1 subtracts one from every field in one subtraction, so a zero of 0 borrows from its neighbour."""
        ones = 0 if self.v2 else 0x11111111 if self.form.bits == 4 else 0x01010101
        return unpack(stored["qzeros"] + ones, self.form.bits)

    def decode(self, stored: dict[str, Tensor], rows: range, columns: range) -> QuantWeight:
        codes, order = self.codes(stored, rows, columns), self.order(stored["g_idx"], columns) if self.g_idx else None
        if order is not None:
            codes = codes.gather(-1, order.to(codes.device).long().unsqueeze(-2).expand_as(codes))
        # Our groups may be smaller than the file's; then they repeat its scales.
        starts = torch.arange(columns.start, columns.stop, self.form.within(columns).group, device=codes.device)

        def ours(by_group: Tensor) -> Tensor:
            return by_group[..., rows.start : rows.stop].index_select(-2, starts // self.group)

        zeros = ours(self.zeros(stored)) if self.form.zeros else None
        return QuantWeight.pack(codes, ours(self.scales(stored)), zeros, order, bits=self.form.bits)


def require_whole_groups(module: str, inputs: int, group: int) -> None:
    if group % 32 or inputs % 32:
        raise CheckpointError(f"{module} has {inputs} inputs in groups of {group}; both must be multiples of 32.")


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each word's fields along the last axis, as uint8, lowest bits first."""
    octets = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def read_gptq(fields: Fields) -> GptqScheme:
    key = "checkpoint_format" if fields.has("checkpoint_format") else "format"
    layout = fields.choice(key, ("gptq", "gptq_v2"))
    fields.require(not fields.values.get("is_marlin_format"), "is_marlin_format", "qwlab reads only GPTQ's own packing")
    base = with_sizes(GptqScheme(0, 128, v2=layout == "gptq_v2", lm_head=fields.get("lm_head", bool, False)), fields)

    rules = [*plain_rules(fields)]
    dynamic = fields.section("dynamic")
    for rule in dynamic.values:
        plain = rule.startswith("-:") or dynamic.section(rule).get("bits", int, base.bits) >= 16
        pattern = dynamic.pattern(rule.removeprefix("-:").removeprefix("+:"))
        rules.append((pattern, None if plain else with_sizes(base, dynamic.section(rule))))
    return replace(base, rules=tuple(rules))


def plain_rules(fields: Fields) -> tuple[Rule, ...]:
    return tuple((name_pattern(name), None) for name in fields.get("modules_to_not_convert", list, []))


def with_sizes(base: S, fields: Fields) -> S:
    bits, group = fields.get("bits", int, base.bits or None), fields.get("group_size", int, base.group_size)
    fields.require(bits in (4, 8), "bits", "qwlab reads only 4- and 8-bit integers")
    fields.require(group == -1 or (group > 0 and group % 32 == 0), "group_size", "it must be -1 or a multiple of 32")
    sym, desc_act = fields.get("sym", bool, base.sym), fields.get("desc_act", bool, base.desc_act)
    return replace(base, bits=bits, group_size=group, sym=sym, desc_act=desc_act)
