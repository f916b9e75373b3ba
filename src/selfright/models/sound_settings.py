"""Checks that a checkpoint asks for the one spectrogram that Selfright computes."""

from __future__ import annotations

from pathlib import Path

from selfright.media.spectrogram import HOP, WINDOW
from selfright.models.settings import Settings
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.weights.files.layout import read_json

_FIXED = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": WINDOW, "dither": 0}


def check_processor(folder: Path) -> None:
    """Newer checkpoints nest it in the settings of all their processors."""
    for name in ("preprocessor_config.json", "processor_config.json"):
        if (folder / name).is_file():
            stated = Settings(read_json(folder / name), file=name)
            for key, value in _FIXED.items():
                stated.only(key, value)
                stated.section("feature_extractor").only(key, value)
