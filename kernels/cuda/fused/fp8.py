"""FP8 numbers (E4M3) in our kernels, which hold them as int8: Triton has no such type below capability 8.9."""

import triton
import triton.language as tl

from kvferry.kernels import portable

LEAST_EXPONENT = tl.constexpr(portable.LEAST_FP8_EXPONENT)
SHRINK = tl.constexpr(256.0)  # by how much `widened` is too small


@triton.jit
def magnitudes(x: tl.tensor) -> tl.tensor:
    """Of float32, as integers in the same order. Unlike a float's, their maximum doesn't pass over a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """From the largest of some `magnitudes`, what `portable.to_fp8` gives."""
    exponent = tl.maximum(((largest + 0x1FFFFF) >> 23) - 8, LEAST_EXPONENT)
    return tl.where(largest < 0x7F800000, exponent << 23, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def narrowed(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """`x / scale` as the nearest FP8 number, and the even one among equals."""
    x *= (0x7F000000 - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)  # a division isn't exact
    bits = magnitudes(x)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 2**14, float32's steps are those of FP8's subnormal numbers, so the sum does the rounding.
    subnormal = (tl.abs(x) + 2.0**14).to(tl.int32, bitcast=True) & 15
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(bits < (121 << 23), subnormal, normal) | sign).to(tl.int8)


@triton.jit
def widened(codes: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """As float16, exactly, divided by `SHRINK`. With NATIVE, the card converts."""
    if NATIVE:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16) * (1 / SHRINK)
    else:  # float16 has one more bit of exponent, which is left clear
        values = ((codes.to(tl.int16) << 7) & ~0x4000).to(tl.float16, bitcast=True)
    return values
