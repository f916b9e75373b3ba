"""Reads a batch file one line at a time, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from selfright.protocol.errors import ConfigError

# What cannot be decoded becomes a lone surrogate, which then spoils only its own line.
UNDECODABLE = "\udcff"
_MARK = "selfright-batch"
codecs.register_error(_MARK, lambda error: (UNDECODABLE, getattr(error, "end")))  # noqa: B009
# Byte-order marks also stand inside joined files, and DOS ends a file with Ctrl-Z.
BLANKS = " \t\r\n\f\v\xa0\ufeff\u200b\x1a\0"
_ARCHIVES = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"(\xb5/\xfd": "zstd", b"PAR1": "Parquet"}
_CUSTOM_ID = re.compile(
    r"""["']custom_id["']\s*:\s*(?:("(?:[^"\\]|\\.){0,4096}"|-?\d{1,18})|'([^'\\]{0,4096})')\s*[,}]"""
)
_KEPT_OF_A_LONG_LINE = 2**14  # characters from each end, where its custom_id would be


@dataclass(frozen=True)
class Line:
    """One that is not blank."""

    number: int  # as an editor counts
    index: int  # among those that are not blank
    data: bytes  # UTF-8, unless it has a problem
    problem: str | None = None

    def damaged_custom_id(self) -> str | int | None:
        """For a line that is not JSON: its custom_id, if that part of it is whole."""
        for found in _CUSTOM_ID.finditer(self.data.decode(errors="replace")):
            with suppress(ValueError):  # a bad escape, or half of a surrogate pair
                custom_id: str | int = json.loads(found[1]) if found[1] else found[2]
                if "\ufffd" not in str(custom_id).encode().decode():
                    return custom_id
        return None


def read_lines(path: str, max_bytes: int) -> Iterator[Line]:
    with open_text(path) as text:
        yield from split_lines(path, text, max_bytes)


@contextmanager
def open_text(
    path: str, name: str | None = None, encoding: str | None = None, newline: str | None = None
) -> Iterator[io.TextIOWrapper]:
    """`-` is standard input, and a name that ends in .gz is unpacked. `name` is for messages."""
    name = name or path
    with naming_read_errors(name), ExitStack() as files:
        file: io.BufferedReader | gzip.GzipFile
        file = files.enter_context(open(os.dup(0) if path == "-" else path, "rb"))
        if path.lower().endswith(".gz"):
            file = files.enter_context(gzip.GzipFile(fileobj=file))
        marked = _encoding(name, file.peek(4)[:4])
        yield io.TextIOWrapper(
            file, marked if marked != "utf-8" else encoding or marked, _MARK, newline
        )


@contextmanager
def naming_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        advice = " Download it first." if "://" in name else ""
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"The input file {name} cannot be read: {cause}.{advice}") from None


def is_pipe(path: str) -> bool:
    """Such an input can be read only once."""
    return path == "-" or (
        os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    )


def count_lines(path: str, max_bytes: int) -> int | None:
    return None if is_pipe(path) else sum(1 for _ in read_lines(path, max_bytes))


def _encoding(path: str, start: bytes) -> str:
    for magic, kind in _ARCHIVES.items():
        if start.startswith(magic):
            raise ConfigError(
                f"{path} is a {kind} file, though its name does not say so. "
                "Give plain text, or gzipped text whose name ends in .gz."
            )
    return json.detect_encoding(start)


def split_lines(path: str, file: io.TextIOWrapper, max_bytes: int) -> Iterator[Line]:
    number = index = 0
    while text := file.readline(max_bytes + 1):
        number += 1
        too_long = len(text) > max_bytes and not text.endswith("\n")
        end = text[-_KEPT_OF_A_LONG_LINE:]
        while too_long and not end.endswith("\n") and (rest := file.readline(2**20)):
            end = (end + rest)[-_KEPT_OF_A_LONG_LINE:]
        text = text.strip(BLANKS)
        if not text and not too_long:
            continue
        if index == 0 and (text in ("{", "[") or text.startswith("[{")):
            raise ConfigError(
                f"{path} holds indented JSON or an array, but it must have one whole object "
                "on each line. `jq -c` rewrites it, with '.[]' for an array."
            )
        try:
            data, problem = text.encode(), None
        except UnicodeEncodeError as error:
            data = text.encode(errors="surrogatepass")
            encoding = file.encoding.removesuffix("-sig").upper()
            problem = f"character {error.start + 1} is not valid {encoding}. Save the file as UTF-8"
        if too_long or len(data) > max_bytes:
            data = f"{text[:_KEPT_OF_A_LONG_LINE]}\n{end}".encode(errors="surrogatepass")
            problem = f"it is longer than {max_bytes} bytes (--max-body-bytes)"
        yield Line(number, index, data, problem)
        index += 1
