"""Gemma 4's tower: Gemma's layers over patches, with projections that may clip their numbers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from selfright.models.blocks import Angles, Layer, RMSNorm, SandwichLayer, run_layers
from selfright.models.interface import Encoded, Patches
from selfright.models.settings import text_settings
from selfright.models.source import Scope, Source, constant
from selfright.models.vision.tower import CHANNELS, Tower, encoder_linear, grid_rope, sum_of_rows
from selfright.ops import Activation, Attention, Ops, Rope, Tensor
from selfright.ops.matrices import Dense, Floats, Linear, Matrix, Rows, Vector
from selfright.protocol.image_geometry import FullGeometry
from selfright.protocol.messages import Image


class _Projection:
    def __init__(self, scope: Scope, outputs: int, inputs: int, clips: bool) -> None:
        self.layer = encoder_linear(scope / "linear", outputs, inputs, bias=False)
        names = ("input_min", "input_max", "output_min", "output_max")
        self._bounds = [(scope / name).vector(1) for name in names] if clips else []

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if not self._bounds:
            return ops.linear(x, self.layer)
        return ops.clip(ops.linear(ops.clip(x, *self._bounds[:2]), self.layer), *self._bounds[2:])


@dataclass(frozen=True)
class _Attention:
    spec: Attention
    rope: Rope
    projections: list[_Projection]  # q, k, v and the output
    norms: list[RMSNorm]  # of q, k and v

    def __call__(self, ops: Ops, x: Tensor, angles: Angles, residual: Tensor | None) -> Tensor:
        pairs = zip(self.projections, self.norms, strict=False)
        q, k, v = (norm(ops, project(ops, x)) for project, norm in pairs)
        q, k = (ops.rope(each, angles[self.rope], self.spec.head_dim) for each in (q, k))
        return self.projections[3](ops, ops.dense_attention(q, k, v, self.spec))


@dataclass(frozen=True)
class _GatedMLP:
    gate: _Projection
    up: _Projection
    down: _Projection
    activation: Activation

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down(ops, ops.gate(self.up(ops, x), self.gate(ops, x), self.activation))


class Gemma4Tower(Tower):
    tensors = ("*vision_tower.*", "*embed_vision.*")
    processor_defaults: ClassVar = {"do_normalize": False}

    def __init__(self, source: Source, text_hidden: int) -> None:
        super().__init__(source, text_hidden)
        model, settings, hidden = self.model, self.settings, self.hidden
        text, token = text_settings(model.values, {}), model.token_id("image_token_id", 258880)
        merge = settings.count("pooling_kernel_size", 3)
        area = self.processor.count("max_soft_tokens", 280) * (merge * self.patch) ** 2
        self.geometry = FullGeometry(
            placeholder=token,
            token=token,
            patch=self.patch,
            merge=merge,
            max_pixels=model.area("max_pixels", area),
            resample=self.resample,
            whole=text.text("use_bidirectional_attention", "") == "vision",
            before=(model.token_id("boi_token_id", 255999),),
            after=(model.token_id("eoi_token_id", 258882),),
        )
        self.padding = text.token_id("pad_token_id", 0)
        self.eps = settings.number("rms_norm_eps", 1e-6)
        heads, width = settings.count("num_attention_heads"), settings.size("head_dim", 64)
        if width % 4:
            raise settings.error("head_dim", "it must be a multiple of 4")
        self.spec = Attention(heads, settings.count("num_key_value_heads", heads), width, 1.0)
        theta = settings.section("rope_parameters").number("rope_theta", 100.0)
        self.rope = grid_rope(theta, width, axes=(2, 1))

        root = source.root.find("model", "", holding="embed_vision.embedding_projection.weight")
        scope, values = root / "vision_tower", CHANNELS * self.patch**2
        self.patch_embedding = (scope / "patch_embedder.input_proj").linear(
            hidden, values, role="patches"
        )
        self.longest = self.geometry.max_tokens * merge  # side, in patches
        places = settings.size("position_embedding_size", 10240)
        if places < self.longest:
            raise settings.error(
                "position_embedding_size", f"a side may have {self.longest} patches"
            )
        self.places = (scope / "patch_embedder.position_embedding_table").matrix(2 * places, hidden)
        depth = settings.count("num_hidden_layers")
        self.layers = [self._layer(scope / "encoder.layers" / index) for index in range(depth)]
        self.standardizer = self._standardizer(scope)
        self.final_norm = RMSNorm.unweighted(root / "embed_vision", hidden, self.eps)
        projection = root / "embed_vision.embedding_projection"
        self.projection = encoder_linear(projection, text_hidden, hidden, bias=False)

    def _layer(self, scope: Scope) -> Layer:
        settings, hidden, width = self.settings, self.hidden, self.spec.head_dim
        clips, inner = (
            settings.flag("use_clipped_linears", False),
            settings.size("intermediate_size"),
        )
        queries, keys = self.spec.heads * width, self.spec.kv_heads * width
        shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
        shapes["o"] = hidden, queries
        projections = [
            _Projection(scope / f"self_attn.{n}_proj", *shapes[n], clips) for n in shapes
        ]
        norms = [self._norm(scope / f"self_attn.{name}_norm", width) for name in "qk"]
        # Its rope turns each half of a head alone. Swapping the middle quarters makes it the usual.
        order = np.arange(width, dtype=np.int32).reshape(2, 2, -1).swapaxes(0, 1).ravel()
        for index in (0, 1):
            matrix = projections[index].layer.matrix
            outputs = np.arange(matrix.outputs, dtype=np.int32).reshape(-1, width)[:, order]
            projections[index].layer = Linear(matrix.take(outputs.ravel(), "rope"))
            norms[index] = RMSNorm(norms[index].weight.map(lambda w: w[order]), self.eps)
        norms.append(RMSNorm.unweighted(scope / "self_attn.v_norm", width, self.eps))
        return SandwichLayer(
            self._norm(scope / "input_layernorm", hidden),
            _Attention(self.spec, self.rope, projections, norms),
            self._norm(scope / "pre_feedforward_layernorm", hidden),
            _GatedMLP(
                _Projection(scope / "mlp.gate_proj", inner, hidden, clips),
                _Projection(scope / "mlp.up_proj", inner, hidden, clips),
                _Projection(scope / "mlp.down_proj", hidden, inner, clips),
                settings.activation("hidden_activation", "gelu_pytorch_tanh"),
            ),
            self._norm(scope / "post_attention_layernorm", hidden),
            self._norm(scope / "post_feedforward_layernorm", hidden),
        )

    def _norm(self, scope: Scope, size: int) -> RMSNorm:
        return RMSNorm((scope / "weight").vector(size), self.eps)

    def _standardizer(self, scope: Scope) -> Linear:
        """A diagonal matrix, from a sum of patches to (mean * sqrt(width) - bias) * scale."""
        hidden, gain = self.hidden, self.hidden**0.5 / self.geometry.merge**2
        scale, bias = constant(scope.name, 1.0, hidden), constant(scope.name, 0.0, hidden)
        if self.settings.flag("standardize", False):
            scale, bias = ((scope / name).vector(hidden) for name in ("std_scale", "std_bias"))

        def read(start: int, stop: int) -> Rows:
            return Rows(np.eye(stop - start, hidden, start, np.float32) * scale.read() * gain)

        name = (scope / "std_scale").name
        matrix = Matrix(name, hidden, hidden, Dense("float32"), read, min_bits=None)
        return Linear(matrix, Vector(bias.name, hidden, lambda: -bias.read() * scale.read()))

    def forward(self, ops: Ops) -> Tensor:
        pixels = ops.input("pixels", self.patch_embedding.matrix.inputs)
        x = ops.linear(pixels, self.patch_embedding, residual=ops.input("positions", self.hidden))
        x = run_layers(ops, x, self.layers, select_outputs=False)
        pooled = ops.linear(sum_of_rows(ops, x, self.geometry.merge**2), self.standardizer)
        return ops.linear(self.final_norm(ops, pooled), self.projection)

    def prepare(self, image: Image) -> Patches:
        places, (columns, rows) = self.patch_places(image), self._place_tables
        pixels = np.moveaxis(self.patch_pixels(image, places), 1, -1).reshape(places.shape[1], -1)
        positions = columns[places[2]] + rows[places[1]]
        return Patches({"pixels": 2 * pixels - 1, "positions": positions}, places)

    def finish(self, image: Image, result: Callable[[str | None], Floats]) -> Encoded:
        return super().finish(image, result)._replace(token=self.padding)

    @cached_property
    def _place_tables(self) -> list[Floats]:
        return [self.places.decode(at, at + self.longest) for at in (0, self.places.outputs // 2)]
