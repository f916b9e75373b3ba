"""Activations, rounded in NumPy exactly as the kernels that round them do."""

import numpy as np

ROTATION = 64
_SIGNS = np.array([-1 if 0x9E3779B97F4A7C15 >> i & 1 else 1 for i in range(ROTATION)], np.float32)


def to_bfloat16(x):
    """To nearest, ties to even, at eight significant bits."""
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(mantissa * 256) / 256, exponent)


def to_bytes(x, block, paired=True, top=127):
    """A block's scale puts every value within `top`, and if `paired` every even-odd pair's sum."""
    rows, width = x.shape
    blocks = np.pad(x, [(0, 0), (0, -width % block)]).reshape(rows, -1, block)
    pairs = (blocks[..., ::2] + blocks[..., 1::2]) * paired
    bound = np.abs(np.concatenate([blocks, pairs], -1)).max(-1, keepdims=True)
    levels = np.rint(blocks * (np.float32(top) / np.where(bound > 0, bound, np.float32(1))))
    return (levels.astype(np.float64) * (bound / np.float32(top))).reshape(rows, -1)[:, :width]


def rotate(x):
    """Signs, then a Hadamard transform, of each 64 columns. It keeps x's precision."""
    mixed = x.reshape(-1, ROTATION) * _SIGNS / 8
    for distance in (1, 2, 4, 8, 16, 32):
        a, b = mixed.reshape(-1, 2, distance).swapaxes(0, 1)
        mixed = np.stack([a + b, a - b], 1)
    return mixed.reshape(x.shape)
