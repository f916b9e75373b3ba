"""Reads a batch file one line at a time, however it was saved."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

from selfright.protocol.errors import ConfigError

# What cannot be decoded becomes a lone surrogate, which then spoils only its own line.
_MARK = "selfright-batch"
codecs.register_error(_MARK, lambda error: ("\udcff", getattr(error, "end")))  # noqa: B009
# Byte-order marks also stand inside joined files, and DOS ends a file with Ctrl-Z.
_BLANKS = " \t\r\n\f\v\xa0\ufeff\u200b\x1a\0"
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"(\xb5/\xfd": "zstd", b"PAR1": "Parquet"}


@dataclass(frozen=True)
class Line:
    """One that is not blank."""

    number: int  # as an editor counts
    index: int  # among those that are not blank
    data: bytes  # UTF-8
    problem: str | None = None


def read_lines(path: str, max_bytes: int) -> Iterator[Line]:
    try:
        with open(path, "rb") as file:
            text = io.TextIOWrapper(file, _encoding(path, file.peek(4)[:4]), _MARK)
            yield from _lines(path, text, max_bytes)
    except OSError as error:
        advice = " Download it first." if "://" in path else ""
        raise ConfigError(
            f"The input file {path} cannot be read: {error.strerror}.{advice}"
        ) from None


def count_lines(path: str, max_bytes: int) -> int | None:
    """None for a pipe, which can be read only once."""
    is_pipe = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return None if is_pipe else sum(1 for _ in read_lines(path, max_bytes))


def _encoding(path: str, start: bytes) -> str:
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise ConfigError(f"{path} is a {kind} file. Give plain text, one request to a line.")
    return json.detect_encoding(start)


def _lines(path: str, file: io.TextIOWrapper, max_bytes: int) -> Iterator[Line]:
    number = index = 0
    while text := file.readline(max_bytes + 1):
        number += 1
        too_long = len(text) > max_bytes and not text.endswith("\n")
        while too_long and (rest := file.readline(2**20)) and not rest.endswith("\n"):
            pass
        text = text.strip(_BLANKS)
        if not text and not too_long:
            continue
        if index == 0 and (text in ("{", "[") or text.startswith("[{")):
            raise ConfigError(
                f"{path} holds indented JSON or an array, but a batch file has one whole request "
                "on each line. `jq -c` rewrites it, with '.[]' for an array."
            )
        try:
            data, problem = text.encode(), None
        except UnicodeEncodeError as error:
            data = text.encode(errors="replace")
            encoding = file.encoding.removesuffix("-sig").upper()
            problem = f"character {error.start + 1} is not valid {encoding}. Save the file as UTF-8"
        if too_long or len(data) > max_bytes:
            data, problem = data[:1024], f"it is longer than {max_bytes} bytes (--max-body-bytes)"
        yield Line(number, index, data, problem)
        index += 1
