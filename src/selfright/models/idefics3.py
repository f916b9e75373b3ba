"""Idefics3 and SmolVLM: Llama, with a tower that takes an image tile by tile."""

from __future__ import annotations

from selfright.models.llama import Llama
from selfright.models.source import Source
from selfright.models.vision.siglip import Idefics3Tower


class Idefics3(Llama):
    architectures = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    model_types = ("idefics3", "smolvlm")
    body_names = ("model.text_model", "text_model", "model")
    # Only the tower reads the first. The others were left by the code that trained it.
    inert_settings = ("scale_factor", "pixel_shuffle_factor")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.settings.only("model_type", "llama")
        self.settings.only("use_resampler", False)
        self.vision = Idefics3Tower.load(source, self.hidden)
