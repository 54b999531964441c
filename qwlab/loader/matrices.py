"""Stored modules to sliced and fused matrices. Each result is allocated once and then filled in bounded pieces."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from qwlab.errors import CheckpointError
from qwlab.loader.checkpoint import Shape, TensorInfo
from qwlab.loader.inventory import Linear
from qwlab.loader.reader import Reader
from qwlab.ops.quant import Matrix, QuantWeight
from qwlab.ops.weights import Projection, named_tensors


class Cut(NamedTuple):
    """The outputs and inputs that this rank keeps of one module, or of one matrix of every expert."""

    modules: list[Linear]
    rows: range
    columns: range


def load_projection(reader: Reader, cuts: list[Cut], dtype: torch.dtype, *, multiple: int = 1) -> Projection:
    """The cuts side by side, followed by zero rows up to a `multiple` of outputs. Neighbours held alike are fused."""
    runs: list[tuple[object, list[Cut]]] = []
    for cut in cuts:
        source = cut.modules[0].weight
        order = source.order(reader.host_tensor(source.g_idx)[None], cut.columns) if source.g_idx else None
        kind = source.form, None if order is None else order.tolist()
        if not runs or runs[-1][0] != kind:
            runs.append((kind, []))
        runs[-1][1].append(cut)
    padding = -sum(len(cut.rows) for cut in cuts) % multiple
    parts = [_load_matrix(reader, run, dtype, padding if run is runs[-1][1] else 0) for _, run in runs]
    return Projection(tuple(parts), _load_bias(reader, cuts, padding, dtype))


def load_experts(reader: Reader, cuts: list[Cut], dtype: torch.dtype) -> list[Matrix]:
    """The gate, up and down stacks. They are read together, since an expert's matrices are neighbours in the file."""
    count = len(cuts[0].modules)
    stacks = [_allocate(reader, cut, (count, len(cut.rows)), dtype) for cut in cuts]
    orders: dict[int, Tensor] = {}
    expert_bytes = sum(tensor.size for cut in cuts for tensor in cut.modules[0].weight.needed(cut.rows).values())
    size = min(reader.piece_bytes // expert_bytes, *(_piece_rows(reader, cut) // len(cut.rows) for cut in cuts))
    for batch in _batches(range(count), size):
        experts = slice(batch.start, batch.stop)
        batch_cuts = [cut._replace(modules=cut.modules[experts]) for cut in cuts]
        for index, (cut, stored) in enumerate(zip(batch_cuts, _read(reader, batch_cuts), strict=True)):
            if any(kind.startswith("bias") and tensor.any() for kind, tensor in stored.items()):
                name = cut.modules[0].name
                raise CheckpointError(f"{name} or an expert beside it has a non-zero bias, which qwlab does not run.")
            piece = cut.modules[0].weight.decode(stored, cut.rows, cut.columns)
            if (order := _copy(_view(stacks[index], experts), piece)) is not None:
                if index not in orders:
                    # One kernel reads gate and up, so if one has an order, the other has one too.
                    identity = torch.arange(len(cut.columns), dtype=torch.int32, device=reader.device)
                    orders |= {each: identity.repeat(count, 1) for each in ((0, 1) if index < 2 else (2,))}
                orders[index][experts] = order
    return [_with_order(stack, orders.get(index)) for index, stack in enumerate(stacks)]


def _load_matrix(reader: Reader, cuts: list[Cut], dtype: torch.dtype, padding: int) -> Matrix:
    outputs = sum(len(cut.rows) for cut in cuts)
    matrix = _allocate(reader, cuts[0], (outputs + padding,), dtype)
    for _, tensor in named_tensors(_rows(matrix, outputs, padding)):
        tensor.zero_()
    start, needed = 0, None
    for cut in cuts:
        source = cut.modules[0].weight
        for rows in _batches(cut.rows, _piece_rows(reader, cut)):
            if needed != source.needed(rows):  # a format that is stored by input needs the same for any rows
                needed, (stored,) = source.needed(rows), _read(reader, [cut._replace(rows=rows)])
            order = _copy(_rows(matrix, start, len(rows)), source.decode(stored, rows, cut.columns)[0])
            start += len(rows)
    return _with_order(matrix, None if order is None else order.to(reader.device))


def _allocate(reader: Reader, cut: Cut, shape: Shape, dtype: torch.dtype) -> Matrix:
    """`shape` is [out] or [experts, out]."""
    name, form = cut.modules[0].name, cut.modules[0].weight.form
    if form is None:
        return torch.empty(*shape, len(cut.columns), dtype=dtype, device=reader.device)
    if cut.columns.start % form.finest_cut or cut.columns.stop % form.finest_cut:
        raise CheckpointError(f"{name} can be cut only at multiples of {form.finest_cut} inputs. Use fewer devices.")
    return form.within(cut.columns).allocate((*shape, len(cut.columns)), reader.device)


def _piece_rows(reader: Reader, cut: Cut) -> int:
    """How many to convert at once: a staging buffer's worth, or on a CPU what its cache can hold in fp32."""
    source = cut.modules[0].weight
    converted_on_cpu = reader.device.type == "cpu" and (source.form or source.expanded)
    return reader.piece_bytes // (64 if converted_on_cpu else 2) // len(cut.columns)


def _read(reader: Reader, cuts: list[Cut]) -> list[dict[str, Tensor]]:
    """Each cut's tensors, stacked. Those that decide something stay on the host, so that deciding does not wait."""
    on_device: dict[tuple[int, str], list[TensorInfo]] = {}
    on_host: dict[tuple[int, str], list[TensorInfo]] = {}
    for index, cut in enumerate(cuts):
        for module in cut.modules:
            for kind, tensor in module.weight.needed(cut.rows).items():
                on_device.setdefault((index, kind), []).append(tensor)
            if module.weight.g_idx:
                on_host.setdefault((index, "g_idx"), []).append(module.weight.g_idx)
            if module.bias:
                on_host.setdefault((index, f"bias {module.bias.dtype}"), []).append(module.bias)
    tensors = reader.stacks(on_device, on_host)
    return [{kind: tensor for (owner, kind), tensor in tensors.items() if owner == i} for i in range(len(cuts))]


def _load_bias(reader: Reader, cuts: list[Cut], padding: int, dtype: torch.dtype) -> Tensor | None:
    pieces = []
    for (module,), rows, _ in cuts:
        bias = reader.host_tensor(module.bias) if module.bias else torch.zeros(rows.stop, device="cpu")
        pieces.append((bias if module.bias_order is None else bias[module.bias_order])[rows.start : rows.stop])
    joined = torch.cat([*pieces, torch.zeros(padding, device="cpu")])
    return joined.to(reader.device, dtype) if joined.any() else None  # GPTQ writers give zeros to layers with no bias


def _with_order(matrix: Matrix, order: Tensor | None) -> Matrix:
    return matrix if isinstance(matrix, Tensor) else replace(matrix, order=order)


def _view(matrix: Matrix, index: slice | tuple[slice, slice]) -> Matrix:
    return matrix[index] if isinstance(matrix, Tensor) else matrix.map(lambda tensor: tensor[index])


def _rows(matrix: Matrix, start: int, count: int) -> Matrix:
    rows = slice(start, start + count)
    return _view(matrix, rows if isinstance(matrix, Tensor) else (slice(None), rows))


def _copy(target: Matrix, source: Matrix) -> Tensor | None:
    """All but the source's order, which is returned."""
    for (_, to), (_, tensor) in zip(named_tensors(target), named_tensors(_with_order(source, None)), strict=True):
        to.copy_(tensor)
    return source.order if isinstance(source, QuantWeight) else None


def _batches(items: range, size: int) -> Iterator[range]:
    size = max(size, 1)
    return (items[start : start + size] for start in range(0, len(items), size))
