"""`selfright transcribe`: writes what is said in a recording, as text or as subtitles."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from selfright.arguments import values
from selfright.arguments.engine_args import EngineArgs
from selfright.arguments.flags import Flag
from selfright.arguments.parser import read_command_line
from selfright.cli.talking.options import quiet_engine
from selfright.protocol.errors import ConfigError

_USUAL_MODEL = "openai/whisper-small"
_SUFFIXES = {".txt": "text", ".srt": "srt", ".vtt": "vtt", ".json": "json"}
_FLAGS = [
    Flag("output", values.text, None, "write to this file (default: standard output)", "-o"),
    Flag(
        "format",
        values.choice(*_SUFFIXES.values()),
        None,
        "text, srt, vtt, or json with the times (default: by the output's suffix, or text)",
    ),
    Flag("language", values.text, None, "the spoken language, such as en (default: detect it)"),
    Flag("translate", values.switch, False, "write it in English"),
    Flag(
        "prompt", values.text, "", "text that might have come before, with names as you spell them"
    ),
    Flag("word_timestamps", values.switch, False, "give each word's times, in json"),
]


def main(argv: list[str]) -> int:
    purpose = f"Write what is said in a recording. --model is {_USUAL_MODEL} unless you name one."
    operand = Flag("file", values.text, None, "a recording: WAV, MP3, M4A, OGG, FLAC or WebM")
    prog = "selfright transcribe"
    chosen, given = read_command_line(argv, prog, purpose, _FLAGS, "", operand=operand)
    args = EngineArgs(**{"model": _USUAL_MODEL, **chosen})
    file, output = given["file"], given["output"] and Path(given["output"])
    format = given["format"] or _SUFFIXES.get(output.suffix.lower() if output else "", "text")
    _check_paths(file, output)
    if given["word_timestamps"] and format != "json":
        raise ConfigError("Only --format json has room for --word-timestamps.")

    engine = quiet_engine(args)
    try:  # these are imported while the worker loads
        from selfright.api.transcribing import transcribe
        from selfright.frontend.transcription.formats import TEXT_FORMATS, as_verbose_json
        from selfright.frontend.transcription.options import TranscriptionOptions

        options = TranscriptionOptions(
            task="translate" if given["translate"] else "transcribe",
            language=given["language"],
            prompt=given["prompt"],
            timestamps="word"
            if given["word_timestamps"]
            else None
            if format == "text"
            else "segment",
        )
        (transcript,) = transcribe(engine, [(file, file)], options, sys.stderr.isatty())
    finally:
        engine.shutdown()
    if format == "json":
        fields = as_verbose_json(transcript, options.task, ("segment", str(options.timestamps)))
        text = json.dumps(fields, ensure_ascii=False) + "\n"
    else:
        text = TEXT_FORMATS[format](transcript)
    if not output:
        sys.stdout.write(text)
        return 0
    try:
        output.write_text(text, "utf-8")
    except OSError as error:
        sys.stdout.write(text)
        raise ConfigError(f"{output} cannot be written: {error.strerror}.") from None
    return 0


def _check_paths(file: str, output: Path | None) -> None:
    """Before a model is downloaded."""
    if not Path(file).is_file():
        raise ConfigError(f"There is no file {file}.")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ConfigError(f"--output {output} must be a file in a folder that exists.")
    if output and output.exists() and output.samefile(file):
        raise ConfigError(f"--output {output} is the recording itself.")
