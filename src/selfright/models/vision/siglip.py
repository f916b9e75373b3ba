"""SigLIP, a transformer over a square of patches: as the towers of Idefics3 and of Gemma 3."""

from __future__ import annotations

import math
from functools import cached_property
from typing import ClassVar

from selfright.models.blocks import MLP, Layer, LayerNorm, RMSNorm, SelfAttention, run_layers
from selfright.models.interface import Patches
from selfright.models.source import Scope, Source
from selfright.models.transformer import even_heads
from selfright.models.vision.tower import CHANNELS, Tower, encoder_linear, sum_of_rows
from selfright.ops import Ops, Tensor
from selfright.ops.matrices import Floats, Linear
from selfright.protocol.image_geometry import SquareGeometry, TiledGeometry
from selfright.protocol.messages import Image
from selfright.weights.precision import with_role

_LONGEST_EDGE = 4096  # Idefics3's processor stops here


class _Siglip(Tower):
    scopes: ClassVar[tuple[str, ...]]  # where it may lie, the published name first

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        settings, hidden = self.settings, self.hidden
        scope = source.root.find(*self.scopes, holding="post_layernorm.weight")
        self.size = settings.size("image_size", 224)
        self.side = self.size // self.patch  # in patches
        self.eps = settings.number("layer_norm_eps", 1e-6)
        self.patch_embedding = (scope / "embeddings.patch_embedding").linear(
            hidden, CHANNELS * self.patch**2, bias=True, role="patches"
        )
        self.places = (scope / "embeddings.position_embedding.weight").matrix(self.side**2, hidden)
        depth = settings.count("num_hidden_layers", 12)
        self.layers = [self._layer(scope / "encoder.layers" / index) for index in range(depth)]
        self.final_norm = LayerNorm(scope / "post_layernorm", hidden, self.eps)
        source.ignored.append(f"{scope.name}.head.*")  # it pools a whole image, for retrieval

    def _layer(self, scope: Scope) -> Layer:
        settings, hidden = self.settings, self.hidden
        inner = settings.size("intermediate_size", 3072)
        *qkv, output = (
            encoder_linear(scope / "self_attn" / f"{name}_proj", hidden, hidden)
            for name in ("q", "k", "v", "out")
        )
        spec = even_heads(settings, hidden, "num_attention_heads")
        return Layer(
            LayerNorm(scope / "layer_norm1", hidden, self.eps),
            SelfAttention(spec, qkv, output, causal=False),
            LayerNorm(scope / "layer_norm2", hidden, self.eps),
            MLP(
                encoder_linear(scope / "mlp.fc1", inner, hidden),
                encoder_linear(scope / "mlp.fc2", hidden, inner),
                settings.activation("hidden_act", "gelu_pytorch_tanh"),
            ),
        )

    def features(self, ops: Ops) -> Tensor:
        pixels = ops.input("pixels", self.patch_embedding.matrix.inputs)
        x = ops.linear(pixels, self.patch_embedding, residual=ops.input("positions", self.hidden))
        return self.final_norm(ops, run_layers(ops, x, self.layers, select_outputs=False))

    def prepare(self, image: Image) -> Patches:
        places = self.patch_places(image)
        pixels = self.patch_pixels(image, places).reshape(places.shape[1], -1)
        positions = self._place_table[places[1] * self.side + places[2]]
        return Patches({"pixels": pixels, "positions": positions}, places)

    @cached_property
    def _place_table(self) -> Floats:
        return self.places.decode()


class Idefics3Tower(_Siglip):
    tensors = ("*vision_model.*", "*connector.*")
    scopes = ("model.vision_model", "vision_model")
    defaults: ClassVar = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    processor_defaults: ClassVar = {"resample": 1}

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        merge = self.model.count("scale_factor", 2)
        if self.size % (merge * self.patch):
            raise self.model.error("scale_factor", f"it must divide the {self.side} patches a side")
        self.processor.section("max_image_size").only("longest_edge", self.size)
        edge = min(
            self.processor.section("size").size("longest_edge", 4 * self.size), _LONGEST_EDGE
        )
        token = self.model.token_id("image_token_id", 128257)
        self.geometry = TiledGeometry(
            placeholder=token,
            token=token,
            patch=self.patch,
            merge=merge,
            max_pixels=edge**2,
            resample=self.resample,
            tile=self.size,
            splits=self.processor.flag("do_image_splitting", True),
        ).within(self.model.area("max_pixels", 1) if self.model.has("max_pixels") else None)
        name = "connector.modality_projection.proj"
        scope = source.root.find(f"model.{name}", name, holding="weight")
        self.projection = encoder_linear(scope, text_hidden, self.hidden * merge**2, bias=False)

    def forward(self, ops: Ops) -> Tensor:
        merged = ops.merge_rows(self.features(ops), self.geometry.merge**2)
        return ops.linear(merged, self.projection)


class Gemma3Tower(_Siglip):
    tensors = ("*vision_tower.*", "*multi_modal_projector.*")
    scopes = (
        *("vision_tower.vision_model", "vision_tower"),
        *("model.vision_tower.vision_model", "model.vision_tower"),
    )
    defaults: ClassVar = {"hidden_size": 768, "num_attention_heads": 12, "patch_size": 16}
    processor_defaults: ClassVar = {"resample": 2}
    areas = ()

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        model = self.model
        tokens = model.size("mm_tokens_per_image", 256)
        merge = self.side // math.isqrt(tokens)
        if tokens * (merge * self.patch) ** 2 != self.size**2:
            raise model.error("mm_tokens_per_image", "its tokens must be equal squares of patches")
        self.processor.only("size", {"height": self.size, "width": self.size})
        opening = model.token_id("boi_token_index", 255999)
        self.geometry = SquareGeometry(
            placeholder=opening,
            token=model.token_id("image_token_index", 262144),
            patch=self.patch,
            merge=merge,
            max_pixels=self.size**2,
            resample=self.resample,
            whole=True,
            before=("\n\n", opening),
            after=(model.token_id("eoi_token_index", 256000), "\n\n"),
        )
        name = "mm_input_projection_weight"
        scope = source.root.find(
            *(f"{at}multi_modal_projector" for at in ("", "model.")), holding=name
        )
        # It normalises the mean of a token's patches. With this epsilon, their sum does as well.
        weight = (scope / "mm_soft_emb_norm.weight").vector(self.hidden)
        self.pooled_norm = RMSNorm(weight, self.eps * merge**4).zero_centred()
        matrix = source.checkpoint.matrix((scope / name).name, text_hidden, self.hidden, True)
        self.projection = Linear(with_role(matrix, "encoder"))

    def forward(self, ops: Ops) -> Tensor:
        pooled = sum_of_rows(ops, self.features(ops), self.geometry.merge**2)
        return ops.linear(self.pooled_norm(ops, pooled), self.projection)
