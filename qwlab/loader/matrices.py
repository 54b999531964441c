"""Stored modules to sliced and fused matrices. Each result is allocated once and then filled in bounded pieces."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Entry
from qwlab.loader.formats import gptq
from qwlab.loader.formats.gptq import Packed
from qwlab.loader.inventory import Stored
from qwlab.loader.reader import Reader
from qwlab.loader.sources import Plain, Source
from qwlab.ops.quant import MIN_GROUP, Matrix, QuantWeight
from qwlab.ops.weights import Projection, named_tensors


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
    parts = [load_matrix(reader, run, dtype, order, padding if run is runs[-1][0] else 0) for run, order in runs]
    return Projection(tuple(parts), _load_bias(reader, cuts, padding, dtype))


def load_matrix(
    reader: Reader, cuts: list[Cut], dtype: torch.dtype, order: Tensor | None = None, padding: int = 0
) -> Matrix:
    """Cuts that take one form, as one matrix."""
    outputs, columns = sum(len(cut.rows) for cut in cuts), cuts[0].columns
    matrix = _allocate(cuts[0].module, (outputs + padding,), columns, dtype, reader.device)
    for _, tensor in named_tensors(_rows(matrix, outputs, padding)):
        tensor.zero_()
    start = 0
    for module, rows, _ in cuts:
        weight = module.weight
        whole = _read(reader, weight.needed()) if isinstance(weight, Packed) else {}
        for batch in _batches(rows, _piece_weights(reader, weight) // len(columns)):
            target = _rows(matrix, start, len(batch))
            if isinstance(weight, Packed):
                assert isinstance(target, QuantWeight)
                gptq.repack(target, weight.packing, {kind: t[0] for kind, t in whole.items()}, order, batch, columns)
            else:
                _copy(target, weight.decode(_read(reader, weight.needed(batch)), batch, columns)[0])
            start += len(batch)
    return matrix if order is None or isinstance(matrix, Tensor) else replace(matrix, order=order.to(reader.device))


def load_experts(reader: Reader, cuts: list[StackCut], dtype: torch.dtype) -> list[Matrix]:
    """A stack for each cut. They are read together, since an expert's matrices are neighbours in the file."""
    count = len(cuts[0].modules)
    stacks = [_allocate(cut.modules[0], (count, len(cut.rows)), cut.columns, dtype, reader.device) for cut in cuts]
    orders: list[Tensor | None] = [None] * len(cuts)
    expert_bytes = sum(entry.size for cut in cuts for entry in _on_device(cut.modules[0], cut.rows).values())
    size = reader.piece_bytes // expert_bytes
    for modules, rows, columns in cuts:
        size = min(size, _piece_weights(reader, modules[0].weight) // (len(rows) * len(columns)))
    for batch in _batches(range(count), size):
        experts = slice(batch.start, batch.stop)
        batch_cuts = [cut._replace(modules=cut.modules[experts]) for cut in cuts]
        for index, (cut, stored) in enumerate(zip(batch_cuts, _read_experts(reader, batch_cuts), strict=True)):
            target, first = _view(stacks[index], experts), cut.modules[0].weight
            if isinstance(first, Source):
                _copy(target, first.decode(stored, cut.rows, cut.columns))
                continue
            assert isinstance(target, QuantWeight)
            packed = [module.weight for module in cut.modules if isinstance(module.weight, Packed)]
            order = gptq.input_order(packed, stored["g_idx"], cut.columns) if "g_idx" in stored else None
            gptq.repack(target, first.packing, stored, order, cut.rows, cut.columns)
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


def _allocate(
    module: Stored, shape: tuple[int, ...], columns: range, dtype: torch.dtype, device: torch.device
) -> Matrix:
    """Room for `columns` of matrices stored like this one. `shape` is [out] or [experts, out]."""
    form = module.weight.form
    if form is None:
        return torch.empty(*shape, len(columns), dtype=dtype, device=device)
    if form.within(columns).group < min(form.group, MIN_GROUP):
        raise CheckpointError(f"{module.name} cannot be cut at inputs that are not multiples of 32. Use fewer devices.")
    return form.within(columns).allocate((*shape, len(columns)), device)


def _piece_weights(reader: Reader, weight: Source | Packed) -> int:
    """How many weights to convert at once: a staging buffer's worth, or on a CPU what its cache can hold in fp32."""
    if isinstance(weight, Packed):
        return reader.piece_bytes
    return reader.piece_bytes // (2 if isinstance(weight, Plain) or reader.device.type != "cpu" else 64)


def _read(reader: Reader, entries: dict[str, Entry]) -> dict[str, Tensor]:
    return reader.stacks({kind: [entry] for kind, entry in entries.items()}, {})


def _on_device(module: Stored, rows: range) -> dict[str, Entry]:
    return module.weight.needed() if isinstance(module.weight, Packed) else module.weight.needed(rows)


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


def _load_bias(reader: Reader, cuts: list[Cut], padding: int, dtype: torch.dtype) -> Tensor | None:
    biases = [reader.host_tensor(cut.module.bias) if cut.module.bias else None for cut in cuts]
    if not any(bias is not None and bias.any() for bias in biases):
        return None  # GPTQ writers give zeros to layers that had no bias
    joined = torch.zeros(sum(len(cut.rows) for cut in cuts) + padding, dtype=dtype, device=reader.device)
    start = 0
    for cut, bias in zip(cuts, biases, strict=True):
        if bias is not None:
            bias = bias if cut.module.bias_order is None else bias[cut.module.bias_order]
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


def _view(matrix: Matrix, index: slice | tuple[slice, slice]) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[index]
    zeros = None if matrix.zeros is None else matrix.zeros[index]
    return QuantWeight(matrix.codes[index], matrix.scales[index], zeros, None, matrix.bits)


def _rows(matrix: Matrix, start: int, count: int) -> Matrix:
    rows = slice(start, start + count)
    return _view(matrix, rows if isinstance(matrix, Tensor) else (slice(None), rows))


def _copy(target: Matrix, source: Matrix) -> None:
    for (_, to), (_, tensor) in zip(named_tensors(target), named_tensors(source), strict=True):
        to.copy_(tensor)


def _batches(items: range, size: int) -> Iterator[range]:
    size = max(size, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
