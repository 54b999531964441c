"""From words of codes to weights. Floats are read by moving bits, since Ampere has no FP8 or FP4 type."""

import triton
import triton.language as tl

from qwlab.ops.quant import IQ4_LEVELS

# Eight levels as the bytes of one number.
_IQ4_LOW, _IQ4_HIGH = (
    tl.constexpr(int.from_bytes(bytes(level % 256 for level in half), "little", signed=True))
    for half in (IQ4_LEVELS[:8], IQ4_LEVELS[8:])
)


@triton.jit
def tiny_floats(words, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """One plane of e4m3 or e2m1 codes, divided by 2^120 or 2^126, which is the difference in bias from fp32.

    The sign goes to the top and the rest to the end of fp32's exponent, so subnormal codes come out right too.
    """
    top = words.to(tl.int32) << (32 - BITS - SHIFT)
    kept = (top >> 4) & -0x78100000 if BITS == 8 else (top >> 6) & -0x7E400000  # 0x87F00000, 0x81C00000
    return kept.to(tl.float32, bitcast=True)


@triton.jit
def iq4_levels(words, SHIFT: tl.constexpr):
    code = (words.to(tl.int32) >> SHIFT) & 15
    half = tl.where(code < 8, tl.full((), _IQ4_LOW, tl.int64), tl.full((), _IQ4_HIGH, tl.int64))
    return (half >> ((code & 7) * 8)).to(tl.int8).to(tl.float32)


@triton.jit
def nvfp4_scale(stored, factor):
    return tiny_floats(stored, 0, 8) * 2.0**120 * factor


@triton.constexpr_function
def _assembly(shift):
    """A nibble ORed into 0x4300 is the bf16 128 + code, so two weights take a shift, a logic op and two fmas."""
    return f"""{{ .reg .b32 t, one, nought;
        mov.b32 one, 0x3F803F80; mov.b32 nought, 0x80008000;
        shr.b32 t, $1, {shift};
        lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA;
        fma.rn.bf16x2 t, t, one, $3;
        fma.rn.bf16x2 $0, t, $2, nought; }}"""


@triton.jit
def nibbles(words, scale, zero, SHIFT: tl.constexpr):
    """One plane of int4 codes as bf16 weights."""
    operands = [words, scale.to(tl.bfloat16), tl.cast(-128.0 - zero, tl.bfloat16)]
    return tl.inline_asm_elementwise(_assembly(SHIFT), "=r,r,r,r", operands, tl.bfloat16, is_pure=True, pack=2)


@triton.jit
def _plane(words, scale, zero, SHIFT: tl.constexpr, BITS: tl.constexpr, CODING: tl.constexpr, FAST: tl.constexpr):
    if CODING == "iq4":
        return iq4_levels(words, SHIFT) * scale.to(tl.float32)
    elif CODING == "float" and BITS == 8:
        return tiny_floats(words, SHIFT, 8) * 2.0**120 * scale.to(tl.float32)
    elif CODING == "float":
        return tiny_floats(words, SHIFT, 4) * 2.0**126 * nvfp4_scale(scale, zero)
    elif FAST and BITS == 4:
        weights = nibbles(words, scale, zero, SHIFT)
        if isinstance(zero, tl.tensor) and len(zero.shape):
            # A stored zero need not be whole, as in GGUF's Q4_K, and `nibbles` has rounded it.
            whole = -128.0 - (-128.0 - zero).to(tl.bfloat16).to(tl.float32)
            weights += ((whole - zero) * scale.to(tl.float32)).to(tl.bfloat16)
        return weights
    else:
        return (((words >> SHIFT) & ((1 << BITS) - 1)).to(tl.float32) - zero) * scale.to(tl.float32)


@triton.jit
def expand(tile, PART: tl.constexpr, BITS: tl.constexpr, CODING: tl.constexpr, FAST: tl.constexpr):
    """The weights of one plane; or of two, if one is narrower than the matrix units take. FAST gives bf16."""
    words, scales, zeros = tile
    if BITS == 16:
        return words
    elif words.shape[1] >= 16:
        return _plane(words, scales[0], zeros[0], PART * BITS, BITS, CODING, FAST)
    else:
        GROUP: tl.constexpr = PART * len(scales) * BITS // 8
        low = _plane(words, scales[GROUP], zeros[GROUP], 2 * PART * BITS, BITS, CODING, FAST)
        pair = tl.join(low, _plane(words, scales[GROUP], zeros[GROUP], (2 * PART + 1) * BITS, BITS, CODING, FAST))
        return pair.permute(0, 2, 1).reshape(words.shape[0], 16)
