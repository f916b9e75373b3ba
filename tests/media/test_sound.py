"""Decoding sound files and arrays, and cutting recordings at their pauses."""

import sys
import wave
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import selfright.media
from benchmarks.recordings import recording, write_sound
from selfright.media.pauses import is_a_pause, is_steady, pieces
from selfright.media.sound import as_floats, load_sound
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.errors import RequestError
from tests.support.speech import clips, noise, spoken

KINDS = {
    "wav": ("pcm_s24le", 8_000, "5.1"),
    "mp3": ("libmp3lame", 44_100, "stereo"),
    "m4a": ("aac", 48_000, "stereo"),
    "ogg": ("libopus", 48_000, "mono"),
    "flac": ("flac", 96_000, "stereo"),
    "webm": ("libopus", 24_000, "stereo"),
}
WINDOW = 30 * SAMPLE_RATE


def tone(seconds, rate=SAMPLE_RATE):
    return (0.3 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)).astype(np.float32)


def pitch(samples):
    return np.abs(np.fft.rfft(as_floats(samples))).argmax() * SAMPLE_RATE / len(samples)


def refusal(given, most_seconds=60):
    with pytest.raises(RequestError) as caught:
        load_sound(given, most_seconds, "file")
    assert caught.value.param == "file"
    return str(caught.value)


@pytest.fixture(scope="module", params=KINDS)
def file(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sound") / f"tone.{request.param}"
    return write_sound(path, tone(3) + noise(3, 0.01), *KINDS[request.param])


def test_each_kind_of_file_decodes_by_its_contents(file):
    samples = load_sound(file.read_bytes(), 60, "file")
    assert len(samples) / SAMPLE_RATE == pytest.approx(3, abs=0.05)
    assert pitch(samples) == pytest.approx(440, abs=1)
    assert np.array_equal(samples, load_sound(file, 60, "file"))


@pytest.mark.parametrize("kept", [0.005, 0.6])
def test_a_truncated_file_is_called_so(file, kept):
    data = file.read_bytes()
    assert "truncated" in refusal(data[: int(len(data) * kept)])


def test_a_recording_over_the_limit_is_refused_by_its_stated_length(file):
    assert "at least 3.0 s; the limit is 2 s (--max-audio-seconds)" in refusal(file, 2)


def test_one_that_states_no_length_is_refused_as_it_passes_the_limit(tmp_path):
    file = write_sound(tmp_path / "tone.aac", tone(5), "aac", 16_000)
    assert "at least 2.0 s; the limit is 2 s" in refusal(file, 2)


def test_a_wav_that_was_written_to_a_pipe_is_not_truncated(tmp_path):
    data = bytearray(write_sound(tmp_path / "a.wav", tone(1), "pcm_s16le", 16_000).read_bytes())
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = b"\xff" * 4
    assert len(load_sound(data, 60, "file")) == SAMPLE_RATE


def test_what_is_no_recording_is_refused_with_the_cause(tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    with wave.open(str(tmp_path / "none.wav"), "wb") as empty:
        empty.setparams((1, 2, 16_000, 0, "NONE", ""))
    other = write_sound(tmp_path / "other.wav", tone(1), "pcm_s16le", 16_000)
    assert refusal(b"") == "file is empty."
    assert "not sound in a known format" in refusal(b"Dear Sir,\n" * 100)
    assert "not sound in a known format" in refusal(tmp_path / "a.png")
    assert "holds no sound" in refusal(tmp_path / "none.wav")
    assert "No such file" in refusal(tmp_path / "absent.wav")
    assert "not a regular file" in refusal(tmp_path)
    playlist = tmp_path / "list.ffconcat"
    playlist.write_text(f"ffconcat version 1.0\nfile {other.name}\n")
    assert "not sound in a known format" in refusal(playlist)


def test_arrays_come_at_any_rate_and_with_channels_on_either_axis():
    stereo = np.stack([tone(2, 44_100)] * 2)
    for given in (stereo, stereo.T, (stereo[0] * 32768).astype(np.int16), stereo[0].tolist()):
        samples = load_sound((given, 44_100), 60, "file")
        assert len(samples) == 2 * SAMPLE_RATE
        assert np.abs(samples - tone(2))[100:-100].max() < 1e-3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ((np.zeros(0), 16_000), "is empty"),
        ((np.zeros(9), 0), "sample rate of 0"),
        ((np.full(9, np.nan), 16_000), "NaN"),
        ((np.zeros(9, np.int64), 16_000), "floats or int16"),
        ((np.zeros(61_000), 1000), "lasts 61.0 s"),
        ({"array": []}, "must be a file"),
    ],
)
def test_a_bad_array_is_refused(given, cause):
    assert cause in refusal(given)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "selfright.media.sound_files", raising=False)
    monkeypatch.delattr(selfright.media, "sound_files", raising=False)
    assert "audio extra" in refusal(b"RIFF")
    assert len(load_sound(tone(1), 60, "file")) == SAMPLE_RATE


def test_a_long_recording_is_cut_only_in_pauses_and_loses_no_sample():
    samples, _ = recording(600, clips())
    runs = list(pieces(samples, WINDOW))
    assert (runs[0].start, runs[-1].stop) == (0, len(samples))
    for before, after in pairwise(runs):
        assert before.stop == after.start
        assert 20 * SAMPLE_RATE <= len(before) <= WINDOW
        assert np.abs(samples[before.stop - 800 : before.stop + 800]).max() < 0.02


def test_silence_is_left_out():
    speech, quiet = spoken(0)[0], noise(70, 5e-5)
    assert not list(pieces(quiet, WINDOW))
    (run,) = pieces(np.concatenate([quiet, speech, quiet]), WINDOW)
    assert len(quiet) - SAMPLE_RATE < run.start < len(quiet) + 800
    assert run.stop > len(quiet) + len(speech)


def test_hiss_and_hum_are_steady_and_speech_under_louder_hiss_is_not():
    speech = clips()[0]
    hiss = noise(len(speech) / SAMPLE_RATE + 1, speech.std() * 2)[: len(speech)]
    assert is_steady(hiss) and is_steady(tone(5))
    assert is_steady(noise(30, 0.1, seed=1)) and is_steady(np.pad(hiss, 10 * SAMPLE_RATE))
    assert not is_steady(speech + hiss) and not is_steady(speech[:8000])


def test_a_moment_is_a_pause_only_if_it_is_far_quieter_than_the_speech():
    speech = clips()[0]
    assert is_a_pause(noise(0.5, 0.002), speech)
    assert not is_a_pause(speech[4000:12_000], speech) and not is_a_pause(speech / 20, speech)
