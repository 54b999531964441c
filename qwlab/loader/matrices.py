"""Stored modules to sliced and fused matrices. Each result is allocated once and then filled in bounded pieces."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader import gptq
from qwlab.loader.checkpoint import Entry
from qwlab.loader.gptq import Packed
from qwlab.loader.inventory import Stored
from qwlab.loader.reader import Reader
from qwlab.ops.quant import Matrix, QuantWeight
from qwlab.ops.weights import Projection


class Cut(NamedTuple):
    """The outputs and inputs of a module that this rank keeps."""

    module: Stored
    rows: range
    columns: range


class StackCut(NamedTuple):
    """The same of one matrix of every expert."""

    modules: list[Stored]
    rows: range
    columns: range


def load_projection(reader: Reader, cuts: list[Cut], dtype: torch.dtype, *, multiple: int = 1) -> Projection:
    """The cuts side by side, followed by zero rows up to a `multiple` of outputs."""
    runs: list[tuple[list[Cut], Tensor | None]] = []
    for cut in cuts:
        order = _order(reader, cut)
        if runs and cut.module.packing == runs[-1][0][0].module.packing and _same(order, runs[-1][1]):
            runs[-1][0].append(cut)
        else:
            runs.append(([cut], order))

    padding = -sum(len(cut.rows) for cut in cuts) % multiple
    parts: list[Matrix] = []
    for run, order in runs:
        if run[0].module.packing:
            parts.append(_load_quantized(reader, run, order))
        else:
            pieces = [(cut.module.weight, cut.rows) for cut in run if isinstance(cut.module.weight, Entry)]
            parts.append(load_plain(reader, pieces, run[0].columns, dtype, padding if run is runs[-1][0] else 0))
    if padding and cuts[-1].module.packing:
        parts.append(torch.zeros(padding, len(cuts[0].columns), dtype=dtype, device=reader.device))
    return Projection(tuple(parts), _load_bias(reader, cuts, padding, dtype))


def load_plain(
    reader: Reader, pieces: list[tuple[Entry, range]], columns: range, dtype: torch.dtype, padding: int = 0
) -> Tensor:
    outputs = sum(len(rows) for _, rows in pieces)
    matrix = torch.empty(outputs + padding, len(columns), dtype=dtype, device=reader.device)
    matrix[outputs:] = 0
    start = 0
    for entry, rows in pieces:
        for batch in _batches(rows, reader.piece_bytes * entry.shape[0] // entry.size):
            stored = entry.rows(batch.start, batch.stop)
            matrix[start : start + len(batch)] = reader.tensor(stored)[:, columns.start : columns.stop]
            start += len(batch)
    return matrix


def load_experts(reader: Reader, cuts: list[StackCut], dtype: torch.dtype) -> list[Matrix]:
    """A stack for each cut. They are read together, since an expert's matrices are neighbours in the file."""
    count = len(cuts[0].modules)
    stacks = [_allocate_stack(cut, dtype, reader.device) for cut in cuts]
    orders: list[Tensor | None] = [None] * len(cuts)
    expert_bytes = sum(entry.size for cut in cuts for entry in _on_device(cut.modules[0], cut.rows).values())
    for batch in _batches(range(count), reader.piece_bytes // expert_bytes):
        experts = slice(batch.start, batch.stop)
        batch_cuts = [cut._replace(modules=cut.modules[experts]) for cut in cuts]
        for index, (cut, stored) in enumerate(zip(batch_cuts, _read_experts(reader, batch_cuts), strict=True)):
            stack = stacks[index]
            if isinstance(stack, Tensor):
                stack[experts] = stored["weight"][..., cut.columns.start : cut.columns.stop]
                continue
            packed = [module.weight for module in cut.modules if isinstance(module.weight, Packed)]
            order = gptq.input_order(packed, stored["g_idx"], cut.columns) if "g_idx" in stored else None
            gptq.repack(_view(stack, experts), packed[0].packing, stored, order, cut.rows, cut.columns)
            if order is not None:
                known = orders[index]
                orders[index] = known = _identity(count, len(cut.columns)) if known is None else known
                known[experts] = order
    return [
        stack if order is None or isinstance(stack, Tensor) else replace(stack, order=order.to(reader.device))
        for stack, order in zip(stacks, orders, strict=True)
    ]


def with_orders_alike(gate: Matrix, up: Matrix) -> tuple[Matrix, Matrix]:
    """One kernel reads both stacks, so if only one has an order, the other gets the identity."""
    if isinstance(gate, Tensor) or isinstance(up, Tensor) or (gate.order is None) == (up.order is None):
        return gate, up
    identity = _identity(gate.shape[0], gate.shape[-1]).to(gate.codes.device)
    return (replace(gate, order=identity), up) if gate.order is None else (gate, replace(up, order=identity))


def _allocate_stack(cut: StackCut, dtype: torch.dtype, device: torch.device) -> Matrix:
    shape, first = (len(cut.modules), len(cut.rows)), cut.modules[0].weight
    if isinstance(first, Packed):
        return gptq.allocate(first, shape, cut.columns, device)
    return torch.empty(*shape, len(cut.columns), dtype=dtype, device=device)


def _on_device(module: Stored, rows: range) -> dict[str, Entry]:
    weight = module.weight
    return weight.needed() if isinstance(weight, Packed) else {"weight": weight.rows(rows.start, rows.stop)}


def _read_experts(reader: Reader, cuts: list[StackCut]) -> list[dict[str, Tensor]]:
    """Each cut's tensors, stacked. Those that decide something stay on the host, so that deciding does not wait."""
    on_device: dict[tuple[int, str], list[Entry]] = {}
    on_host: dict[tuple[int, str], list[Entry]] = {}
    biases: dict[tuple[int, str], str] = {}
    for index, cut in enumerate(cuts):
        for module in cut.modules:
            for kind, entry in _on_device(module, cut.rows).items():
                on_device.setdefault((index, kind), []).append(entry)
            if isinstance(module.weight, Packed) and module.weight.g_idx:
                on_host.setdefault((index, "g_idx"), []).append(module.weight.g_idx)
            if module.bias:
                on_host.setdefault((index, module.bias.dtype), []).append(module.bias)
                biases[index, module.bias.dtype] = module.name
    tensors = reader.stacks(on_device, on_host)
    for key, name in biases.items():
        if tensors[key].any():
            raise CheckpointError(f"{name} or an expert beside it has a non-zero bias, which qwlab does not run.")
    return [{kind: tensor for (owner, kind), tensor in tensors.items() if owner == i} for i in range(len(cuts))]


def _load_quantized(reader: Reader, cuts: list[Cut], order: Tensor | None) -> QuantWeight:
    modules = [cut.module.weight for cut in cuts if isinstance(cut.module.weight, Packed)]
    columns = cuts[0].columns
    matrix = gptq.allocate(modules[0], (sum(len(cut.rows) for cut in cuts),), columns, reader.device)
    start = 0
    for module, cut in zip(modules, cuts, strict=True):
        stacks = reader.stacks({kind: [entry] for kind, entry in module.needed().items()}, {})
        stored = {kind: stack[0] for kind, stack in stacks.items()}
        for rows in _batches(cut.rows, reader.piece_bytes // len(columns)):
            target = _view(matrix, (slice(None), slice(start, start + len(rows))))
            gptq.repack(target, module.packing, stored, order, rows, columns)
            start += len(rows)
    return matrix if order is None else replace(matrix, order=order.to(reader.device))


def _load_bias(reader: Reader, cuts: list[Cut], padding: int, dtype: torch.dtype) -> Tensor | None:
    biases = [reader.host_tensor(cut.module.bias) if cut.module.bias else None for cut in cuts]
    if not any(bias is not None and bias.any() for bias in biases):
        return None  # GPTQ writers give zeros to layers that had no bias
    joined = torch.zeros(sum(len(cut.rows) for cut in cuts) + padding, dtype=dtype, device=reader.device)
    start = 0
    for cut, bias in zip(cuts, biases, strict=True):
        if bias is not None:
            joined[start : start + len(cut.rows)].copy_(bias[cut.rows.start : cut.rows.stop])
        start += len(cut.rows)
    return joined


def _order(reader: Reader, cut: Cut) -> Tensor | None:
    weight = cut.module.weight
    if not isinstance(weight, Packed) or weight.g_idx is None:
        return None
    order = gptq.input_order([weight], reader.host_tensor(weight.g_idx)[None], cut.columns)
    return None if order is None else order[0]


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _identity(count: int, inputs: int) -> Tensor:
    return torch.arange(inputs, dtype=torch.int32, device="cpu").repeat(count, 1)


def _view(weight: QuantWeight, index: slice | tuple[slice, slice]) -> QuantWeight:
    zeros = None if weight.zeros is None else weight.zeros[index]
    return QuantWeight(weight.codes[index], weight.scales[index], zeros, None, weight.bits)


def _batches(items: range, size: int) -> Iterator[range]:
    size = max(size, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
