"""Tile sizes by shape and card, timed on an H100. Autotuning would rerun kernels that write state, and slow start-up."""

import math

from qwlab.kernels.launch import Card, ceil_div, power_of_two

Tile = dict[str, int]

FEW_TOKENS = 4  # up to here experts are computed pick by pick, without grouping
MOST_SPLITS = 128
ROOMY = 200_000  # bytes of shared memory: Hopper has more, Ampere and Ada less


def is_skinny(tokens: int, n: int, k: int) -> bool:
    """Whether our kernel, which can overlap its neighbours, takes a plain product rather than cuBLAS."""
    return tokens <= 16 and k % 64 == 0


def matvec(card: Card, n: int, k: int, bits: int) -> Tile:
    block_k = min(power_of_two(k), 4096)
    if not card.capability:
        return {"ROWS": 256, "BLOCK_K": min(block_k, 128)}
    rows = max(8192 * (16 // bits) // block_k, 1)
    while rows > 2 and n < rows * 2 * card.processors:
        rows //= 2
    return {"ROWS": min(rows, 16), "BLOCK_K": block_k, "num_warps": 4}


def expert_gate_up(card: Card, k: int, bits: int) -> Tile:
    rows = 64 if not card.capability else 32 // bits
    return {"ROWS": rows, "BLOCK_K": min(power_of_two(k), 2048), "num_warps": 2}


def expert_down(card: Card, k: int, bits: int) -> Tile:
    rows = 64 if not card.capability else 32 // bits
    return {"ROWS": rows, "BLOCK_K": min(power_of_two(k), 4096), "num_warps": 4}


def matmul(card: Card, tokens: int, n: int, k: int, group: int, gated: bool, routed: bool) -> Tile:
    """`tokens` is the mean for one expert; `group` is 0 for plain weights."""
    if not routed and not group:
        block_n = 16 if n < 64 * card.processors else 32
        return {"BLOCK_N": block_n, "BLOCK_T": 16, "BLOCK_K": math.gcd(k, 256), "num_warps": 2, "num_stages": 4}
    block_t = 16 if tokens <= 12 else 64 if tokens <= 192 else 128
    block_k = group or math.gcd(k, 64)
    if block_t == 16:
        return {"BLOCK_N": 64, "BLOCK_T": 16, "BLOCK_K": block_k, "num_warps": 4, "num_stages": 4}
    stages = 3 if card.shared_bytes > ROOMY else 2
    return {
        "BLOCK_N": 64 if gated else 128,
        "BLOCK_T": block_t,
        "BLOCK_K": block_k,
        "num_warps": 4,
        "num_stages": stages,
    }


def hopper_matmul(card: Card, tokens: int, n: int, k: int, gated: bool) -> Tile | None:
    """None where Hopper's own int4 kernel does not apply."""
    if card.capability != 90 or n % 256:
        return None
    if tokens <= 12:
        return {"BLOCK_N": 64, "BLOCK_T": 16, "SIZES": 1, "ROUNDS": 1 if k > 512 else 2, "STAGES": 4, "num_warps": 4}
    if tokens <= 48:
        return {"BLOCK_N": 64, "BLOCK_T": 64, "SIZES": 2, "ROUNDS": 1 if k > 512 else 2, "STAGES": 3, "num_warps": 4}
    rounds = 1 if k > 512 else math.gcd(n // 256, 4)
    return {"BLOCK_N": 128, "BLOCK_T": 128, "SIZES": 3, "ROUNDS": rounds, "STAGES": 3, "num_warps": 8}


def hopper_attention(card: Card, group: int, dim: int, page_size: int) -> Tile | None:
    block = 16384 // dim
    if card.capability != 90 or group % 2 or dim < 128 or page_size % 8:
        return None
    return {"PACK": 2, "BLOCK": block, "EARLY": 0, "num_warps": 8}


def decode_attention(card: Card, programs: int, dim: int) -> tuple[int, int, Tile]:
    """For `programs` pairs of row and kv head: the most splits a row, how many fill the card, and the tile."""
    fill = min(max(2 * card.processors // programs, 1), MOST_SPLITS)
    splits = max(fill, min(ceil_div(4096, programs), 16)) if card.capability else fill
    return splits, fill, {"BLOCK": 32 if dim > 128 else 64, "num_warps": 4, "num_stages": 3}


def prefill_attention(card: Card, group: int, dim: int) -> Tile:
    roomy = card.shared_bytes > ROOMY
    pack = 2 if group % 2 == 0 and (roomy or dim <= 128) else 1
    block = 64 if roomy or dim <= 128 else 32
    return {"PACK": pack, "BLOCK": block, "num_warps": 4 * pack, "num_stages": 3 if roomy and dim <= 128 else 2}


def delta_step() -> Tile:
    return {"num_warps": 4}


def convolve() -> Tile:
    return {"BLOCK": 16, "num_warps": 4}


def delta_walk(card: Card, value_dim: int) -> Tile:
    return {"BLOCK_V": min(value_dim, 32), "num_warps": 4, "num_stages": 3 if card.shared_bytes > ROOMY else 1}
