"""Launches the products: plain, by head, by expert and by adapter."""

from __future__ import annotations

from typing import NamedTuple

import torch
from triton import cdiv

from selfright.backends.cuda.device import Device
from selfright.backends.cuda.kernels import experts, product
from selfright.backends.cuda.weights import Stack
from selfright.ops import Activation

# The same for every batch: another height could pick other instructions, and so other bits.
# Decode is bound by memory, so its idle rows cost little.
_TILE_ROWS = 64


class Grouping(NamedTuple):
    """Rows sorted into tiles that each use one matrix of a stack."""

    rows: int
    places: torch.Tensor
    tile_matrices: torch.Tensor


def group(device: Device, choices: torch.Tensor, ids: torch.Tensor) -> Grouping:
    """Row r uses matrix i if choices[r] is ids[i]. Rows that use none are left out."""
    rows = choices.numel()
    tiles = min(rows, len(ids)) + rows // _TILE_ROWS
    whole = device.empty(4 + tiles * (_TILE_ROWS + 1), dtype=torch.int32).fill_(-1)
    last_tile, places, tile_matrices = whole.split([4, tiles * _TILE_ROWS, tiles])  # all aligned
    device.launch(
        experts.gather, (len(ids) if rows else 0,),
        choices, rows, ids, places, tile_matrices, last_tile, BLOCK_M=_TILE_ROWS, BLOCK=1024,
    )  # fmt: skip
    return Grouping(rows, places, tile_matrices)


def multiply(
    device: Device,
    exact: bool,
    x: torch.Tensor,
    stack: Stack,
    grouping: Grouping | None = None,
    *,
    bias: torch.Tensor | None = None,
    added: torch.Tensor | None = None,
    activation: Activation | None = None,
    factor: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    zeroed: bool = False,
) -> torch.Tensor:
    """See kernels.product.product. Rows that a grouping leaves out are zeros only if `zeroed`."""
    if grouping is None:
        rows, heads, tiles = len(x), stack.count, cdiv(len(x), _TILE_ROWS)
    else:
        rows, heads, tiles = grouping.rows, 1, len(grouping.tile_matrices)
    out = device.empty(rows, heads * stack.outputs)
    if zeroed:
        out.zero_()
    # Narrow tiles spread a small matrix over all of the GPU's multiprocessors.
    columns = 32 if stack.outputs <= 4096 else 64 if stack.outputs <= 16384 else 128
    precision = {"float32": "tf32", "float16": "float16"}.get(stack.dtype, "bfloat16")
    device.launch(
        product.product, (tiles, cdiv(stack.outputs, columns), heads),
        x, x.stride(0), out, out.shape[1], rows, *stack.parts,
        bias, added, factor, residual, 0 if residual is None else residual.stride(0),
        *(grouping[1:] if grouping else (None, None)),
        SHARE=rows // max(len(x), 1), OUTPUTS=stack.outputs, INPUTS=stack.inputs, KIND=stack.kind,
        GROUP=stack.group, PRECISION="ieee" if exact else precision,
        ACTIVATION=activation or "none", BLOCK_M=_TILE_ROWS, BLOCK_N=columns,
        BLOCK_K=32 if exact or precision == "tf32" else 64, num_stages=3,
    )  # fmt: skip
    return out


def look_up(
    device: Device, table: Stack, ids: torch.Tensor, offset: int, scale: float
) -> torch.Tensor:
    out = device.empty(len(ids), table.inputs)
    device.launch(
        product.embed, (cdiv(len(ids), 16), cdiv(table.inputs, 128)),
        ids, offset, float(scale), out, len(ids), *table.parts,
        OUTPUTS=table.outputs, INPUTS=table.inputs, KIND=table.kind, GROUP=table.group,
        BLOCK_M=16, BLOCK_K=128,
    )  # fmt: skip
    return out
