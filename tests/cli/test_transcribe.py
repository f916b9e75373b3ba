"""`selfright transcribe`, with whisper-tiny."""

import sys

import pexpect
import pytest

from benchmarks.recordings import words, write_sound
from selfright.cli.main import main
from tests.support.speech import WHISPER, spoken


def test_it_writes_subtitles_and_shows_a_bar_on_a_terminal(tmp_path):
    samples, said, _ = spoken(0)
    file, output = write_sound(tmp_path / "a.m4a", samples, "aac", 16_000), tmp_path / "a.srt"
    command = ["-m", "selfright", "transcribe", "--model", WHISPER, str(file), "-o", str(output)]
    terminal = pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120)
    shown = terminal.read()
    assert terminal.wait() == 0, shown
    assert "Transcribed: 100%" in shown and "WARNING" not in shown
    number, times, text = output.read_text().strip().split("\n")
    assert (number, times[:17], words(text)) == ("1", "00:00:00,000 --> ", words(said))


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "FILE"),
        (["absent.mp3"], "There is no file absent.mp3"),
        ([__file__, "-o", __file__], "the recording itself"),
        ([__file__, "-o", "absent/a.txt"], "a folder that exists"),
        ([__file__, "--word-timestamps"], "--format json"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_fetched(capsys, argv, cause):
    assert main(["transcribe", *argv]) == 1
    assert cause in capsys.readouterr().err
