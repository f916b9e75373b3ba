"""Reading weights that stay at their own width: see weights.Stack."""

import triton
import triton.language as tl

from selfright.backends.cuda.kernels.common import INTERPRETED


@triton.jit
def _by_group(table, n, start, INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr):
    """The scale, or the offset, of each weight in a tile.

    One load for each group that the tile meets: a load for each weight would be staged in shared
    memory, at four bytes a weight.
    """
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    first = start // GROUP
    found = tl.load(table + n * GROUPS + first)[:, None]
    if GROUPS > 1 and GROUP % BLOCK_K != 0:
        group = (start + tl.arange(0, BLOCK_K)) // GROUP
        for i in tl.static_range(1, (BLOCK_K + GROUP - 1) // GROUP + (BLOCK_K % GROUP != 0)):
            later = tl.load(table + n * GROUPS + tl.minimum(first + i, GROUPS - 1))
            found = tl.where((group == first + i)[None, :], later[:, None], found)
    return found


@triton.jit
def read_block(rows, present, start, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Columns [start, start + BLOCK) of `rows`: zeros from WIDTH on, and where not `present`."""
    k = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)[None, :]
    if WIDTH % BLOCK == 0:
        return tl.load(rows[:, None] + k, present[:, None], 0)
    else:
        return tl.load(rows[:, None] + k, present[:, None] & (k < WIDTH), 0)


@triton.jit
def read_weights(
    values, scales, offsets, n, start,
    INPUTS: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Stored columns [start, start + BLOCK_K) of the stack's rows `n`. Past INPUTS, any number."""
    every = tl.full(n.shape, True, tl.int1)
    if KIND == "affine4" or KIND == "e2m1":
        BYTES: tl.constexpr = (INPUTS + 1) // 2
        pairs = read_block(values + n * BYTES, every, start // 2, BYTES, BLOCK_K // 2)
        tile = tl.interleave(pairs & 15, pairs >> 4)
    else:
        tile = read_block(values + n * INPUTS, every, start, INPUTS, BLOCK_K)
    if KIND == "fp8":
        # sm_80 has no FP8 type. An e4m3 byte, in a float16's place, reads as 1/256 of its value.
        bits = tile.to(tl.uint16)
        halves = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16)
        tile = halves.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif KIND == "e2m1":
        # Likewise, as 2^-14 of its value. Its scale is that of twice the value.
        bits = tile.to(tl.uint16)
        halves = (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.uint16)
        tile = halves.to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
    elif KIND != "dense":
        # A small integer in the last bits of 2^23 needs no conversion, which is a slow instruction.
        tile = (tile.to(tl.uint32) | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    if KIND != "dense":
        tile *= _by_group(scales, n, start, INPUTS, GROUP, BLOCK_K)
        if offsets is not None:
            tile += _by_group(offsets, n, start, INPUTS, GROUP, BLOCK_K)
    return tile


@triton.jit
def prefetch_weights(values, n, INPUTS: tl.constexpr, KIND: tl.constexpr, LINES: tl.constexpr):
    """Asks the L2 cache for the first LINES * 128 bytes of the stack's rows `n`."""
    if LINES > 0 and not INTERPRETED:
        STORED: tl.constexpr = (INPUTS + 1) // 2 if KIND == "affine4" or KIND == "e2m1" else INPUTS
        A_LINE: tl.constexpr = 1024 // values.dtype.element_ty.primitive_bitwidth
        columns = tl.minimum(tl.arange(0, LINES) * A_LINE, STORED - 1)
        lines = values + n[:, None] * STORED + columns[None, :]
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1
        )
