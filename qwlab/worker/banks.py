"""This rank's slices of all loaded adapters, stacked into one Bank for each projection that any of them touches."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qwlab.errors import BudgetError
from qwlab.loader.lora import Pairs
from qwlab.model.decoder import Decoder
from qwlab.model.layers import Part
from qwlab.ops.weights import Bank, ExpertWeights, Origin, Projection
from qwlab.worker.device import release_memory

LINE_MULTIPLE = 16
ALIGNMENT = 256  # bytes


def install_banks(model: Decoder, adapters: Mapping[int, Pairs], spare_bytes: int | None) -> int:
    """Replace the model's banks by those of `adapters`, keyed by slot. Returns the bytes on the fullest rank.

    They are built on the host, and the old ones go before the new ones come, so the device never holds both.
    """
    parts = [part for part in model.blocks.modules() if isinstance(part, Part)]
    stacks = {
        (part, name): stack
        for part in parts
        for name, origins, outputs in _projections(part)
        if (stack := _stack(origins, outputs, adapters))
    }
    sizes = [-(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for stack in stacks.values() for tensor in stack]
    most = model.comm.most(sum(sizes))
    if spare_bytes is not None and most > spare_bytes:
        raise BudgetError(
            f"The adapters would take {most / 2**20:,.0f} MiB, but the budget has {spare_bytes / 2**20:,.0f} MiB for "
            "them. Remove an adapter, or start the engine with a lower NUM_GPU_BLOCKS or MAX_SEQUENCE_LENGTH, or a "
            "higher MAX_GPU_MEMORY_GB or MAX_ADAPTERS."
        )
    for part in parts:
        part.banks = {}
    release_memory()
    try:  # one allocation, which leaves no gaps and returns to the card whole
        block = torch.empty(sum(sizes), dtype=torch.uint8, device=model.embedding.device)
    except torch.OutOfMemoryError:
        block = None
    if model.comm.most(int(block is None)) or block is None:
        raise BudgetError(
            f"The card has no {most / 2**20:,.0f} MiB free for adapters; is another program taking memory?"
        )
    pieces = iter(block.split(sizes))
    for (part, name), stack in stacks.items():
        part.banks[name] = Bank(*(next(pieces)[: t.nbytes].view(t.dtype).view(t.shape).copy_(t) for t in stack))
    return most


def _projections(part: Part) -> Iterator[tuple[str, tuple[Origin, ...], int]]:
    """Each one's key in `Part.banks`, its origins, and its outputs with any padding."""
    for name, value in vars(part.weights).items():
        if isinstance(value, Projection):
            yield name, value.origins, value.outputs
    if isinstance(part.weights, ExpertWeights) and part.weights.shared_down is not None:
        yield "shared_down", part.weights.shared_origins, part.weights.shared_down.shape[0]


def _stack(origins: tuple[Origin, ...], outputs: int, adapters: Mapping[int, Pairs]) -> tuple[Tensor, ...]:
    """A Bank's fields, or none. A module whose outputs lie in several pieces has one set of lines for them all."""
    modules = dict.fromkeys(origin.module for origin in origins)
    used = [(slot, name, pairs[name]) for slot, pairs in sorted(adapters.items()) for name in modules if name in pairs]
    if not used:
        return ()
    count = -(-sum(len(pair.a) for *_, pair in used) // LINE_MULTIPLE) * LINE_MULTIPLE
    like, columns = used[0][2].a, origins[0].columns
    a, b = like.new_zeros(count, len(columns)), like.new_zeros(outputs, count)
    owners, lines = like.new_full((count,), -1, dtype=torch.int32), slice(0, 0)
    for slot, name, pair in used:
        lines, first = slice(lines.stop, lines.stop + len(pair.a)), 0
        a[lines], owners[lines] = pair.a[:, columns.start : columns.stop], slot
        for module, rows, _ in origins:
            if module == name:
                b[first : first + len(rows), lines] = pair.b[rows.start : rows.stop]
            first += len(rows)
    return a, b, owners
