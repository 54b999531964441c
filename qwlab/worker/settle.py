"""What the `auto` settings come to for a model and a budget: offloading, drafts and the vision tower."""

from dataclasses import replace

from qwlab.cache.layout import ITEMSIZE
from qwlab.config import Config
from qwlab.errors import ConfigError
from qwlab.loader.metadata import Metadata
from qwlab.loader.rope import stretch
from qwlab.memory import USEFUL_TOKENS, HostWeights, MemoryPlan, choose_dtype, plan_memory, share_of_weights
from qwlab.step import CHUNK


def expected_weights(config: Config, metadata: Metadata, itemsize: int, ranks: int) -> tuple[int, HostWeights | None]:
    """About how many bytes one rank keeps on its device, and what it offloads."""
    spec = metadata.spec
    weights = share_of_weights(spec, metadata.weight_bytes(itemsize), itemsize, ranks)
    if config.expert_offload != "on" or not (blocks := sum(block.ffn == "experts" for block in spec.blocks)):
        return weights, None
    experts = metadata.expert_bytes(itemsize) // ranks
    embedding = 0 if spec.tied_head else spec.vocab_size * spec.hidden_size * itemsize
    host = HostWeights(experts, experts * min(blocks, 2) // blocks, embedding)
    return weights - host.nbytes, host


def plan_ahead(config: Config, metadata: Metadata, ranks: int, free: int | None = None) -> MemoryPlan:
    """One rank's plan, from the model's config alone."""
    dtype = choose_dtype(config, metadata.weight_bytes(4), config.device != "cpu")
    weights, host = expected_weights(config, metadata, ITEMSIZE[dtype], ranks)
    # CUDA's allocator leaves 0.5% among the 35B model's weights, and most of that stays when experts are offloaded.
    gaps = 0 if config.device == "cpu" else (weights + (host.nbytes if host else 0)) // 160
    return plan_memory(
        metadata.spec, config, weight_bytes=weights, dtype=dtype, on_gpu=config.device in ("auto", "cuda"),
        free_bytes=free, unforeseen_bytes=gaps, ranks=ranks, host=host,
    )  # fmt: skip


def settle(config: Config, metadata: Metadata, ranks: int, free: int | None = None) -> tuple[Config, Metadata]:
    """The settings with no `auto` left that decides what is loaded, and the model as they make it."""
    without = _settle_experts(config, metadata, ranks, free)
    if config.image_input == "off" or not (vision := metadata.tower.spec):
        if config.image_input == "on":
            raise ConfigError(f"IMAGE_INPUT is on. {metadata.tower.absent}")
        return without
    vision = replace(vision, most_tokens=min(vision.most_tokens, config.max_image_tokens))
    if config.image_input == "on":
        return _settle_experts(config, replace(metadata, spec=replace(metadata.spec, vision=vision)), ranks, free)
    # The tower comes last, so that it costs no length, drafts, graphs or cached experts, and little of the pools.
    config, metadata = without
    seeing = config, replace(metadata, spec=replace(metadata.spec, vision=vision))
    before, after = (plan_ahead(*choice, ranks, free) for choice in (without, seeing))
    kept = ("max_sequence_length", "step_tokens", "graph_tokens", "defers")
    shares = dict.fromkeys(kept, 1.0) | dict.fromkeys(("seats", "slots", "pages"), 0.9)
    cheap = all(getattr(after, name) >= share * getattr(before, name) for name, share in shares.items())
    return seeing if after.fits and cheap and not after.host else without


def _settle_experts(config: Config, metadata: Metadata, ranks: int, free: int | None) -> tuple[Config, Metadata]:
    if config.quantize != metadata.quantize:
        metadata = replace(metadata, quantize=config.quantize)
    if config.yarn_factor:
        metadata = replace(metadata, spec=stretch(metadata.spec, config.yarn_factor))
    if config.expert_offload == "on" and not metadata.spec.count("experts"):
        raise ConfigError("EXPERT_OFFLOAD is on, but this model has no experts. Set it to auto.")
    resident = config.replace(expert_offload="off")
    offloading = config.replace(expert_offload="on")
    if config.speculation == "auto":  # each draft would fetch experts of its own, and the head would shrink the cache
        offloading.speculation = "off"
    if config.expert_offload == "on":
        return settle_speculation(offloading, metadata, ranks, free)
    choice = settle_speculation(resident, metadata, ranks, free)
    if config.expert_offload == "auto" and config.device in ("auto", "cuda") and metadata.spec.count("experts"):
        other = settle_speculation(offloading, metadata, ranks, free)
        plan, helped = plan_ahead(*choice, ranks, free), plan_ahead(*other, ranks, free)
        wanted = config.max_sequence_length or USEFUL_TOKENS
        if plan.longest_possible < min(wanted, helped.longest_possible):
            return other
    return choice


def settle_speculation(
    config: Config, metadata: Metadata, ranks: int, free: int | None = None
) -> tuple[Config, Metadata]:
    """`auto` takes the best kind of draft that does not shorten the longest sequence; on a CPU, none."""

    def using(kind: str) -> tuple[Config, Metadata]:
        drafted = min(config.draft_vocab_size, metadata.spec.vocab_size) if kind == "mtp" else 0
        spec = replace(metadata.spec, draft_vocab_size=drafted)
        return config.replace(speculation=kind), replace(metadata, spec=spec)

    if config.batch_invariant:
        config = _for_invariance(config, ranks)
    if config.speculation == "mtp" and not metadata.has_draft_head:
        raise ConfigError(
            "SPECULATION is mtp, but this checkpoint has no MTP head that qwlab reads: no tensors named mtp.* in "
            "safetensors files, or nextn.* in a GGUF file. Use ngram or off."
        )
    if config.speculation != "auto":
        return using(config.speculation)
    if config.device not in ("cpu", "mps"):
        length = plan_ahead(*using("off"), ranks, free).max_sequence_length
        for kind in ("mtp", "ngram") if metadata.has_draft_head else ("ngram",):
            if (plan := plan_ahead(*using(kind), ranks, free)).fits and plan.max_sequence_length >= length:
                return using(kind)
    return using("off")


def _for_invariance(config: Config, ranks: int) -> Config:
    """Pages become whole chunks, so that a cached prefix ends where a cold prefill would have ended a chunk."""
    if config.speculation not in ("auto", "off"):
        raise ConfigError("BATCH_INVARIANT runs without drafts. Set SPECULATION=off.")
    if ranks > 2:
        raise ConfigError("BATCH_INVARIANT takes two ranks at most, since a longer sum has no fixed order.")
    if (config.max_num_batched_tokens or CHUNK) < CHUNK:
        raise ConfigError(f"BATCH_INVARIANT needs MAX_NUM_BATCHED_TOKENS of {CHUNK} or more.")
    size = max(config.block_size, CHUNK)
    pages = config.num_gpu_blocks and max(config.num_gpu_blocks * config.block_size // size, 1)
    return config.replace(speculation="off", block_size=size, num_gpu_blocks=pages)
