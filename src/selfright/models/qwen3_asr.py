"""Qwen3-ASR: Qwen3, whose prompt holds the output of a tower for sound."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from selfright.media.spectrogram import HOP, log_mel
from selfright.models.blocks import MLP, Layer, LayerNorm, SelfAttention, run_layers
from selfright.models.blocks.rope import RopeSettings
from selfright.models.interface import Encoded, Patches
from selfright.models.qwen3 import Qwen3
from selfright.models.settings import Settings
from selfright.models.sound_settings import check_processor
from selfright.models.source import Scope, Source
from selfright.models.transformer import even_heads
from selfright.models.vision.tower import encoder_linear
from selfright.ops import Ops, Rope, Tensor
from selfright.ops.matrices import Floats, Ints
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.messages import Image
from selfright.protocol.sound_geometry import SoundGeometry

_EPS = 1e-5
_STRIDE = 8  # three convolutions, each of which halves the frames and the bands


class Qwen3ASR(Qwen3):
    architectures = ("Qwen3ASRForConditionalGeneration",)
    model_types = ("qwen3_asr",)
    # As transformers names them, and as they were first published.
    body_names = ("model.language_model", "thinker.model")
    head_names = ("lm_head", "thinker.lm_head")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if source.config.language_model_only or source.pooling:
            source.ignored.extend(["*.audio_tower.*", "*.multi_modal_projector.*"])
        else:
            self.vision = SoundTower(source, self.body.parent, self.hidden)

    @cached_property
    def rope(self) -> Rope:
        """Its config may share the frequencies among three axes, which sound keeps equal."""
        context = self.source.max_model_len
        return RopeSettings(self.settings).build(self.head_dim, context, ["interleaved"])


class SoundTower:
    """Each run of frames is convolved alone, and attention spans a window of several runs."""

    def __init__(self, source: Source, parent: Scope, text_hidden: int) -> None:
        model = Settings(source.checkpoint.config)
        self.settings = settings = model.section("audio_config")
        settings.only("scale_embedding", False)
        settings.only("output_dim", text_hidden)
        check_processor(source.checkpoint.path)
        settings.only("n_window", 50)  # transformers counts 13 tokens in any run
        self.geometry = SoundGeometry(
            placeholder=model.token_id("audio_token_id", 151676),
            shortest=SAMPLE_RATE // 2,
            longest=30 * SAMPLE_RATE,
            hop=HOP,
            run=100,
            stride=_STRIDE,
        )
        self.max_rows = self.geometry.max_tokens
        self.run_rows = self.geometry.tokens(self.geometry.run * HOP)
        runs = settings.count("n_window_infer", 800, least=self.geometry.run) // self.geometry.run
        self.window = runs * self.run_rows
        self.bands = settings.count("num_mel_bins", 128)
        self.hidden = hidden = settings.size("d_model")
        self.activation = settings.activation("activation_function", "gelu")

        scope, channels = parent / "audio_tower", settings.count("downsample_hidden_size", 480)
        self.convolutions = [
            (scope / "conv2d1").linear(channels, 9, bias=True, role="patches"),
            *(encoder_linear(scope / f"conv2d{n}", channels, 9 * channels) for n in (2, 3)),
        ]
        columns = channels * -(-self.bands // _STRIDE)
        self.first = encoder_linear(scope / "conv_out", hidden, columns, bias=False)
        depth = settings.count("encoder_layers")
        self.layers = [self._layer(scope / "layers" / index) for index in range(depth)]
        self.norm = LayerNorm(scope / "ln_post", hidden, _EPS)
        inner, outer = (parent / f"multi_modal_projector.linear_{n}" for n in (1, 2))
        if (scope / "proj1.weight").exists():
            inner, outer = scope / "proj1", scope / "proj2"
        self.projector = MLP(
            encoder_linear(inner, hidden, hidden),
            encoder_linear(outer, text_hidden, hidden),
            self.activation,
        )

    def blank_image(self) -> Image:
        return Image(0, self.geometry.tokens(1), 1, 1, bytes(4), digest=b"")

    def prepare(self, image: Image) -> Patches:
        geometry, samples = self.geometry, np.frombuffer(image.pixels, np.float32)
        count, rows = max(len(samples), geometry.shortest) // HOP, geometry.tokens(len(samples))
        frames = np.pad(log_mel(samples, count, self.bands), ((0, -count % geometry.run), (0, 0)))
        runs = frames.reshape(-1, geometry.run, self.bands)
        runs = np.pad(runs, ((0, 0), (0, -geometry.run % _STRIDE), (0, 0)))
        places = np.arange(rows)
        before = places % self.window
        inputs = {
            "frames": runs.reshape(-1, _STRIDE * self.bands)[:rows],
            "times": self._sinusoids[places % self.run_rows],
            "reach": np.stack([before, self.window - 1 - before], 1).astype(np.float32),
        }
        return Patches(inputs, np.zeros((3, rows), np.int32))

    def forward(self, ops: Ops) -> Tensor:
        x, bands, length = ops.input("frames", _STRIDE * self.bands), self.bands, self.geometry.run
        for layer in self.convolutions:
            x = ops.conv2d(x, layer, "gelu", bands, length)
            bands, length = -(-bands // 2), -(-length // 2)
        x = ops.linear(x, self.first, residual=ops.input("times", self.hidden))
        x = self.norm(ops, run_layers(ops, x, self.layers, select_outputs=False))
        return self.projector(ops, x, None)

    def finish(self, image: Image, result: Callable[[str | None], Floats]) -> Encoded:
        return Encoded(result(None), {})

    def rope_positions(self, images: Sequence[Image], start: int, stop: int) -> Ints:
        return np.tile(np.arange(start, stop, dtype=np.int32), (3, 1))

    @cached_property
    def _sinusoids(self) -> Floats:
        angles = np.outer(np.arange(self.run_rows), np.geomspace(1, 1e-4, self.hidden // 2))
        return np.concatenate([np.sin(angles), np.cos(angles)], axis=1, dtype=np.float32)

    def _layer(self, scope: Scope) -> Layer:
        hidden, inner = self.hidden, self.settings.size("encoder_ffn_dim")
        *qkv, output = (
            encoder_linear(scope / f"self_attn.{name}_proj", hidden, hidden)
            for name in ("q", "k", "v", "out")
        )
        spec = even_heads(self.settings, hidden, "encoder_attention_heads")
        return Layer(
            LayerNorm(scope / "self_attn_layer_norm", hidden, _EPS),
            SelfAttention(spec, qkv, output, causal=False, reach="reach"),
            LayerNorm(scope / "final_layer_norm", hidden, _EPS),
            MLP(
                encoder_linear(scope / "fc1", inner, hidden),
                encoder_linear(scope / "fc2", hidden, inner),
                self.activation,
            ),
        )
