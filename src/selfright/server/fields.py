"""Turns a parsed body into its declared type. No field is dropped in silence."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import msgspec

from selfright.errors import RequestError
from selfright.log import get_logger

logger = get_logger(__name__)

_MAX_NOTES = 256
_noted: set[str] = set()


class Body(msgspec.Struct, kw_only=True):
    """A request's body, or an object inside one."""

    # Fields that would change the result and that we do not offer, each with what to use instead.
    REFUSED: ClassVar[dict[str, str]] = {}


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
    _account_for_the_rest(parsed, body, "")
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


def _account_for_the_rest(parsed: dict[str, Any], body: msgspec.Struct, prefix: str) -> None:
    known = dict(zip(body.__struct_encode_fields__, body.__struct_fields__, strict=True))
    refused = body.REFUSED if isinstance(body, Body) else {}
    for name, value in parsed.items():
        path = prefix + name
        if name in known:
            inner = getattr(body, known[name])
            if isinstance(inner, msgspec.Struct) and isinstance(value, dict):
                _account_for_the_rest(value, inner, f"{path}.")
        elif name in refused:
            if value:
                raise RequestError(f"{path} is not supported: {refused[name]}.", path)
        elif value is not None and name != body.__struct_config__.tag_field:
            note_once(f"The request field {path[:100]!r} has no effect.")
