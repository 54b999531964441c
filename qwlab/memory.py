"""From a budget to a MemoryPlan, by arithmetic alone.

After the fixed costs comes one sequence of the longest length. Up to half of the rest goes to more seats and to
snapshots, and what remains to more pages. Before those, a little is left unused, for adapters. While experts are
offloaded, their cache comes before all of that but a few snapshots.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from qwlab.cache.layout import ITEMSIZE, CacheLayout
from qwlab.config import Config
from qwlab.report import GIB, Report
from qwlab.spec import ModelSpec, VisionSpec
from qwlab.step import CHUNK, MAX_PROMPT_ROWS, MAX_ROW_SNAPSHOTS, ROUND, SCORE_SLICE

# What CUDA holds outside torch's allocator, rounded from an H100's: the bare context, and then with cuBLAS, the
# kernels' code and the graphs.
CONTEXT_BYTES = 520 * 2**20
RUNTIME_BYTES = 900 * 2**20
NCCL_BYTES = GIB  # an allowance for its code and buffers, which has not been measured on two cards
# The sizes of graphs with prefills. A tight budget has few, for one prefill alone. Others also have mixed steps.
FEW_GRAPHS = (16, 64, 128, 256, 512, 768, 1024)
MANY_GRAPHS = (16, 64, *range(128, 1281, 128), 1536, 1792, 2048, 2112, 2304)
GRAPH_PREFILLS = 16  # in a mixed step
GRAPH_BYTES = 4 * 2**20  # what the driver keeps for each graph beyond the few
DEFERRING_ROWS, DEFERRED_STEPS = 16, 16  # a batch of this many writes its recurrent states only once in that many steps
DRAFTING_ROWS = 8  # a larger batch does not speculate: its steps are no longer waiting on the weights alone
ADAPTER_BYTES = 160 * 2**20  # left free for each slot: nearly twice a rank of 16 on every module of the 35B model
ADAPTER_GRAPH_BYTES = 128 * 2**20  # an allowance for the graphs that run with adapters
IMAGE_GRAPH_BYTES = 96 * 2**20  # and for those that run after an image
MOST_SEATS = 256  # unless more are asked for
CPU_POOL_BYTES = 4 * GIB
TYPICAL_TOKENS = 2048  # with no limit set, each seat that was asked for is given room for this many
USEFUL_TOKENS = 32_768  # with no length set, experts are offloaded to make room for this many
OFFLOADING_SNAPSHOTS = 3  # a long prompt's last ones
OFFLOADING_PROMPT_ROWS = 8  # there are seldom more seats than that, and the cache has a use for their workspace
OFFLOADING_ADAPTER_GRAPH_BYTES = 12 * GRAPH_BYTES  # and so there are few graphs


class HostWeights(NamedTuple):
    """What offloading takes off one card."""

    expert_bytes: int
    least_cache_bytes: int
    embedding_bytes: int  # a step reads only its own tokens' lines

    @property
    def nbytes(self) -> int:
        return self.expert_bytes + self.embedding_bytes


def prompt_rows(host: HostWeights | None) -> int:
    """How many prefills, with all their snapshots, a step's workspace is planned for."""
    return OFFLOADING_PROMPT_ROWS if host else MAX_PROMPT_ROWS


def adapter_graph_bytes(host: HostWeights | None) -> int:
    return OFFLOADING_ADAPTER_GRAPH_BYTES if host else ADAPTER_GRAPH_BYTES


def describe_offload(host_bytes: int, expert_share: float) -> str:
    size = f"{host_bytes / GIB:.2f} GiB" if host_bytes >= GIB // 8 else f"{host_bytes / 2**20:.1f} MiB"
    return f"{size} of weights are in host memory, and the expert cache holds {expert_share:.0%} of the experts."


@dataclass(frozen=True, repr=False)
class MemoryPlan(Report):
    """How one device's memory divides. If it does not fit, `problem` says what to change."""

    budget_bytes: int | None  # None: no limit is known
    parts: dict[str, int]
    page_size: int
    pages: int
    seats: int
    slots: int  # one a seat, and the rest for snapshots; 0 for a model with no recurrent state
    step_tokens: int
    max_sequence_length: int
    longest_possible: int  # with the whole pool given to one sequence
    problem: str | None = None
    ranks: int = 1  # each has this plan
    speculation: str = "off"  # or mtp or ngram
    dtype: str = "bfloat16"
    graph_tokens: int = FEW_GRAPHS[-1]  # the largest step that is replayed as a graph
    invariant: bool = False  # BATCH_INVARIANT
    kv_dtype: str = "auto"  # or fp8
    host: HostWeights | None = None  # not among the parts
    over_budget: bool = False  # the problem is memory, and not a conflict of settings

    @property
    def host_bytes(self) -> int:
        return self.host.nbytes if self.host else 0

    @property
    def expert_share(self) -> float:
        """Of the routed experts, how many the card has room for."""
        return self.parts["expert cache"] / self.host.expert_bytes if self.host else 1.0

    @property
    def lone_graphs(self) -> list[int]:
        sizes = MANY_GRAPHS[:-2] if self.graph_tokens > FEW_GRAPHS[-1] else FEW_GRAPHS
        return [n for n in sizes if n <= self.graph_tokens]

    @property
    def mixed_graphs(self) -> list[int]:
        roomy = self.graph_tokens > FEW_GRAPHS[-1] and self.seats > 1
        return [n for n in MANY_GRAPHS if roomy and 64 <= n <= self.graph_tokens]

    @property
    def defers(self) -> bool:
        return "deferred updates" in self.parts

    @property
    def drafting_rows(self) -> int:
        return 0 if self.speculation == "off" else min(DRAFTING_ROWS, self.seats, self.step_tokens // ROUND)

    @property
    def fits(self) -> bool:
        return self.problem is None

    @property
    def total_bytes(self) -> int:
        return sum(self.parts.values())

    def records(self) -> list[dict[str, Any]]:
        return [{"part": part, "bytes": size, "GiB": round(size / GIB, 2)} for part, size in self.parts.items()]

    def headline(self) -> str:
        budget = "" if self.budget_bytes is None else f" of a budget of {self.budget_bytes / GIB:.2f} GiB"
        if self.ranks > 1:
            budget += f" for each of {self.ranks} ranks"
        if self.problem and not self.over_budget:
            return f"Does not fit: {self.problem}"
        if self.problem:
            return f"Does not fit: needs {self.total_bytes / GIB:.2f} GiB{budget}. {self.problem}"
        snapshots = f", {self.slots - self.seats} snapshots" if self.slots else ""
        narrow = " of FP8 pages" if self.kv_dtype == "fp8" else ""
        offloaded = f"\n{describe_offload(self.host_bytes, self.expert_share)}" if self.host else ""
        return (
            f"Fits: {self.total_bytes / GIB:.2f} GiB{budget}.\nSequences of up to {self.max_sequence_length:,} tokens "
            f"({self.longest_possible:,} would fit), {self.seats} at a time.\n"
            f"{self.pages * self.page_size:,} tokens in the pool{narrow}{snapshots}, "
            f"{self.step_tokens:,} tokens a step. Speculation: {self.speculation}.{offloaded}"
        )


def activation_bytes(spec: ModelSpec, tokens: int, prefills: int, itemsize: int) -> int:
    """The most that a step's temporaries take at once, with a quarter more for the allocator's gaps."""
    hidden, attention = spec.hidden_size, spec.attention
    queries = attention.heads * attention.head_dim
    widths = [3 * spec.dense_width, (3 + attention.gated) * queries + 2 * attention.kv_heads * attention.head_dim]
    needs = [tokens * width * itemsize for width in widths]
    needs[1] += 8192 * queries // attention.kv_heads * 4  # the splits of decoding rows
    if experts := spec.experts:
        width = experts.picks * (experts.width + hidden) + 3 * experts.shared_width + 3 * experts.count + hidden
        needs.append(tokens * width * itemsize)
    if delta := spec.delta:
        chunks = tokens // CHUNK + prefills * (1 + MAX_ROW_SNAPSHOTS)
        width = 2 * (delta.channels + delta.value_heads * (delta.value_dim + 1))
        needs.append((tokens * width + chunks * delta.value_heads * CHUNK * (2 * CHUNK + 2)) * itemsize)
    return (max(needs) + 4 * tokens * hidden * itemsize) * 5 // 4


def tower_activation_bytes(spec: VisionSpec, itemsize: int) -> int:
    """The same for the tower and the largest image. It has ended before the step's other temporaries are made."""
    pixels = 3 * spec.patch**2 * (5 + itemsize * (2 + spec.frames))
    attention = spec.width * (8 + 8 * itemsize)  # queries and keys turn in fp32
    widest = max(pixels, attention, 2 * (spec.mlp_width + spec.width) * itemsize)
    return (
        (spec.most_tokens * spec.merge**2 * (widest + spec.width * itemsize) + spec.positions * spec.width * 4) * 3 // 2
    )


def share_of_weights(spec: ModelSpec, whole_bytes: int, itemsize: int, ranks: int) -> int:
    """About what one rank holds. The embedding, the routers and spare key-value heads are copied; the rest is split."""
    rows = spec.vocab_size + (spec.count("experts") * spec.experts.count if spec.experts else 0)
    if ranks > spec.attention.kv_heads:
        spare = 2 * spec.attention.head_dim * (ranks - spec.attention.kv_heads)
        whole_bytes += spec.count("attention") * spare * spec.hidden_size * itemsize
    copied = rows * spec.hidden_size * itemsize
    return copied + (whole_bytes - copied) // ranks


def plan_memory(
    spec: ModelSpec,
    config: Config,
    *,
    weight_bytes: int,
    dtype: str,
    on_gpu: bool,
    free_bytes: int | None = None,
    unforeseen_bytes: int = 0,
    ranks: int = 1,
    host: HostWeights | None = None,
) -> MemoryPlan:
    """One rank's plan, from the whole model's spec and that rank's `weight_bytes`, less those on the `host`.

    `free_bytes` is what the card has free besides our context; `unforeseen_bytes` corrects an earlier plan.
    """
    spec, itemsize = spec.share(ranks), ITEMSIZE[dtype]
    limits = [] if free_bytes is None else [free_bytes + CONTEXT_BYTES]
    if config.max_gpu_memory_gb is not None:
        limits.append(int(config.max_gpu_memory_gb * GIB))
    budget = min(limits) - int(config.safety_margin_gb * GIB) if on_gpu and limits else None
    # Smaller steps are slower but need less workspace, which a tight budget can spend on length.
    choices = [config.max_num_batched_tokens] if config.max_num_batched_tokens else [8192, 2048] if on_gpu else [512]
    plans, speculation = [], "off" if config.speculation == "auto" else config.speculation
    for tokens, graphs in product(choices, (MANY_GRAPHS, FEW_GRAPHS) if on_gpu and not host else (FEW_GRAPHS,)):
        graph_tokens = min(tokens, graphs[-1])
        fixed = {"weights": weight_bytes}
        if host:
            fixed["expert cache"] = host.least_cache_bytes
        workspace = activation_bytes(spec, tokens, prompt_rows(host), itemsize)
        scoring = (2 * SCORE_SLICE * spec.vocab_size * 4 + tokens * spec.hidden_size * itemsize) * 5 // 4
        if spec.vision:
            workspace = max(workspace, tower_activation_bytes(spec.vision, itemsize))
            fixed["vision tower"] = sum(map(math.prod, spec.vision.shapes().values())) * itemsize
            fixed["vision tower"] += IMAGE_GRAPH_BYTES if on_gpu else 0
        fixed["workspace"] = max(workspace, scoring) + unforeseen_bytes
        if speculation != "off":
            journal = spec.count("delta") * sum(spec.delta.journal_parts) if spec.delta else 0
            fixed["speculation"] = DRAFTING_ROWS * ROUND * (journal + spec.vocab_size) * 4
        if on_gpu:
            # They take about one step's temporaries. What is left to spare would cost an offloading engine speed.
            fixed["graphs"] = 64 * 2**20 + activation_bytes(spec, graph_tokens, 1, itemsize) * (9 if host else 16) // 8
            if graph_tokens > FEW_GRAPHS[-1]:
                fixed["graphs"] += (2 * len(MANY_GRAPHS) - len(FEW_GRAPHS)) * GRAPH_BYTES
            fixed["CUDA runtime"] = RUNTIME_BYTES + (NCCL_BYTES if ranks > 1 and config.collectives != "gloo" else 0)
        plan = _divide(spec, config, budget, fixed, tokens, dtype, on_gpu, ranks, host)
        plans.append(replace(plan, speculation=speculation, dtype=dtype, graph_tokens=graph_tokens))
    enough = USEFUL_TOKENS if host else spec.max_positions

    def merit(plan: MemoryPlan) -> tuple[bool, int, bool]:
        """Offloading pays for each step, so they should be long, unless a chat would then be read anew at each turn."""
        length = min(plan.max_sequence_length, enough) if plan.fits else plan.longest_possible
        return plan.fits, length, bool(host) and plan.slots > plan.seats

    return max(plans, key=merit)


def _divide(
    spec: ModelSpec,
    config: Config,
    budget: int | None,
    fixed: dict[str, int],
    tokens: int,
    dtype: str,
    on_gpu: bool,
    ranks: int,
    host: HostWeights | None,
) -> MemoryPlan:
    layout, itemsize = CacheLayout.of(spec, config.block_size, dtype, config.kv_cache_dtype), ITEMSIZE[dtype]
    page_size, token_bytes, slot_bytes = layout.page_size, layout.token_bytes, layout.slot_bytes
    wanted = config.max_sequence_length or spec.max_positions
    position_bytes, seat_bytes = spec.attention.rope.dims * 4, _seat_bytes(spec, wanted // page_size, itemsize, ranks)
    ceiling = (config.num_gpu_blocks or 2**40) * page_size

    # First the seats and snapshots that were asked for.
    seats, snapshots = config.max_num_seqs or 1, config.max_snapshots or 0
    if not (config.prefix_cache and slot_bytes):
        snapshots = 0
    room = (2**60 if budget is None else budget) - sum(fixed.values())
    room -= seats * (seat_bytes + slot_bytes) + snapshots * slot_bytes

    # Then one sequence of the longest length.
    affordable = max(room // (token_bytes + position_bytes) // page_size * page_size, 0)
    longest = min(affordable, ceiling, spec.max_positions)
    length = wanted
    if not config.max_sequence_length:
        length = min(longest, max(affordable * 7 // 8, page_size) if on_gpu else CPU_POOL_BYTES // max(token_bytes, 1))
        if host and on_gpu:
            beside_all = (room - host.expert_bytes) // (token_bytes + position_bytes)
            length = min(longest, max(USEFUL_TOKENS, beside_all * 7 // 8))
    pages = -(-length // page_size)
    room -= pages * page_size * token_bytes + length * position_bytes

    # Some is left for adapters. With no limit set, most of a large card is left alone.
    if budget is not None and config.max_adapters:
        one = min(room // 2, ADAPTER_BYTES + adapter_graph_bytes(host))
        spare = room - (host.expert_bytes if host else 0)
        room -= min(max(spare // 8, one, 0), config.max_adapters * ADAPTER_BYTES + adapter_graph_bytes(host))
    if host:
        saving = config.prefix_cache and config.max_snapshots is None
        kept = OFFLOADING_SNAPSHOTS * slot_bytes if saving else 0
        most = host.expert_bytes if on_gpu else host.expert_bytes // 2  # a CPU gains nothing, and only shows the idea
        cached = max(min(room - kept, most - host.least_cache_bytes), 0)
        fixed, room = fixed | {"expert cache": host.least_cache_bytes + cached}, room - cached
    if not (on_gpu and config.max_gpu_memory_gb):
        asked = (config.max_num_seqs or 0) * min(length, TYPICAL_TOKENS) * token_bytes
        room = min(room, max(2 * GIB, fixed["weights"] // 3 if on_gpu else 0) + asked)

    # Up to half of the rest goes to seats and snapshots, and what remains to pages that the seats could use.
    most_seats = min(MOST_SEATS if on_gpu else 16, tokens)
    share = room if host and fixed["expert cache"] < host.expert_bytes and on_gpu else room // 2
    more, spare = _more_seats_and_snapshots(config, max(share, 0), seat_bytes, slot_bytes, most_seats)
    room -= more * (seat_bytes + slot_bytes) + spare * slot_bytes
    seats, snapshots = seats + more, snapshots + spare
    updates = seats * DEFERRED_STEPS * spec.count("delta") * sum(spec.delta.update_parts) * 4 if spec.delta else 0
    if on_gpu and not config.batch_invariant and seats >= 2 * DEFERRING_ROWS and 0 < updates <= room * 3 // 4:
        fixed, room = fixed | {"deferred updates": updates}, room - updates
    pages = min(pages + max(room, 0) // max(page_size * token_bytes, 1), max(seats, 4) * pages, ceiling // page_size)

    slots = seats + snapshots if slot_bytes else 0
    parts = fixed | {
        "pages": pages * page_size * token_bytes,
        "state": slots * slot_bytes,
        "tables": seats * seat_bytes + length * position_bytes,
    }
    plan = MemoryPlan(budget, parts, page_size, pages, seats, slots, tokens, length, longest, ranks=ranks)
    plan = replace(plan, invariant=config.batch_invariant, kv_dtype=config.kv_cache_dtype, host=host)
    if (problem := _problem(plan, spec, config, ceiling)) or 0 < length <= longest:
        return replace(plan, problem=problem)
    return replace(plan, over_budget=True, problem=f"There is room for {longest:,} tokens.")


def _seat_bytes(spec: ModelSpec, pages: int, itemsize: int, ranks: int) -> int:
    """One seat's lines in the worker's tables."""
    logits, bias, seen, allowed = spec.vocab_size * 4, spec.vocab_size * 4, spec.vocab_size, spec.vocab_size // 8
    size = logits + bias + seen + allowed + 4 * (pages + 128)  # the last is its page table and its settings
    # Its steering vectors and masks, which are allocated on first use.
    size += len(spec.blocks) * (spec.hidden_size + (spec.experts.count if spec.experts else 0)) * itemsize
    if ranks > 1:
        size += spec.vocab_size * 4  # the logits again, as they are gathered
    return size


def _more_seats_and_snapshots(
    config: Config, room: int, seat_bytes: int, slot_bytes: int, most_seats: int
) -> tuple[int, int]:
    """Of each that no setting fixes: up to four snapshots first, then a snapshot to every three seats, or eight."""
    automatic = config.prefix_cache and slot_bytes and config.max_snapshots is None
    spare = min(room // slot_bytes, 4) if automatic else 0
    more = 0
    if not config.max_num_seqs:
        each = seat_bytes + slot_bytes * (4 if automatic else 3) // 3
        more = min((room - spare * slot_bytes) // each, most_seats - 1)
    if automatic:
        seats = (config.max_num_seqs or 1) + more
        spare = min((room - more * (seat_bytes + slot_bytes)) // slot_bytes, max(seats // 3, 8))
    return more, spare


def _problem(plan: MemoryPlan, spec: ModelSpec, config: Config, ceiling: int) -> str | None:
    length = plan.max_sequence_length
    if length > spec.max_positions:
        source = config.source("max_sequence_length")
        where = {"argument": "", "environment": " in the environment"}.get(source, f" in {source}")
        model = f"the model has only {spec.max_positions:,} positions"
        return f"MAX_SEQUENCE_LENGTH is {length:,}, but {model}. Lower it{where}."
    if length > ceiling:
        return (
            f"MAX_SEQUENCE_LENGTH is {length:,}, but NUM_GPU_BLOCKS x BLOCK_SIZE is only {ceiling:,} tokens. "
            "Lower the first or raise NUM_GPU_BLOCKS."
        )
    if plan.seats > plan.step_tokens:
        return f"MAX_NUM_SEQS ({plan.seats}) must not be above MAX_NUM_BATCHED_TOKENS ({plan.step_tokens})."
    if "speculation" in plan.parts and plan.step_tokens < ROUND:
        return f"Speculation needs MAX_NUM_BATCHED_TOKENS of {ROUND} or more. Raise it, or set SPECULATION=off."
    return None


def advice_on_seats(plan: MemoryPlan, config: Config) -> str | None:
    """Which setting would let many more sequences run at once, if the budget has room for them."""
    if plan.budget_bytes is None or config.max_num_seqs:
        return None
    if plan.expert_share < 1:
        return "While experts are offloaded, their cache comes first. MAX_NUM_SEQS gives some of it to more seats."
    each = plan.parts["state"] // (plan.slots or 1) + plan.parts["tables"] // plan.seats
    spare_pages = plan.parts["pages"] * (1 - plan.max_sequence_length / (plan.pages * plan.page_size))
    most = min(plan.seats + int(plan.budget_bytes - plan.total_bytes + spare_pages) // (2 * each), MOST_SEATS)
    if most < max(1.5 * plan.seats, plan.seats + 8):
        return None
    return (
        f"{plan.seats} sequences run at a time. MAX_NUM_SEQS={most} would serve many at once faster; "
        f"each seat takes {each / 2**20:.0f} MiB."
    )


def choose_dtype(config: Config, fp32_weight_bytes: int, accelerated: bool) -> str:
    """Never float16 unless asked: these models' activations can pass its range. Most CPUs are quicker in fp32."""
    if config.dtype != "auto":
        return config.dtype
    return "bfloat16" if accelerated or fp32_weight_bytes > 8 * GIB else "float32"
