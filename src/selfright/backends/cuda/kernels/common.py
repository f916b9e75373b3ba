"""Arithmetic that several kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _rounded_to_bfloat16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(x.to(tl.float32) == x.to(tl.float32), nearest, float("nan"))


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """total + a @ b, with a and b rounded to PRECISION."""
    if PRECISION == "float16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif PRECISION != "bfloat16":  # "ieee" or "tf32"
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
    elif INTERPRETED:  # which has no bfloat16 arithmetic
        total = tl.dot(_rounded_to_bfloat16(a), _rounded_to_bfloat16(b), total)
    else:
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    return total


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # unlike a maximum, it passes a NaN on
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x
