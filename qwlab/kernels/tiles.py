"""Tile sizes by shape and card, timed on an H100. Autotuning would rerun kernels that write state."""

import math

from qwlab.kernels.launch import Card, ceil_div, power_of_two

Tile = dict[str, int]

FEW_TOKENS = 3  # up to here experts are computed pick by pick, without grouping
CUBLAS_AFTER = 32  # tokens; up to here our own plain products win, since they overlap their neighbours
MOST_SPLITS = 128
LONG_SPAN = 128  # inputs that share a scale; with fewer, a step of `quantised_product` would be mostly overhead
DELTA_DEFER = {"BLOCK_V": 32, "num_warps": 2}
DELTA_FLUSH = {"BLOCK_V": 32, "num_warps": 2}
CONVOLVE = {"BLOCK": 64, "num_warps": 8}
ROOMY = 200_000  # bytes of shared memory: Hopper has more, Ampere and Ada less


def _fewer_rows(rows: int, bits: int, coding: str) -> int:
    """2-bit and IQ4 codes need more registers for each row, and would spill. Not timed."""
    return max(rows // (4 if bits == 2 or coding == "iq4" else 1), 1)


def fuses(n: int, k: int, span: int) -> bool:
    """Whether one token does without the matrix units. Every program then converts all inputs, and redoes a norm."""
    return span < LONG_SPAN or k <= 4096 or n * k <= 2**25


def matvec(card: Card, n: int, k: int, bits: int, coding: str) -> Tile:
    block_k = min(power_of_two(k), 4096)
    if not card.capability:
        return {"ROWS": 256, "BLOCK_K": min(block_k, 128)}
    if 4096 < k < 8192 and math.gcd(k, 4096) in (1024, 2048):  # the last block would be mostly empty
        return {"ROWS": 4, "BLOCK_K": 1024, "num_warps": 4} if bits == 16 else _long_codes(k, bits, coding)
    weights = 8192 if k < 2048 or bits < 16 else 2048 if n >= 2048 else 16384 if k == 2048 else 4096
    rows = _fewer_rows(weights * (16 // bits) // block_k, bits, coding)
    return {"ROWS": min(rows, 16 if k > 128 else 64), "BLOCK_K": block_k, "num_warps": min(bits, 4)}


def _long_codes(k: int, bits: int, coding: str) -> Tile:
    block_k = math.gcd(k, 2048)
    return {"ROWS": _fewer_rows(4, bits, coding), "BLOCK_K": block_k, "num_warps": max(block_k * bits // 4096, 1)}


def _expert_warps(tokens: int, bits: int) -> int:
    return 2 if tokens == 1 and bits == 8 else bits // 2


def expert_gate_up(card: Card, tokens: int, k: int, bits: int, coding: str) -> Tile:
    rows = 64 if not card.capability else max(_fewer_rows((16 if tokens == 1 else 32) // bits, bits, coding), 2)
    return {"ROWS": rows, "BLOCK_K": min(power_of_two(k), 2048), "num_warps": _expert_warps(tokens, bits)}


def expert_down(card: Card, tokens: int, k: int, bits: int, coding: str) -> Tile:
    rows = 64 if not card.capability else max(_fewer_rows((16 if tokens == 1 else 32) // bits, bits, coding), 2)
    return {"ROWS": rows, "BLOCK_K": min(power_of_two(k), 4096), "num_warps": _expert_warps(tokens, bits)}


def expert_copy(card: Card, ahead: bool) -> tuple[int, int]:
    """Programs and their warps. A copy that runs beside the step's kernels leaves them nearly all the processors."""
    return min(8 if ahead else 64, card.processors), 8


def _ahead(n: int, k: int) -> int:
    """How much of each row to prefetch. More than this of a large matrix holds up the kernel before."""
    return k if n * k <= 2**23 else min(k, 2**21 // n // 64 * 64)


def skinny(card: Card, tokens: int, n: int, k: int) -> Tile | None:
    """For a plain matrix with too few rows to fill the card in tiles of 64."""
    suits = card.invariant == "decode" if card.invariant else tokens <= 16
    if not suits or n > 32 * card.processors or k % 256:
        return None
    block_k = math.gcd(k // 4, 128)
    return {
        "BLOCK_N": 16,
        "BLOCK_T": 16,
        "BLOCK_K": block_k,
        "AHEAD": _ahead(n, k),
        "num_stages": 5 if card.shared_bytes > ROOMY else 3,
        "num_warps": 4,
    }


def quantised_skinny(card: Card, tokens: int, n: int, k: int, span: int) -> Tile | None:
    slices = math.gcd(k // span, 4 if tokens > 1 else 8 if n < 8192 else 4 if n < 32768 else 2)
    if card.invariant or tokens > 16 or slices == 1 or span < LONG_SPAN:
        return None
    block_t = max(power_of_two(tokens), 8 // slices)
    return {"BLOCK_N": 64 // slices, "BLOCK_T": block_t, "SLICES": slices, "num_stages": 3, "num_warps": 4}


def matmul(card: Card, tokens: int, n: int, k: int, span: int, gated: bool, routed: bool) -> Tile:
    """`tokens` is the mean for one expert; `span` is 0 for plain weights."""
    if not routed and not span and tokens > 64:  # only where cuBLAS will not do
        return {"BLOCK_N": 128, "BLOCK_T": 128, "BLOCK_K": math.gcd(k, 64), "AHEAD": 0, "num_stages": 3, "num_warps": 8}
    if not routed and not span:
        stages = 4 if tokens <= 32 else 3
        tile = {"BLOCK_N": 64, "BLOCK_T": max(power_of_two(tokens), 16), "BLOCK_K": math.gcd(k, 128)}
        return tile | {"AHEAD": _ahead(n, k), "num_stages": 6 if card.shared_bytes > ROOMY and n <= 4096 else stages}
    cramped = span and 100 <= card.capability < 120  # there, expanded codes also go into tensor memory
    block_t = 16 if tokens <= 12 else 64 if tokens <= 192 or cramped else 128
    block_k = span or math.gcd(k, 64)
    block_n = 64 if gated or block_t == 16 else 128
    stages = 4 if block_t == 16 else 3 if card.shared_bytes > ROOMY else 2
    tile = {"BLOCK_N": block_n, "BLOCK_T": block_t, "BLOCK_K": block_k, "AHEAD": 0, "num_stages": stages}
    return tile | {"num_warps": 8 if block_t == 128 and card.capability < 90 else 4}


def hopper_matmul(card: Card, tokens: int, n: int, k: int, gated: bool) -> Tile | None:
    """None where Hopper's own int4 kernel does not apply."""
    if card.capability != 90 or n % 256 or k < 256:
        return None
    block_t, sizes, stages = (16, 1, 3) if tokens <= 12 else (64, 3, 3) if tokens <= 96 else (128, 3, 2)
    stages += not gated and 12 < tokens <= 48
    rounds = 1 if k > 512 else 2 if tokens <= 12 else math.gcd(n // 128, 4)
    return {"BLOCK_N": 64, "BLOCK_T": block_t, "SIZES": sizes, "ROUNDS": rounds, "STAGES": stages}


def hopper_attention(card: Card, group: int, dim: int, page_size: int) -> Tile | None:
    block = 16384 // dim
    if card.capability != 90 or group % 2 or dim < 128 or page_size % 16:
        return None
    return {"PACK": 2, "BLOCK": block, "num_warps": 4, "maxnreg": 168}


def decode_attention(card: Card, programs: int, query_size: int) -> tuple[int, int, Tile]:
    """For `programs` pairs of row and kv head: the most splits a row, how many fill the card, and the tile."""
    fill = min(max(2 * card.processors // programs, 1), MOST_SPLITS)
    splits = max(fill, min(ceil_div(4096, programs), 16)) if card.capability else fill
    if card.invariant:
        splits, fill = (32, 16) if card.capability else (2, 2)
    cramped = query_size >= 64 * 256 and card.shared_bytes < 128 * 1024
    block = 32 if card.capability else 64
    return splits, fill, {"BLOCK": block, "num_warps": 4, "num_stages": 2 if cramped else 3}


def prefill_attention(card: Card, group: int, dim: int) -> Tile:
    roomy = card.shared_bytes > ROOMY
    pack = 2 if group % 2 == 0 and (roomy or dim <= 128) else 1
    block = 64 if roomy or dim <= 128 else 32
    return {"PACK": pack, "BLOCK": block, "num_warps": 4 * pack, "num_stages": 3 if roomy and dim <= 128 else 2}


def combine(card: Card, tokens: int, shared_width: int) -> Tile:
    tokens = {"decode": 1, "prefill": 8192}.get(card.invariant, tokens)
    block_t, block_n, block_k = (16, 32, 256) if tokens <= 64 else (32, 64, 128) if tokens <= 512 else (64, 64, 64)
    block_n = block_n if card.capability else 256
    warps = 2 if block_t == 16 else 4
    return {"BLOCK_T": block_t, "BLOCK_N": block_n, "BLOCK_K": math.gcd(shared_width, block_k), "num_warps": warps}


def delta_step(card: Card, rows: int, width: int, value_dim: int) -> Tile:
    if width > 1:  # drafts are taken in turn, so more and smaller programs are worth a launch for the norm
        return {"BLOCK_V": 32}
    crowded = rows > 8 or card.invariant
    return {"BLOCK_V": value_dim, **({"maxnreg": 168} if crowded else {})}  # 168 fit a third program on a processor


def delta_ahead(width: int, programs: int, n: int, k: int) -> tuple[int, int, int, int] | None:
    """What a step on drafts prefetches of the projection after it: n, k, then rows a program and weights of each."""
    rows = ceil_div(n, programs)
    return (n, k, rows, min(k, 2**22 // n) // 64 * 64) if width > 1 and rows <= 256 and k % 8 == 0 else None


def delta_walk(card: Card, value_dim: int) -> Tile:
    return {"BLOCK_V": min(value_dim, 32), "num_warps": 4, "num_stages": 3 if card.shared_bytes > ROOMY else 1}
