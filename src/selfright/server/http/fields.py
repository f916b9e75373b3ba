"""Turns a parsed body into its declared type. No field is dropped in silence."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar

import msgspec

from selfright.protocol.errors import RequestError
from selfright.server.http.foreign_fields import NEUTRAL
from selfright.system.log import get_logger

logger = get_logger(__name__)

_INDEX = re.compile(r"\[\d+\]")
_MAX_NOTES = 256
_noted: set[str] = set()


class Body(msgspec.Struct, kw_only=True):
    """A request's body, or an object inside one."""

    # Fields that would change the result and that we do not offer, each with what to use instead.
    REFUSED: ClassVar[dict[str, str]] = {}
    # Other names of its fields. One is refused unless that field has the same value.
    SYNONYMS: ClassVar[dict[str, str]] = {}


def note_once(note: str) -> None:
    """Logs what a request asked for in vain. Clients choose the text, so all of it is bounded."""
    note = note[:300]
    if note in _noted or len(_noted) >= _MAX_NOTES:
        return
    _noted.add(note)
    logger.info("%s", note)
    if len(_noted) == _MAX_NOTES:
        logger.info("That makes %d kinds of unused input; further kinds go unlogged.", _MAX_NOTES)


def to_body(parsed: Any, kinds: Sequence[type[msgspec.Struct]]) -> Any:
    """Of several kinds, the first whose required fields are all present is meant."""
    if not isinstance(parsed, dict):
        raise RequestError("The body must be a JSON object.")
    kind = next((kind for kind in kinds[:-1] if _has_required(parsed, kind)), kinds[-1])
    try:
        body = msgspec.convert(parsed, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)) from None
    _check_extra_fields(parsed, body, "")
    return body


def _has_required(parsed: dict[str, Any], kind: type[msgspec.Struct]) -> bool:
    required = (field.encode_name for field in msgspec.structs.fields(kind) if field.required)
    return all(parsed.get(name) is not None for name in required)


def _invalid(complaint: str) -> RequestError:
    reason, _, path = complaint.partition(" - at `$")
    path = path.strip(".`")
    if missing := re.fullmatch(r"Object missing required field `(.*)`", reason):
        path = f"{path}.{missing[1]}".lstrip(".")
        return RequestError(f"{path} is required.", path)
    return RequestError(f"{path or 'The body'} is invalid: {reason}.", path or None)


def _asks_for_something(name: str, value: Any) -> bool:
    return value not in (None, *NEUTRAL[name]) if name in NEUTRAL else bool(value)


@cache
def _attributes(kind: type[msgspec.Struct]) -> dict[str, str]:
    return dict(zip(kind.__struct_encode_fields__, kind.__struct_fields__, strict=True))


def _check_extra_fields(parsed: dict[str, Any], body: msgspec.Struct, prefix: str) -> None:
    known = _attributes(type(body))
    refused = body.REFUSED if isinstance(body, Body) else {}
    synonyms = body.SYNONYMS if isinstance(body, Body) else {}
    for name, value in parsed.items():
        path = prefix + name
        if name in known:
            inner = getattr(body, known[name])
            if isinstance(inner, msgspec.Struct) and isinstance(value, dict):
                _check_extra_fields(value, inner, f"{path}.")
            elif isinstance(inner, list) and inner and isinstance(inner[0], Body | str):
                for index, (given, entry) in enumerate(zip(value, inner, strict=True)):
                    if isinstance(entry, Body):
                        _check_extra_fields(given, entry, f"{path}[{index}].")
        elif name in refused:
            if _asks_for_something(name, value):
                raise RequestError(f"{path} is not supported: {refused[name]}.", path)
        elif name in synonyms:
            if _asks_for_something(name, value) and value != parsed.get(synonyms[name]):
                raise RequestError(f"{path} is not supported: use {synonyms[name]}.", path)
        elif value is not None and name != body.__struct_config__.tag_field:
            note_once(f"The request field {_INDEX.sub('[]', path[:100])!r} has no effect.")
