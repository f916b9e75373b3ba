"""Recordings of known text, spoken by a Piper voice (en_US-ljspeech-medium), and word error rates.

Synthetic speech is cleaner than people's, so its error rates compare engines and nothing more.
Speaking needs `pip install piper-tts`. As a script, it writes a few sentences to a small file.
"""

from __future__ import annotations

import random
import re
import sys
from pathlib import Path

import av
import numpy as np

from benchmarks.workspace import CACHE, making
from selfright.media.sound import load_sound
from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SAMPLE_RATE

_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCES = (
    "The morning train was late again, so we walked to the office.",
    "Please remember to water the plants before you leave for the weekend.",
    "My sister found an old map in the drawer of her new desk.",
    "The children built a small boat and carried it down to the river.",
    "Nobody expected the museum to be so crowded on a rainy afternoon.",
    "He opened the window and listened to the birds in the garden.",
    "A good teacher knows when to speak and when to listen.",
    "The doctor told him to rest for a week and drink plenty of water.",
    "We bought fresh bread, a piece of cheese and some apples at the market.",
    "After the storm, the whole village came out to clear the road.",
    "She has been learning to play the piano since last winter.",
    "The library closes early on Friday, but it stays open late on Monday.",
    "If you follow this path through the forest, you will reach the lake by noon.",
    "Our company plans to open a second factory near the coast next year.",
    "The cat jumped onto the table and knocked over a glass of milk.",
    "Scientists have discovered a new kind of fish deep in the ocean.",
    "I would like to book a quiet room with a view of the mountains.",
    "The engine made a strange noise, and then the car slowly came to a stop.",
    "Every summer, my grandfather tells the same story about the bear.",
    "They painted the kitchen yellow because it never gets much sunlight.",
    "The meeting has been moved to the large room at the end of the hall.",
    "It takes patience to grow tomatoes in such a cold climate.",
    "When the music stopped, the audience stood up and began to cheer.",
    "Could you tell me where I can find the nearest post office?",
    "The farmer repaired the fence while his dog slept under a tree.",
    "Most of the passengers were asleep when the ship entered the port.",
    "Her first novel was about a family that lived on a distant island.",
    "Turn left at the church and keep going until you see the bridge.",
    "The price of coffee has gone up twice since the beginning of spring.",
    "We watched the stars for an hour and then went back inside.",
    "The students were asked to explain how they had solved the problem.",
    "A letter arrived this morning with no name on the envelope.",
)
SLOT_SECONDS = 6  # of each sentence in the small file


def spoken(index: int) -> Floats:
    """One of the sentences."""
    path = CACHE / "speech" / f"{index}.npy"
    if not path.exists():
        from huggingface_hub import hf_hub_download
        from piper import PiperVoice

        files = [hf_hub_download("rhasspy/piper-voices", _VOICE + end) for end in ("", ".json")]
        voice = PiperVoice.load(*files)
        for number, sentence in enumerate(SENTENCES):
            parts = [part.audio_float_array for part in voice.synthesize(sentence)]
            sound = load_sound((np.concatenate(parts), voice.config.sample_rate), 60, "speech")
            with making(path.with_stem(str(number))) as partial:
                np.save(partial, 0.7 * sound)
    samples: Floats = np.load(path)
    return samples


def recording(seconds: float, clips: list[Floats] | None = None) -> tuple[Floats, str]:
    """Sentences in a shuffled order, with short pauses and faint noise, and their text."""
    clips = clips or [spoken(index) for index in range(len(SENTENCES))]
    draw, order = random.Random(0), list(range(len(clips)))
    parts, texts = [], []
    while sum(map(len, parts)) < seconds * SAMPLE_RATE:
        if len(texts) % len(order) == 0:
            order = draw.sample(order[:-1], len(order) - 1) + order[-1:]  # none twice in a row
        index = order[len(texts) % len(order)]
        parts += [clips[index], np.zeros(int(draw.uniform(0.2, 0.9) * SAMPLE_RATE), np.float32)]
        texts.append(SENTENCES[index])
    samples = np.concatenate(parts)
    samples += np.random.default_rng(0).standard_normal(len(samples), np.float32) * 0.002
    return samples, " ".join(texts)


def write_sound(
    path: Path, samples: Floats, codec: str, rate: int, layout: str = "mono", bits: int = 64_000
) -> Path:
    """The kind of file follows from its suffix."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.bit_rate = bits
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(heard: str, said: str) -> float:
    """In percent: the fewest words to change, add and remove, over those that were said."""
    wanted = np.array(words(said))
    places = costs = np.arange(len(wanted) + 1)
    for word in words(heard):
        step = np.minimum(
            costs + 1, np.append(len(places) + costs[0], costs[:-1] + (wanted != word))
        )
        costs = np.minimum.accumulate(step - places) + places
    return 100 * float(costs[-1]) / len(wanted)


if __name__ == "__main__":
    slots = [np.pad(spoken(i), (0, SLOT_SECONDS * SAMPLE_RATE - len(spoken(i)))) for i in range(6)]
    write_sound(Path(sys.argv[1]), np.concatenate(slots), "libopus", SAMPLE_RATE, bits=16_000)
