"""Qwen2.5-VL's tower, in most of whose layers a patch sees only its own window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from selfright.models.blocks import MLP, Layer, RMSNorm, run_layers
from selfright.models.interface import Encoded, Patches
from selfright.models.source import Scope, Source
from selfright.models.vision.qwen import EPS, QwenTower
from selfright.models.vision.tower import CLIP_SCALING, encoder_linear, gated_mlp
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.messages import Image


class Qwen2_5Tower(QwenTower):
    defaults: ClassVar = {"patch_size": 14, "depth": 32, "num_heads": 16, "intermediate_size": 3420}
    processor_defaults: ClassVar = {
        **CLIP_SCALING,
        "size": {"shortest_edge": 3136, "longest_edge": 12845056},
    }

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        settings, scope, wide = self.settings, self.scope, self.hidden * self.merged
        self.positions_a_second = settings.number("tokens_per_second", 4)
        self.window = settings.size("window_size", 112) // self.geometry.side  # tokens a side
        if not self.window:
            raise settings.error("window_size", f"it must be at least {self.geometry.side}")
        self.patch_embedding = (scope / "patch_embed.proj").linear(
            self.hidden, self.patch_values, role="patches"
        )
        full = settings.items("fullatt_block_indexes", int, [7, 15, 23, 31])
        self.layers = [self._layer(scope / "blocks" / at, at in full) for at in range(self.depth)]
        self.merger_norm = self._norm(scope / "merger.ln_q")
        self.merger = MLP(
            encoder_linear(scope / "merger.mlp.0", wide, wide),
            encoder_linear(scope / "merger.mlp.2", text_hidden, wide),
            "gelu",
        )

    def _norm(self, scope: Scope) -> RMSNorm:
        return RMSNorm((scope / "weight").vector(self.hidden), EPS)

    def _layer(self, scope: Scope, sees_all: bool) -> Layer:
        return Layer(
            self._norm(scope / "norm1"),
            replace(self.attention(scope / "attn"), reach=None if sees_all else "window"),
            self._norm(scope / "norm2"),
            gated_mlp(scope / "mlp", self.settings, "silu", bias=True),
        )

    def forward(self, ops: Ops) -> Tensor:
        x = ops.linear(ops.input("pixels", self.patch_values), self.patch_embedding)
        x = self.merger_norm(ops, run_layers(ops, x, self.layers, select_outputs=False))
        return self.merger(ops, ops.merge_rows(x, self.merged), None)

    def prepare(self, image: Image) -> Patches:
        """The patches go window by window."""
        windows = np.repeat(self._windows(image), self.merged)
        order = np.argsort(windows, kind="stable")
        places, windows = self.patch_places(image).take(order, axis=1), windows[order]
        first, end = (np.searchsorted(windows, windows, side) for side in ("left", "right"))
        rows = np.arange(len(windows))
        reach = np.stack([rows - first, end - 1 - rows], axis=1).astype(np.float32)
        return Patches({"pixels": self.frame_pixels(image, places), "window": reach}, places)

    def finish(self, image: Image, result: Callable[[str | None], Floats]) -> Encoded:
        order = np.argsort(self._windows(image), kind="stable")
        return Encoded(result(None)[np.argsort(order)], {})

    def _windows(self, image: Image) -> Ints:
        """A number for each token's window."""
        rows, columns = np.indices(self.geometry.grid(image.height, image.width), np.int32)
        return np.ravel(rows // self.window * rows.shape[1] + columns // self.window)
