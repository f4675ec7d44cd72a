"""Converts e4m3 and smaller floats, which are stored as integers. Triton's own e4m3 needs sm_89 or later."""

import triton
import triton.language as tl


@triton.jit
def from_fp8(bits: tl.tensor) -> tl.tensor:
    """In a float16, the same sign, exponent and mantissa stand for a number that is 256 times smaller."""
    wide = bits.to(tl.uint16)
    return (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.float16, bitcast=True) * 256


@triton.jit
def from_e2m1(bits: tl.tensor) -> tl.tensor:
    """The lowest 4 bits. In a float16, they stand for a number that is 2**14 times smaller."""
    wide = bits.to(tl.uint16)
    return (((wide & 8) << 12) | ((wide & 7) << 9)).to(tl.float16, bitcast=True) * 16384


@triton.jit
def from_e8m0(bits: tl.tensor) -> tl.tensor:
    """Each byte is a float32's exponent. So 0, which stands for 2**-127, is read as zero."""
    return (bits.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Rounds float32 values within ±448 to the nearest, and ties to even."""
    bits = x.to(tl.int32, bitcast=True)
    # Adding a number that is 2**20 times as large leaves 3 bits of mantissa. Subnormals have 2**-6's steps.
    large = (tl.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)).to(tl.float32, bitcast=True)
    rounded = (tl.abs(x) + large) - large
    magnitude = (rounded * 0.00390625).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
    return (magnitude.to(tl.int32) | ((bits >> 24) & 0x80)).to(tl.uint8)
