"""Launches the products: plain, gated, by head, by expert and by adapter."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv

from selfright.backends.cuda import tiles
from selfright.backends.cuda.device import Device
from selfright.backends.cuda.kernels import experts, product
from selfright.backends.cuda.weights import Stack
from selfright.ops import Activation

# Of a small step's weights, so much is fetched while the kernels before the product run.
_PREFETCH_BYTES = 8 << 20
_PREFETCH_ROWS = 64


class Grouping(NamedTuple):
    """Rows sorted into tiles that each use one matrix of a stack."""

    rows: int
    tile_rows: int
    places: torch.Tensor
    tile_matrices: torch.Tensor


def group(
    device: Device, choices: torch.Tensor, ids: torch.Tensor, reordered: bool = False
) -> Grouping:
    """Row r uses matrix i if choices[r] is ids[i]. Rows that use none are left out.

    Where each matrix has its inputs `reordered`, a tile gathers them one by one, and must be small.
    """
    rows = choices.numel()
    height = tiles.grouped_rows(0 if reordered else rows / max(len(ids), 1))
    count = min(rows, len(ids)) + rows // height
    whole = device.empty(4 + count * (height + 1), dtype=torch.int32).fill_(-1)
    last_tile, places, tile_matrices = whole.split([4, count * height, count])  # all aligned
    device.launch(
        experts.gather, (len(ids) if rows else 0,),
        choices, rows, ids, places, tile_matrices, last_tile, BLOCK_M=height, BLOCK=1024,
    )  # fmt: skip
    return Grouping(rows, height, places, tile_matrices)


def input_dtype(stack: Stack, exact: bool) -> Any:
    """What a product's x is best stored as: tensor cores then take it straight from memory."""
    return getattr(torch, tiles.precision_of(stack, exact), torch.float32)


@dataclass(frozen=True, eq=False)
class Product:
    """x @ matrix.T + bias + added, for a method to launch together with what follows it."""

    device: Device
    exact: bool
    x: torch.Tensor
    stack: Stack
    grouping: Grouping | None = None
    bias: torch.Tensor | None = None
    added: torch.Tensor | None = None

    def compute(
        self,
        dtype: Any = torch.float32,
        *,
        activation: Activation | None = None,
        gated: bool = False,
        residual: torch.Tensor | None = None,
        zeroed: bool = False,
    ) -> torch.Tensor:
        """See kernels.product.product. Rows that a grouping leaves out are zeros if `zeroed`."""
        grouping = self.grouping
        rows, heads = (grouping.rows, 1) if grouping else (len(self.x), self.stack.count)
        out = self.device.empty(rows, heads * self.stack.outputs // (1 + gated), dtype=dtype)
        self._launch(
            product.product, heads,
            out.zero_() if zeroed else out, residual, 0 if residual is None else residual.stride(0),
            *(grouping[2:] if grouping else (None, None)),
            SHARE=rows // max(len(self.x), 1), ACTIVATION=activation or "none", GATED=gated,
        )  # fmt: skip
        return out

    def into_heads(
        self,
        angles: torch.Tensor,
        places: torch.Tensor,
        queries: torch.Tensor,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
    ) -> None:
        """See kernels.product.project_heads. A cache is [places, heads, width]."""
        _, heads, width = key_cache.shape
        self._launch(
            product.project_heads, 1, angles, places, queries, key_cache, value_cache,
            KEYS=heads * width, HALF=width // 2,
        )  # fmt: skip

    def _launch(self, kernel: Any, heads: int, *arguments: Any, **constants: Any) -> None:
        device, x, stack, grouping = self.device, self.x, self.stack, self.grouping
        values, scales, offsets, order = stack.parts
        if grouping:
            tile = tiles.grouped_tile(device, stack, self.exact, grouping.tile_rows)
            row_tiles = len(grouping.tile_matrices)
        else:
            tile = tiles.tile_for(device, stack, self.exact, len(x))
            row_tiles = cdiv(len(x), tile.rows)
            if order is not None:
                columns = order + stack.inputs * torch.arange(heads, device=x.device)[:, None]
                x, order = x.index_select(1, columns.flatten()), None
        lines = min(_PREFETCH_BYTES // (128 * heads * stack.outputs), stack.row_bytes // 128, 32)
        prefetches = device.is_hopper and tile.rows <= _PREFETCH_ROWS and lines > 0
        device.launch(
            kernel, (row_tiles * cdiv(stack.outputs, tile.outputs), heads),
            x, x.stride(0), len(x), values, scales, offsets, order, self.bias, self.added,
            *arguments, **constants,
            OUTPUTS=stack.outputs, INPUTS=stack.inputs, KIND=stack.kind, GROUP=stack.group,
            PRECISION=tiles.precision_of(stack, self.exact),
            BLOCK_M=tile.rows, BLOCK_N=tile.outputs, BLOCK_K=tile.inputs, WARPS=tile.warps,
            PREFETCH=1 << lines.bit_length() - 1 if prefetches else 0,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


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
