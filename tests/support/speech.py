"""Six sentences in a Piper voice, written by `python -m benchmarks.recordings speech.ogg`."""

from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.recordings import SENTENCES, SLOT_SECONDS
from selfright.media.sound import as_floats, load_sound
from selfright.protocol.encoder_decoder import SAMPLE_RATE

WHISPER = "openai/whisper-tiny"


@cache
def clips():
    """Each sentence, without the silence that follows it in the file."""
    whole = as_floats(load_sound(Path(__file__).with_name("speech.ogg"), 60, "the clips"))
    slots = np.array_split(whole, range(0, len(whole), SLOT_SECONDS * SAMPLE_RATE)[1:6])
    return [slot[: np.flatnonzero(np.abs(slot) > 0.01)[-1] + 800] for slot in slots]


def spoken(*indices, pause=0.6):
    """Those sentences with a pause after each, their text, and each one's start and end."""
    gap = np.zeros(int(pause * SAMPLE_RATE), np.float32)
    parts = [part for index in indices for part in (clips()[index], gap)]
    edges = np.cumsum([0, *map(len, parts)])[:-1] / SAMPLE_RATE
    return np.concatenate(parts), " ".join(SENTENCES[i] for i in indices), edges.reshape(-1, 2)


def noise(seconds, level, seed=0):
    samples = np.random.default_rng(seed).standard_normal(int(seconds * SAMPLE_RATE), np.float32)
    return samples * np.float32(level)
