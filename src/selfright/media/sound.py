"""Sound as the models hear it: one channel at 16 kHz, from a file, its bytes, or an array."""

from __future__ import annotations

import os
import reprlib
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from selfright.ops.matrices import Floats
from selfright.protocol.encoder_decoder import SAMPLE_RATE
from selfright.protocol.errors import RequestError, UnavailableError
from selfright.system.bounded.process import OutOfMemory, OutOfTime
from selfright.system.bounded.processes import run_bounded

# float32, or int16 where it was decoded from a file.
Samples = NDArray[Any]

_DECODER_BYTES = 512 << 20
_DECODER_SECONDS = 10.0  # and a twentieth of the longest recording's length
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 64
_LOUDEST = 1e6  # its square, summed over a frame, must stay finite


def load_sound(given: Any, most_seconds: float, field: str) -> Samples:
    """`given` is a path, a file's bytes, an array at 16 kHz, or an array and its rate."""
    if isinstance(given, bytes | bytearray | str | os.PathLike):
        return _from_file(given, most_seconds, field)
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], Real)
    values, rate = given if is_pair else (given, SAMPLE_RATE)
    if rate not in _RATES:
        raise RequestError(
            f"{field} has a sample rate of {rate}; it must be a whole number from {_RATES[0]} to "
            f"{_RATES[-1]}.",
            field,
        )
    samples = _from_array(values, int(rate), most_seconds, field)
    return samples if rate == SAMPLE_RATE else _decoder(field).resampled(samples, int(rate))


def as_floats(samples: Samples) -> Floats:
    if samples.dtype == np.int16:
        return np.asarray(samples, np.float32) / np.float32(32768)
    return np.asarray(samples, np.float32)


def _from_array(values: Any, rate: int, most_seconds: float, field: str) -> Floats:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    has_channels = array.ndim == 2 and min(array.shape) <= _MOST_CHANNELS
    if not (array.ndim == 1 or has_channels) or not (
        array.dtype.kind == "f" or array.dtype == np.int16
    ):
        raise RequestError(
            f"{field} must be a file, its bytes, or (samples, rate), where the samples are floats "
            f"or int16 in one or two dimensions; got {reprlib.repr(values)}.",
            field,
        )
    if not array.size:
        raise RequestError(f"{field} is empty.", field)
    if (seconds := max(array.shape) / rate) > most_seconds:
        raise RequestError(
            f"{field} lasts {seconds:,.1f} s; the limit is {most_seconds:,g} s "
            "(--max-audio-seconds).",
            field,
        )
    if not -_LOUDEST <= float(array.min()) <= float(array.max()) <= _LOUDEST:
        raise RequestError(f"{field} has samples that are NaN, or far outside -1 to 1.", field)
    samples = as_floats(array)
    return samples.mean(axis=int(np.argmin(array.shape))) if has_channels else samples


def _from_file(given: Any, most_seconds: float, field: str) -> Samples:
    """The samples are mapped from a temporary file, so a long recording takes little memory."""
    decode = _decoder(field).decode
    seconds = _DECODER_SECONDS + most_seconds / 20
    try:
        with ExitStack() as files:
            if isinstance(given, bytes | bytearray):
                given = _written(given, files)
            output = files.enter_context(NamedTemporaryFile(prefix="selfright-sound-"))
            arguments = (Path(given).absolute(), output.name, most_seconds, field)
            run_bounded(decode, *arguments, seconds=seconds, memory=_DECODER_BYTES)
            return np.memmap(output, np.int16, "r")
    except OutOfTime:
        raise RequestError(f"{field} took over {seconds:,.0f} s to decode.", field) from None
    except OutOfMemory:
        raise RequestError(
            f"{field} cannot be decoded: the decoder crashed, or needed over "
            f"{_DECODER_BYTES >> 20} MiB. The file may be damaged.",
            field,
        ) from None
    except OSError as error:
        raise UnavailableError(
            f"Decoded sound cannot be written to the temporary folder (TMPDIR): {error.strerror}."
        ) from None


def _written(data: bytes | bytearray, files: ExitStack) -> str:
    file = files.enter_context(NamedTemporaryFile(prefix="selfright-sound-"))  # noqa: SIM115
    file.write(data)
    file.flush()
    return file.name


def _decoder(field: str) -> ModuleType:
    try:
        from selfright.media import sound_files
    except ModuleNotFoundError as error:
        raise RequestError(
            f"Decoding or resampling sound needs the package {error.name}: install Selfright with "
            "its audio extra, or run `pip install av`.",
            field,
        ) from None
    return sound_files
