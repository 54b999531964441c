"""What `status()` and `memory()` return."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from qwlab.engine.runtime import Runtime
from qwlab.memory import describe_offload
from qwlab.report import GIB, Report


@dataclass(frozen=True, repr=False)
class Status(Report):
    state: str  # new, ready or closed; with several ranks also stalled or failed
    model: str
    family: str | None = None
    device: str | None = None
    dtype: str | None = None
    kernels: str | None = None
    graphs: int = 0
    prefix_cache: bool = False
    speculation: str = "off"
    image_input: bool = False
    max_sequence_length: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    sequences: int = 0  # ids that have not been freed
    sessions: int = 0
    running: int = 0
    waiting: int = 0
    admitting: bool = False  # False between the high watermark and the low one
    adapters: tuple[str, ...] = ()
    problem: str | None = None  # why it has stalled or failed

    def headline(self) -> str:
        return f"{self.model}: {self.state}" + (f". {self.problem}" if self.problem else "")

    def records(self) -> list[dict[str, Any]]:
        return [asdict(self)]

    def shown(self) -> list[dict[str, Any]]:
        items = list(asdict(self).items())[2:-1] if self.state == "ready" else []
        return [{"name": name, "value": value} for name, value in items]


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    budget_bytes: int | None
    parts: dict[str, int]  # set aside at start-up, so only "adapters" and "encoders" change
    pages: int
    running_pages: int
    evictable_pages: int  # of parked sequences and cached prefixes
    slots: int
    used_slots: int
    snapshots: int
    snapshot_bytes: int
    host_bytes: int = 0  # of offloaded weights; not among the parts
    expert_share: float = 1.0  # that the card has room for
    expert_hit_rate: float | None = None  # since the trace was last cleared

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    @property
    def occupancy(self) -> float:
        return self.running_pages / self.pages


@dataclass(frozen=True, repr=False)
class Memory(Report):
    devices: tuple[DeviceMemory, ...]
    high_watermark: float
    low_watermark: float

    @property
    def total_bytes(self) -> int:
        return sum(device.total_bytes for device in self.devices)

    def headline(self) -> str:
        lines = []
        for d in self.devices:
            budget = f" of a budget of {d.budget_bytes / GIB:.2f} GiB" if d.budget_bytes else ""
            slots = f" Slots: {d.used_slots} of {d.slots}, {d.snapshots} of them snapshots." if d.slots else ""
            lines.append(
                f"{d.device}: {d.total_bytes / GIB:.2f} GiB{budget}. Pages: {d.running_pages:,} running and "
                f"{d.evictable_pages:,} evictable of {d.pages:,}.{slots}"
            )
            if d.host_bytes:
                hits = "" if d.expert_hit_rate is None else f" Its hit rate is {d.expert_hit_rate:.0%}."
                lines.append(describe_offload(d.host_bytes, d.expert_share) + hits)
        return "\n".join(lines)

    def records(self) -> list[dict[str, Any]]:
        """`in_use` is the share of a pool that holds something, evictable or not."""
        rows = []
        for d in self.devices:
            shares = {"pages": (d.running_pages + d.evictable_pages) / d.pages, "state": d.used_slots / (d.slots or 1)}
            rows += [
                {"device": d.device, "part": part, "bytes": size, "GiB": size / GIB, "in_use": shares.get(part, 1.0)}
                for part, size in d.parts.items()
            ]
        return rows


def status_of(runtime: Runtime, sequences: int) -> Status:
    worker, scheduler, plan = runtime.worker, runtime.loop.scheduler, runtime.plan
    problem = worker.problem()
    return Status(
        problem.state if problem else "ready",
        runtime.name,
        family=worker.spec.family,
        device=worker.description,
        dtype=plan.dtype,
        kernels=worker.ops.name,
        graphs=worker.graph_count,
        prefix_cache=scheduler.cache.reuse,
        speculation=plan.speculation,
        image_input=worker.spec.vision is not None,
        max_sequence_length=plan.max_sequence_length,
        max_num_seqs=plan.seats,
        max_num_batched_tokens=plan.step_tokens,
        sequences=sequences,
        sessions=len(runtime.sessions),
        running=len(scheduler.running),
        waiting=len(scheduler.waiting),
        admitting=not (scheduler.paused and scheduler.running),
        adapters=tuple(runtime.adapters.loaded),
        problem=problem.message if problem else None,
    )


def memory_of(runtime: Runtime) -> Memory:
    """Takes no lock, so that a display in another thread never waits for a step."""
    config, plan, cache = runtime.config, runtime.plan, runtime.cache
    banks = {"adapters": runtime.adapters.nbytes} if runtime.adapters.loaded else {}
    banks |= {"encoders": runtime.encoders.nbytes} if runtime.encoders.nbytes else {}
    device = DeviceMemory(
        "",
        plan.budget_bytes,
        dict(plan.parts),
        plan.pages,
        running_pages=cache.pool.pinned,
        evictable_pages=plan.pages - cache.pool.pinned - len(cache.pool.free),
        slots=plan.slots,
        used_slots=plan.slots - len(cache.free_slots),
        snapshots=len(cache.snapshots),
        snapshot_bytes=len(cache.snapshots) * plan.parts["state"] // (plan.slots or 1),
        host_bytes=plan.host_bytes,
        expert_share=plan.expert_share,
        expert_hit_rate=runtime.trace.expert_hit_rate,
    )
    each = runtime.worker.device_parts.items()
    devices = tuple(replace(device, device=name, parts=parts | banks) for name, parts in each)
    return Memory(devices, config.high_watermark, config.low_watermark)
