"""The memory that sequences live in: pages of KV cache, and slots of recurrent state."""

import torch
from torch import Tensor

from qwlab.cache.layout import CacheLayout, PoolTensor
from qwlab.memory import DEFERRED_STEPS, MemoryPlan
from qwlab.ops.types import Pages, Slots
from qwlab.spec import DeltaSpec, ModelSpec
from qwlab.step import ROUND, Step


class Pools:
    """Never cleared: nothing reads what its own sequence has not written."""

    def __init__(self, spec: ModelSpec, plan: MemoryPlan, device: torch.device) -> None:
        def allocate(tensors: dict[str, PoolTensor], count: int) -> dict[str, Tensor]:
            return {
                name: torch.empty(layers, count, *shape, dtype=getattr(torch, dtype), device=device)
                for name, (layers, shape, dtype) in tensors.items()
            }

        self.layout, self.delta = CacheLayout.of(spec, plan.page_size, plan.dtype, plan.kv_dtype), spec.delta
        self.paged, self.slotted = allocate(self.layout.pages, plan.pages), allocate(self.layout.slots, plan.slots)
        wide = allocate(self.layout.wide_pages, plan.pages)
        self.wide_pages = Pages(wide["keys"][0], wide["values"][0]) if wide else None
        delta = spec.delta or DeltaSpec(0, 0, 0, 0)
        journal = self.slotted["states"].new_empty(
            spec.count("delta"), plan.drafting_rows * ROUND, sum(delta.journal_parts)
        )
        updates = journal.new_empty(
            len(journal), plan.seats if plan.defers else 0, DEFERRED_STEPS, sum(delta.update_parts)
        )
        # These two have all layers in a first dimension. `caches` has each block's own.
        self.pages, self.slots = Pages(**self.paged), Slots(**self.slotted, journal=journal, updates=updates)
        pages = [Pages(*layer) for layer in zip(*self.pages, strict=True)]
        slots = [Slots(*layer) for layer in zip(*self.slotted.values(), journal, updates, strict=True)]
        self.caches = [pages.pop(0) if block.mixer == "attention" else slots.pop(0) for block in spec.blocks]
        self.draft_caches = pages  # what is left is the draft head's

    def copy(self, step: Step) -> None:
        """One at a time, since a later copy may read or overwrite what an earlier one touched."""
        for copies, tensors in ((step.page_copies, self.paged), (step.slot_copies, self.slotted)):
            for source, destination in copies:
                for tensor in tensors.values():
                    tensor[:, destination] = tensor[:, source]
