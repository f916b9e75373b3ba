"""Pixtral, the tower of Mistral Small 3.1 and its successors: Llama's layers, over patches."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import numpy as np

from selfright.models.blocks import MLP, Layer, RMSNorm, SelfAttention, run_layers
from selfright.models.blocks.rope import plain_frequencies
from selfright.models.interface import Patches
from selfright.models.settings import text_settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import even_heads
from selfright.models.vision.tower import CHANNELS, CLIP_SCALING, Tower, encoder_linear, gated_mlp
from selfright.ops import Ops, Rope, Tensor
from selfright.ops.matrices import Ints, Linear
from selfright.protocol.image_geometry import EdgeGeometry
from selfright.protocol.messages import Image

_EPS = 1e-5


class PixtralTower(Tower):
    tensors = ("*vision_tower.*", "*multi_modal_projector.*")
    processor_defaults: ClassVar = CLIP_SCALING

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        model, settings, hidden = self.model, self.settings, self.hidden
        model.only("vision_feature_layer", -1)
        edge = self.processor.section("size").size(
            "longest_edge", settings.size("image_size", 1024)
        )
        token = model.token_id("image_token_index", 10)
        self.geometry = EdgeGeometry(
            placeholder=token,
            token=token,
            patch=self.patch,
            merge=model.count("spatial_merge_size", 2),
            max_pixels=model.area("max_pixels", edge**2),
            resample=self.resample,
            row_end="[IMG_BREAK]",
            after=("[IMG_END]",),
        )
        self.spec = even_heads(settings, hidden, "num_attention_heads")
        if self.spec.head_dim % 4:
            raise settings.error("num_attention_heads", "a head's width must be a multiple of 4")
        # The frequencies take turns between a patch's row and its column.
        theta = settings.number("rope_theta", 10000.0)
        theta = settings.section("rope_parameters").number("rope_theta", theta)
        pairs = plain_frequencies(theta, self.spec.head_dim).astype(np.float32).reshape(-1, 2)
        self.rope = Rope(pairs.T.ravel(), axes=np.repeat(np.array([1, 2], np.int32), len(pairs)))

        root = source.root.find("", "model", holding="vision_tower.ln_pre.weight")
        scope = root / "vision_tower"
        values = CHANNELS * self.patch**2
        self.patch_embedding = (scope / "patch_conv").linear(hidden, values, role="patches")
        self.first_norm = self._norm(scope / "ln_pre")
        depth = settings.count("num_hidden_layers")
        self.layers = [self._layer(scope / "transformer.layers" / index) for index in range(depth)]

        scope, bias = root / "multi_modal_projector", model.flag("multimodal_projector_bias", False)
        eps = text_settings(model.values, {}).number("rms_norm_eps", 1e-6)
        self.final_norm = self._norm(scope / "norm", eps)
        self.merger = self._merger(scope / "patch_merger.merging_layer")
        self.projector = MLP(
            encoder_linear(scope / "linear_1", text_hidden, hidden, bias),
            encoder_linear(scope / "linear_2", text_hidden, text_hidden, bias),
            model.activation("projector_hidden_act", "gelu"),
        )

    def _norm(self, scope: Scope, eps: float = _EPS) -> RMSNorm:
        return RMSNorm((scope / "weight").vector(self.hidden), eps)

    def _layer(self, scope: Scope) -> Layer:
        *qkv, output = (
            encoder_linear(scope / f"attention.{name}_proj", self.hidden, self.hidden, bias=False)
            for name in "qkvo"
        )
        return Layer(
            self._norm(scope / "attention_norm"),
            SelfAttention(self.spec, qkv, output, self.rope, causal=False),
            self._norm(scope / "ffn_norm"),
            gated_mlp(scope / "feed_forward", self.settings, "gelu", bias=False),
        )

    def _merger(self, scope: Scope) -> Linear:
        """Its columns go feature by feature, and merged rows patch by patch."""
        wide = self.hidden * self.geometry.merge**2
        matrix = encoder_linear(scope, self.hidden, wide, bias=False).matrix
        inputs = np.arange(wide, dtype=np.int32).reshape(-1, self.hidden).T.ravel()

        def order() -> Ints:
            return inputs[matrix.input_order()] if matrix.input_order else inputs

        return Linear(replace(matrix, input_order=order))

    def forward(self, ops: Ops) -> Tensor:
        pixels = ops.input("pixels", self.patch_embedding.matrix.inputs)
        x = self.first_norm(ops, ops.linear(pixels, self.patch_embedding))
        x = self.final_norm(ops, run_layers(ops, x, self.layers, select_outputs=False))
        merged = ops.linear(ops.merge_rows(x, self.geometry.merge**2), self.merger)
        return self.projector(ops, merged, None)

    def prepare(self, image: Image) -> Patches:
        places = self.patch_places(image)
        pixels = self.patch_pixels(image, places).reshape(places.shape[1], -1)
        return Patches({"pixels": pixels}, places)
