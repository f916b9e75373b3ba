"""Qwen2.5-VL and Qwen3-VL: their language models, with positions in three dimensions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from selfright.models.blocks import Angles, Layer
from selfright.models.interface import constant_input
from selfright.models.llama import GGUF_MODULES
from selfright.models.qwen2 import Qwen2
from selfright.models.qwen3 import Qwen3, Qwen3Moe
from selfright.models.source import Source
from selfright.models.vision.qwen import three_axis_rope
from selfright.models.vision.qwen2_5 import Qwen2_5Tower
from selfright.models.vision.qwen3 import Qwen3Tower
from selfright.ops import Ops, Rope, Tensor
from selfright.weights.gguf.layout import GgufLayout

_BODY_NAMES = ("model.language_model", "model", "language_model", "")


class Qwen2_5VL(Qwen2):
    architectures = ("Qwen2_5_VLForConditionalGeneration",)
    model_types = ("qwen2_5_vl",)
    gguf = GgufLayout("qwen2vl", "qwen2_5_vl", GGUF_MODULES)
    defaults: ClassVar = {**Qwen2.defaults, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
    body_names = _BODY_NAMES

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.vision = Qwen2_5Tower.load(source, self.hidden)

    @cached_property
    def rope(self) -> Rope:
        context = self.source.max_model_len
        return three_axis_rope(self.settings, self.head_dim, context, [16, 24, 24], False)


@dataclass(frozen=True)
class _LayerAfterFeatures(Layer):
    """Its input gains features from part of the way through the tower. Text has none."""

    features: str

    def mix(self, ops: Ops, x: Tensor, angles: Angles) -> Tensor:
        return super().mix(ops, ops.add(x, ops.input(self.features, x.width)), angles)


class Qwen3VL(Qwen3):
    architectures = ("Qwen3VLForConditionalGeneration",)
    model_types = ("qwen3_vl",)
    gguf = GgufLayout("qwen3vl", "qwen3_vl", GGUF_MODULES)
    defaults: ClassVar = {**Qwen3.defaults, "rope_theta": 5e5}
    body_names = _BODY_NAMES

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.vision = tower = Qwen3Tower.load(source, self.hidden)
        names, layers = tower.feature_names if tower else [], list(self.layers)
        if len(names) >= self.depth:
            raise self.settings.error("num_hidden_layers", f"images feed {len(names) + 1} layers")
        for index, name in enumerate(names, start=1):
            layers[index] = _LayerAfterFeatures(**vars(layers[index]), features=name)
        self.layers = layers
        self.token_inputs = dict.fromkeys(names, constant_input(*[0] * self.hidden))

    @cached_property
    def rope(self) -> Rope:
        context = self.source.max_model_len
        return three_axis_rope(self.settings, self.head_dim, context, [24, 20, 20], True)


class Qwen3VLMoe(Qwen3VL, Qwen3Moe):
    architectures = ("Qwen3VLMoeForConditionalGeneration",)
    model_types = ("qwen3_vl_moe",)
    gguf = replace(Qwen3Moe.gguf, architecture="qwen3vlmoe", model_type="qwen3_vl_moe")
    defaults: ClassVar = {**Qwen3Moe.defaults, "rope_theta": 5e5, "norm_topk_prob": True}

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("norm_topk_prob", True)
