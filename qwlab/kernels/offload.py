"""Fetching experts without the host's help: one kernel picks their lines, and one reads them across the bus."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qwlab.kernels import tiles
from qwlab.kernels.launch import card_of, launch, power_of_two, wait
from qwlab.kernels.route import reroute, sizes
from qwlab.ops.offload import PIECE_BYTES, ExpertCache
from qwlab.spec import ExpertSpec


@triton.jit
def _take_oldest(keys):
    oldest = tl.min(keys)
    return (oldest & (keys.shape[0] - 1)).to(tl.int32), tl.where(keys == oldest, 2**62, keys)


@triton.jit(do_not_specialize=["first", "lines", "keep", "tokens"])
def _choose(table, owners, stamps, tally, missed, inputs, counts, placed, first, lines, keep, tokens,
            STRIDE: tl.constexpr, SHARED: tl.constexpr, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr,
            PICKS: tl.constexpr, PICK_BLOCK: tl.constexpr, LINE_BLOCK: tl.constexpr, WARPS: tl.constexpr,
            PDL: tl.constexpr):  # fmt: skip
    """One program gives a line to every expert that the routers' `inputs` pick, or that has `counts`, or else to all.

    Each miss takes a pass over the pool's stamps. The first two are made while the router still runs.
    """
    every = tl.arange(0, EXPERT_BLOCK)
    wanted = every < EXPERTS
    if inputs is None:  # Otherwise the kernel before is the router, and the pool can be read meanwhile.
        wait(PDL)
    line, now, fetched = tl.load(table + first + every, wanted, 0), tl.load(tally), tl.load(tally + 1)
    pool = tl.arange(0, LINE_BLOCK)
    owner, stamp = tl.load(owners + pool, pool < lines, first), tl.load(stamps + pool, pool < lines, 0)
    guarded = (owner >= tl.maximum(first - EXPERTS, 0)) & (owner < first + EXPERTS)
    keys = tl.where(guarded, 2**62, (stamp + 1) * LINE_BLOCK + pool)
    oldest, keys = _take_oldest(keys)
    second, keys = _take_oldest(keys)
    if inputs is not None:
        wait(PDL)
        wanted = every < 0
        for token in range(tokens):
            ids, _ = reroute(
                inputs + token * STRIDE + 2 * SHARED, EXPERTS, EXPERT_BLOCK, PICKS, PICK_BLOCK, True, WARPS
            )
            picked = (tl.max(ids, 0)[None, :] == every[:, None]) & (tl.arange(0, PICK_BLOCK)[None, :] < PICKS)
            wanted |= tl.max(picked.to(tl.int32), 1) > 0
    if counts is not None:
        each = tl.load(counts + every, wanted, 0)
        wanted = each > 0
    missing = wanted & (line < 0)
    rank, misses = tl.cumsum(missing.to(tl.int32), 0), tl.sum(missing.to(tl.int32))
    line = tl.where(missing, tl.where(rank == 1, oldest, second), line)
    for turn in range(2, misses):
        oldest, keys = _take_oldest(keys)
        line = tl.where(missing & (rank == turn + 1), oldest, line)
    evicted = tl.load(owners + line, missing, -1)
    if inputs is not None or counts is not None:
        now += tl.sum(wanted.to(tl.int32))
    tl.debug_barrier()  # several warps read each of these, and only one writes it
    tl.store(table + evicted, -1, evicted >= 0)
    tl.store(table + first + every, line, missing)
    tl.store(owners + line, first + every, missing)
    tl.store(stamps + line, now * keep, missing | (wanted & (keep != 0)))
    tl.store(missed + rank, every, missing)
    tl.store(missed, misses)
    tl.store(tally, now)
    tl.store(tally + 1, fetched + misses)
    if counts is not None:
        tl.store(placed + every, (line.to(tl.int64) << 32) + each, every < EXPERTS)


@triton.jit
def _piece(pieces, index):
    at = pieces + 4 * index
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit(do_not_specialize_on_alignment=["lines"])
def _copy(pieces, missed, lines, PIECES: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr):
    """The programs take turns at the pieces of the missed experts. Each looks up its next one in advance."""
    words = tl.arange(0, WORDS)
    start, place, stride, size = _piece(pieces, tl.program_id(0) % PIECES)
    wait(PDL)
    for job in range(tl.program_id(0), tl.load(missed) * PIECES, tl.num_programs(0)):
        expert, inside = tl.load(missed + 1 + job // PIECES), words < (size // 16).to(tl.int32) * 4
        source = (start + expert * stride).to(tl.pointer_type(tl.int32))
        target = (place + tl.load(lines + expert) * stride).to(tl.pointer_type(tl.int32))
        start, place, stride, size = _piece(pieces, (job + tl.num_programs(0)) % PIECES)
        tl.store(tl.multiple_of(target, 16) + words, tl.load(tl.multiple_of(source, 16) + words, inside), inside)


def _choose_lines(
    cache: ExpertCache, spec: ExpertSpec, tokens: int, inputs: Tensor | None = None, counts: Tensor | None = None
) -> Tensor | None:
    pool, block = cache.pool, power_of_two(len(cache.pool.stamps))
    warps = min(max(block // 1024, 4), 32)
    placed = None if counts is None else torch.empty_like(counts, dtype=torch.int64)
    launch(
        _choose, (1,), pool.table, pool.owners, pool.stamps, pool.tally, cache.missed, inputs, counts, placed,
        cache.index * spec.count, len(pool.stamps), int(cache.keeps(tokens, spec.picks)), tokens,
        STRIDE=0 if inputs is None else inputs.stride(0), LINE_BLOCK=block, WARPS=warps, num_warps=warps, **sizes(spec),
    )  # fmt: skip
    return placed


def copy_missed(cache: ExpertCache, ahead: bool = False) -> None:
    assert all(source.nbytes // len(source) % 16 == 0 for source, _ in cache.copies)
    programs, warps = tiles.expert_copy(card_of(cache.pieces), ahead)
    launch(
        _copy, (programs,), cache.pieces, cache.missed, cache.lines, PIECES=len(cache.pieces), WORDS=PIECE_BYTES // 4,
        num_warps=warps,
    )  # fmt: skip


def fetch(
    cache: ExpertCache, spec: ExpertSpec, tokens: int, *, inputs: Tensor | None = None, counts: Tensor | None = None
) -> Tensor | None:
    """What the routers' `inputs` or the experts' `counts` want. Returns the latter as `find_tile` takes them."""
    placed = _choose_lines(cache, spec, tokens, inputs, counts)
    copy_missed(cache)
    return placed


def fetch_ahead(cache: ExpertCache, spec: ExpertSpec, tokens: int) -> None:
    """In a long step, wait for all of this block's experts, and start on the next block's."""
    if tokens <= cache.long_step:
        return
    main = None if cache.stream is None else torch.cuda.current_stream()
    if cache.leads:
        _choose_lines(cache, spec, tokens)
        copy_missed(cache)
    elif main is not None:
        main.wait_stream(cache.stream)
    if cache.following:
        _choose_lines(cache.following, spec, tokens)
        if main is not None:
            cache.stream.wait_stream(main)
        with torch.cuda.stream(cache.stream):
            copy_missed(cache.following, ahead=True)
