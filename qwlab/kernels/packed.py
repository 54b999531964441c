"""From words of codes to weights for the matrix units."""

import triton
import triton.language as tl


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
def _plane(words, scale, zero, SHIFT: tl.constexpr, BITS: tl.constexpr, FAST: tl.constexpr):
    if FAST and BITS == 4:
        weights = nibbles(words, scale, zero, SHIFT)
        if isinstance(zero, tl.tensor) and len(zero.shape):
            # A stored zero need not be whole, as in GGUF's Q4_K, and `nibbles` has rounded it.
            whole = -128.0 - (-128.0 - zero).to(tl.bfloat16).to(tl.float32)
            weights += ((whole - zero) * scale.to(tl.float32)).to(tl.bfloat16)
        return weights
    else:
        return (((words >> SHIFT) & ((1 << BITS) - 1)).to(tl.float32) - zero) * scale.to(tl.float32)


@triton.jit
def expand(tile, PART: tl.constexpr, BITS: tl.constexpr, FAST: tl.constexpr):
    """The weights of one plane; or of two, if one is narrower than the matrix units take. FAST gives bf16."""
    words, scale, zero = tile
    if BITS == 16:
        return words
    elif words.shape[1] >= 16:
        return _plane(words, scale, zero, PART * BITS, BITS, FAST)
    else:
        low = _plane(words, scale, zero, 8 * PART, BITS, FAST)
        pair = tl.join(low, _plane(words, scale, zero, 8 * PART + BITS, BITS, FAST))
        return pair.permute(0, 2, 1).reshape(words.shape[0], 16)
