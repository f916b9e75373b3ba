"""Qwen3.5's vision tower: a transformer over patches, each square of which becomes a token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from selfright.models.blocks import MLP, Layer, LayerNorm, SelfAttention, run_layers, split_qkv
from selfright.models.blocks.rope import plain_frequencies
from selfright.models.interface import Patches
from selfright.models.settings import Settings
from selfright.models.source import Scope, Source
from selfright.models.transformer import even_heads
from selfright.ops import Activation, Ops, Rope, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.errors import CheckpointError
from selfright.protocol.image_geometry import ImageGeometry
from selfright.protocol.messages import Image
from selfright.weights.files.layout import read_json

_EPS = 1e-6
_CHANNELS = 3

_Pixels = Annotated[int, msgspec.Meta(ge=1, le=2**28)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Size(msgspec.Struct, frozen=True):
    # Areas, in spite of their names.
    shortest_edge: _Pixels = 2**16
    longest_edge: _Pixels = 2**24


class _Processor(msgspec.Struct):
    """The defaults are those that Qwen3.5 is published with."""

    size: _Size = _Size()
    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[_Positive, _Positive, _Positive] = (0.5, 0.5, 0.5)
    rescale_factor: _Positive = 1 / 255
    resample: Literal[0, 1, 2, 3, 4, 5] = 3  # Pillow's filters; 3 is bicubic
    do_resize: bool = True
    do_rescale: bool = True
    do_normalize: bool = True


class Qwen3_5Vision:
    def __init__(self, source: Source, text_hidden: int) -> None:
        settings = Settings(source.checkpoint.config).section("vision_config")
        settings.only("deepstack_visual_indexes", [])
        settings.only("in_channels", _CHANNELS)
        settings.only("out_hidden_size", text_hidden)
        self.hidden = hidden = settings.size("hidden_size")
        self.frames = settings.count("temporal_patch_size")
        processor = _load_processor(source.checkpoint.path)
        self.geometry = _geometry(Settings(source.checkpoint.config), processor)
        rescale = processor.rescale_factor if processor.do_rescale else 1.0
        means = np.array(processor.image_mean if processor.do_normalize else 0.0)
        deviations = np.array(processor.image_std if processor.do_normalize else 1.0)
        self._gains, self._offsets = rescale / deviations, -means / deviations  # of each channel
        self.merged = self.geometry.merge**2
        self.max_rows = min(self.geometry.max_tokens, source.max_model_len) * self.merged
        scope = source.root.find("model.visual", "visual", holding="pos_embed.weight")

        patch_values = _CHANNELS * self.frames * self.geometry.patch**2
        self.patch_embedding = (scope / "patch_embed.proj").linear(
            hidden, patch_values, bias=True, role="patches"
        )
        places = settings.size("num_position_embeddings")
        self.side = math.isqrt(places)
        self.places = (scope / "pos_embed.weight").matrix(places, hidden)

        self.spec = even_heads(settings, hidden, "num_heads")
        if self.spec.head_dim % 4:
            raise settings.error("num_heads", "each head's width must be a multiple of 4")
        # Half of the frequencies follow a patch's row, and half its column.
        theta = settings.section("rope_parameters").number("rope_theta", 10000.0)
        half = plain_frequencies(theta, self.spec.head_dim // 2).astype(np.float32)
        self.rope = Rope(np.tile(half, 2), axes=np.repeat(np.array([1, 2], np.int32), len(half)))
        depth = settings.count("depth")
        self.layers = [self._layer(scope / "blocks" / index, settings) for index in range(depth)]

        self.merger_norm = LayerNorm(scope / "merger.norm", hidden, _EPS)
        wide = hidden * self.merged
        self.merger = _load_mlp(scope / "merger", wide, wide, text_hidden, "gelu")

    def _layer(self, scope: Scope, settings: Settings) -> Layer:
        hidden, inner = self.hidden, settings.size("intermediate_size")
        qkv = (scope / "attn.qkv").linear(3 * hidden, hidden, bias=True, role="encoder")
        output = (scope / "attn.proj").linear(hidden, hidden, bias=True, role="encoder")
        activation = settings.activation("hidden_act", "gelu_pytorch_tanh")
        return Layer(
            LayerNorm(scope / "norm1", hidden, _EPS),
            SelfAttention(
                self.spec, split_qkv(qkv, hidden, hidden), output, self.rope, causal=False
            ),
            LayerNorm(scope / "norm2", hidden, _EPS),
            _load_mlp(scope / "mlp", hidden, inner, hidden, activation),
        )

    def forward(self, ops: Ops) -> Tensor:
        pixels = ops.input("pixels", self.patch_embedding.matrix.inputs)
        x = ops.linear(pixels, self.patch_embedding, residual=ops.input("positions", self.hidden))
        x = self.merger_norm(ops, run_layers(ops, x, self.layers, select_outputs=False))
        return self.merger(ops, ops.merge_rows(x, self.merged), None)

    def blank_image(self) -> Image:
        side = self.geometry.patch * self.geometry.merge
        return Image(0, 1, side, side, bytes(side * side * _CHANNELS), digest=b"")

    def prepare(self, image: Image) -> Patches:
        patch, merge = self.geometry.patch, self.geometry.merge
        height, width = image.height // patch, image.width // patch
        # Patches are ordered so that the ones that merge into a token are neighbours.
        order = np.arange(height * width, dtype=np.int32)
        order = order.reshape(height // merge, merge, width // merge, merge).swapaxes(1, 2).ravel()
        rows, columns = np.divmod(order, width)

        pixels = np.frombuffer(image.pixels, np.uint8).reshape(height, patch, width, patch, -1)
        patches = pixels[rows, :, columns].astype(np.float32)  # [patches, y, x, channel]
        patches *= self._gains
        patches += self._offsets
        # The model was trained on video too, and sees a picture as a few equal frames.
        frames = np.repeat(patches.transpose(0, 3, 1, 2)[:, :, None], self.frames, axis=2)
        places = _stretch(_stretch(self._place_grid, height).swapaxes(0, 1), width)
        return Patches(
            {"pixels": frames.reshape(len(order), -1), "positions": places[columns, rows]},
            np.stack([np.zeros_like(rows), rows, columns]),
        )

    @cached_property
    def _place_grid(self) -> Floats:
        return self.places.decode(0, self.side**2).reshape(self.side, self.side, self.hidden)

    def rope_positions(self, images: Sequence[Image], start: int, stop: int) -> Ints:
        """An image's tokens lie on a grid, and the text after it goes on from its longer side."""
        tokens = np.arange(start, stop, dtype=np.int32)
        positions = np.tile(tokens, (3, 1))
        saved = 0  # how far positions have fallen behind token indices
        for image in images:
            height, width = self.geometry.grid(image.height, image.width)
            offsets = tokens - image.start
            inside = (offsets >= 0) & (offsets < image.length)
            positions[:, inside] = image.start - saved
            positions[1:, inside] += np.divmod(offsets[inside], width)
            saving = image.length - max(height, width)
            positions[:, offsets >= image.length] -= saving
            saved += saving
        return positions


def _load_processor(folder: Path) -> _Processor:
    """Newer checkpoints nest it in the settings of all their processors."""
    found = None
    if (file := folder / "processor_config.json").is_file():
        found = read_json(file).get("image_processor")
    if found is None and (file := folder / "preprocessor_config.json").is_file():
        found = read_json(file)
    try:
        processor = msgspec.convert(found or {}, _Processor)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The image settings in {file} are invalid: {error}.") from None
    if not processor.do_resize:
        raise CheckpointError(f"In {file}, do_resize is false: Selfright always resizes images.")
    return processor


def _geometry(model: Settings, processor: _Processor) -> ImageGeometry:
    # No config.json has these two keys: they let --hf-overrides trade detail for speed.
    most = model.area("max_pixels", processor.max_pixels or processor.size.longest_edge)
    least = model.area("min_pixels", processor.min_pixels or processor.size.shortest_edge)
    tower = model.section("vision_config")
    return ImageGeometry(
        placeholder=model.token_id("image_token_id", 248056),
        patch=tower.count("patch_size"),
        merge=tower.count("spatial_merge_size"),
        min_pixels=min(least, most),
        max_pixels=most,
        resample=processor.resample,
    )


def _load_mlp(scope: Scope, inputs: int, inner: int, outputs: int, activation: Activation) -> MLP:
    return MLP(
        (scope / "linear_fc1").linear(inner, inputs, bias=True, role="encoder"),
        (scope / "linear_fc2").linear(outputs, inner, bias=True, role="encoder"),
        activation,
    )


def _stretch(grid: Floats, length: int) -> Floats:
    """Linear interpolation along the first axis, keeping both ends in place."""
    at = np.linspace(0, len(grid) - 1, length)
    below = at.astype(int)
    above = np.minimum(below + 1, len(grid) - 1)
    share = (at - below).astype(np.float32)[:, None, None]
    stretched: Floats = grid[below] * (1 - share) + grid[above] * share
    return stretched
