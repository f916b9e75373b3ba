"""Launches attention, and the writes to its cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from selfright.backends.cuda.device import Device
from selfright.backends.cuda.kernels import attention
from selfright.backends.cuda.staging import Staged
from selfright.backends.torch.cache import PagedRows
from selfright.ops import Attention

_ENOUGH_PROGRAMS = 512  # to fill a GPU; with fewer, each lane of the context gets its own
_TILE_FLOATS = 8192
WORKSPACE_BYTES: int = 4 * _ENOUGH_PROGRAMS * attention.LANES.value * _TILE_FLOATS


class Source(NamedTuple):
    """Keys or values: a cache layer, or the step's own rows."""

    rows: torch.Tensor | None = None
    stride: int = 0
    scales: torch.Tensor | None = None


def write(device: Device, staged: Staged, x: torch.Tensor, layer: PagedRows) -> Source:
    _, heads, width = layer.values.shape
    device.launch(
        attention.write_cache, (len(x), heads),
        x, x.stride(0), staged.places, layer.values, layer.scales,
        WIDTH=width, BLOCK=next_power_of_2(width), num_warps=1,
    )  # fmt: skip
    return Source(layer.values, heads * width, layer.scales)


def attend(
    device: Device,
    exact: bool,
    staged: Staged,
    spec: Attention,
    page_size: int,
    q: torch.Tensor,
    keys: Source,
    values: Source,
    q_rope: torch.Tensor | None = None,
) -> torch.Tensor:
    """A `page_size` of 0 asks for dense attention, and `q_rope` for latent."""
    dim, group = spec.head_dim, spec.heads // spec.kv_heads
    rope = 0 if q_rope is None else q_rope.shape[1] // spec.heads
    block_d = max(16, next_power_of_2(dim))
    block_m = min(64, max(16, _TILE_FLOATS // block_d))
    sequences, count = len(staged.computed), len(q) * spec.heads
    tiles = len(q) * group // block_m + sequences
    lanes = attention.LANES.value if tiles * spec.kv_heads < _ENOUGH_PROGRAMS else 1
    partials = (
        device.empty(count, lanes),
        device.empty(count, lanes),
        device.empty(count, lanes, dim),
    )
    device.launch(
        attention.attend, (tiles, spec.kv_heads, lanes),
        q, q.stride(0), q_rope, 0 if q_rope is None else q_rope.stride(0), *keys, *values,
        *partials, staged.row_starts, staged.computed, staged.pages if page_size else None,
        staged.page_starts, sequences, float(spec.scale),
        GROUP=group, DIM=dim, ROPE=rope, WINDOW=min(spec.window or 0, 1 << 30), PAGE=page_size,
        PRECISION="ieee" if exact else "float16",
        BLOCK_M=block_m, BLOCK_N=block_m, BLOCK_D=block_d, BLOCK_R=max(16, next_power_of_2(rope)),
        num_warps=4 if block_d <= 64 else 8, num_stages=1 if exact else 2,
    )  # fmt: skip
    out = device.empty(*q.shape)
    heads_at_once = max(1, 4096 // block_d)
    device.launch(
        attention.finish, (cdiv(count, heads_at_once),), *partials, out, count, lanes,
        DIM=dim, BLOCK_M=heads_at_once, BLOCK_D=block_d,
    )  # fmt: skip
    return out
