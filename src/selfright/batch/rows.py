"""The form of an output file's rows. Each begins with an id that ties it to its input line."""

from __future__ import annotations

import hashlib
import re
from typing import Any

import msgspec

_OPENING = b'{"id":"batch_req_'
_RECORD_AT = len(_OPENING) + 32  # a job's record may follow the digest, inside the id
_ID = re.compile(re.escape(_OPENING) + rb'([0-9a-f]{32})([^"]*)"')


def line_digest(key: bytes, index: int, data: bytes) -> str:
    return hashlib.sha256(b"%b %d %b" % (key, index, data)).hexdigest()[:32]


def encode_row(digest: str, custom_id: Any, response: Any, error: Any) -> bytes:
    fields = {"custom_id": custom_id, "response": response, "error": error}
    return b'%b%b",%b\n' % (_OPENING, digest.encode(), msgspec.json.encode(fields)[1:])


def split_id(row: bytes) -> tuple[str, bytes] | None:
    """Its digest, and its record if it has one. None if it is not a row of ours."""
    found = _ID.match(row)
    return (found[1].decode(), found[2]) if found else None


def with_id(row: bytes, digest: str, record: bytes = b"") -> bytes:
    return _OPENING + digest.encode() + record + row[row.index(b'"', _RECORD_AT) :]


def with_record(row: bytes, record: bytes) -> bytes:
    return row[:_RECORD_AT] + record + row[_RECORD_AT:]


def is_answer(row: bytes) -> bool:
    return row[-32:].rstrip().endswith(b'"error":null}')


def is_whole(row: bytes) -> bool:
    """After a power cut, the unwritten end of a file may read as zeros."""
    return row.endswith(b"\n") and b"\0" not in row


def could_begin_a_row(data: bytes) -> bool:
    return _OPENING.startswith(data.rstrip(b"\0")[: len(_OPENING)])
