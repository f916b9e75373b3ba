"""Arithmetic that several kernels share, and their ordering on the device."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


# With a programmatic dependent launch (see Device.launch), a kernel starts before the last one
# has ended. So every kernel calls `await_inputs` before it writes anything, returns, or reads
# anything but weights and the step's index arrays.
@triton.jit
def await_inputs():
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def let_next_start():
    if not INTERPRETED and cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def begin():
    """For a short kernel: the next may start at once, and fetch its weights meanwhile."""
    let_next_start()
    await_inputs()


@triton.jit
def _rounded_to_bfloat16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.where(x.to(tl.float32) == x.to(tl.float32), nearest, float("nan"))


@triton.jit
def store(pointers, values, mask):
    """Rounds float32 values to the nearest of the pointers' type."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:  # its own cast would cut them
        halves = (_rounded_to_bfloat16(values).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
        tl.store(pointers, halves.to(tl.bfloat16, bitcast=True), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def store_in_cache(pointers, values, mask):
    """As `store`, but what float16 cannot hold becomes its largest value. A NaN stays one."""
    if pointers.dtype.element_ty == tl.float16:
        values = tl.where(values > 65504.0, 65504.0, tl.where(values < -65504.0, -65504.0, values))
    store(pointers, values, mask)


@triton.jit
def _widened(x, PRECISION: tl.constexpr):
    if PRECISION == "bfloat16":  # in which the interpreter has no arithmetic
        x = _rounded_to_bfloat16(x)
    elif PRECISION == "float16":
        x = x.to(tl.float16)
    return x.to(tl.float32).to(tl.float64)


@triton.jit
def dot(a, b, total, PRECISION: tl.constexpr):
    """total + a @ b, with a and b rounded to PRECISION."""
    if INTERPRETED:
        # It multiplies with BLAS, whose order of adding follows a row's place. In float64, that
        # order does not reach a float32's bits.
        sums = tl.dot(_widened(a, PRECISION), _widened(b, PRECISION), out_dtype=tl.float64)
        total = (total + sums).to(total.dtype)
    elif PRECISION == "float16":
        total = tl.dot(a.to(tl.float16), b.to(tl.float16), total)
    elif PRECISION == "bfloat16":
        total = tl.dot(a.to(tl.bfloat16), b.to(tl.bfloat16), total)
    else:  # "ieee" or "tf32"
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision=PRECISION)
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
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x
