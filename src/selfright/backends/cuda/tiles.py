"""How a product is cut into programs. No choice here changes a bit: see kernels/product.py."""

from __future__ import annotations

from typing import NamedTuple

from selfright.backends.cuda.device import Device
from selfright.backends.cuda.weights import Stack


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# Each serves steps of up to so many rows. A small step is bound by memory, and wants many programs
# with much in flight; a large one is bound by the tensor cores, and wants large tiles.
Tiers = tuple[tuple[float, Tile], ...]
_ANY = float("inf")

# An H100 gives a program 227 KiB of shared memory.
_HOPPER: Tiers = (
    (16, Tile(16, 64, 128, 4, 5)),
    (64, Tile(64, 64, 128, 4, 6)),
    (512, Tile(128, 128, 64, 8, 5)),
    (_ANY, Tile(256, 128, 64, 8, 4)),
)
_FEW_PROGRAMS = 66  # half an H100's multiprocessors: each must then keep more loads in flight
# Within the 99 KiB that every GPU from sm_80 on gives a program.
_PORTABLE: Tiers = (
    (16, Tile(16, 32, 128, 2, 5)),
    (128, Tile(64, 64, 64, 4, 4)),
    (_ANY, Tile(128, 128, 64, 8, 3)),
)
# For weights that are widened in registers. How inputs are dealt to a tensor core's steps then
# depends on a tile's inputs, so all tiers have the same.
_WIDENED: Tiers = (
    (16, Tile(16, 64, 64, 4, 5)),
    (128, Tile(64, 64, 64, 4, 4)),
    (_ANY, Tile(128, 128, 64, 8, 3)),
)
_TF32: Tiers = (
    (16, Tile(16, 64, 32, 4, 4)),
    (128, Tile(64, 64, 32, 4, 4)),
    (_ANY, Tile(128, 128, 32, 8, 3)),
)
_EXACT: Tiers = ((_ANY, Tile(32, 32, 16, 4, 2)),)  # without tensor cores


def precision_of(stack: Stack, exact: bool) -> str:
    """What a product rounds its weights and its inputs to."""
    if exact:
        return "ieee"
    return {"float32": "tf32", "float16": "float16"}.get(stack.dtype, "bfloat16")


def _tiers_of(device: Device, stack: Stack, exact: bool) -> Tiers:
    if exact or stack.dtype == "float32":
        return _EXACT if exact else _TF32
    if stack.kind != "dense":
        return _WIDENED
    return _HOPPER if device.is_hopper else _PORTABLE


def tile_for(device: Device, stack: Stack, exact: bool, rows: int) -> Tile:
    tile = next(tile for most, tile in _tiers_of(device, stack, exact) if rows <= most)
    if tile is _HOPPER[0][1] and stack.outputs <= _FEW_PROGRAMS * tile.outputs:
        return tile._replace(stages=8)
    return tile


def grouped_rows(rows: float) -> int:
    """The rows in a tile, where each matrix of a stack has about so many of its own."""
    return 16 if rows <= 16 else 64 if rows <= 128 else 128


def grouped_tile(device: Device, stack: Stack, exact: bool, rows: int) -> Tile:
    tiles = [tile for _, tile in _tiers_of(device, stack, exact)]
    return min(tiles, key=lambda tile: abs(tile.rows - rows))._replace(rows=rows)
