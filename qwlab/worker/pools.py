"""The memory that sequences live in: pages of keys and values, and slots of recurrent state."""

import torch

from qwlab.memory import MemoryPlan
from qwlab.ops.types import Pages, Slots
from qwlab.spec import CONV_WIDTH, DeltaSpec, ModelSpec
from qwlab.step import ROUND, Step


class Pools:
    """Never cleared: nothing reads what its own sequence has not written."""

    def __init__(self, spec: ModelSpec, plan: MemoryPlan, device: torch.device, dtype: torch.dtype) -> None:
        attention, delta, blocks = spec.attention, spec.delta or DeltaSpec(0, 0, 0, 0), spec.count("delta")
        page = plan.page_size, attention.kv_heads, attention.head_dim
        state = delta.value_heads, delta.value_dim, delta.key_dim
        self.pages = torch.empty(spec.count("attention"), 2, plan.pages, *page, device=device, dtype=dtype)
        self.states = torch.empty(blocks, plan.slots, *state, device=device, dtype=torch.float32)
        self.rings = torch.empty(blocks, plan.slots, CONV_WIDTH, delta.channels, device=device, dtype=dtype)
        journal = self.states.new_empty(blocks, plan.drafting_rows * ROUND, sum(delta.journal_parts))
        self.delta, self.slots = spec.delta, Slots(self.states, self.rings, journal)
        pages, slots = (Pages(*pair) for pair in self.pages), map(Slots, self.states, self.rings, journal)
        self.caches: list[Pages | Slots] = [
            next(pages) if block.mixer == "attention" else next(slots) for block in spec.blocks
        ]

    @property
    def draft_pages(self) -> Pages:
        return Pages(*self.pages[-1])

    def copy(self, step: Step) -> None:
        """One at a time, since a later copy may read or overwrite what an earlier one touched."""
        for source, destination in step.page_copies:
            self.pages[:, :, destination] = self.pages[:, :, source]
        for source, destination in step.slot_copies:
            self.states[:, destination] = self.states[:, source]
            self.rings[:, destination] = self.rings[:, source]
