"""fp32 products on fp16 tensor cores.

A value is scaled by a power of two into fp16's range and held as a high and a low half. Three products of
halves then keep 22 bits, as `tf32x3` does, at twice its rate and in half its registers.
"""

import triton
import triton.language as tl


@triton.jit
def compute_scale(bound: tl.tensor) -> tl.tuple:
    """Return the power of two that scales `bound` to just under 2¹⁵, and its inverse."""
    exponent = tl.maximum(bound.to(tl.int32, bitcast=True) >> 23 & 255, 15)
    scale, inverse = (268 - exponent) << 23, (exponent - 14) << 23
    return scale.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit
def split_fp16(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def multiply_halves(a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor) -> tl.tensor:
    """Return a @ b. Tensor cores round toward zero, so the caller accumulates long products in fp32."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
