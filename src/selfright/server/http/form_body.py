"""Reads a multipart form into what the same fields would be in JSON. A file becomes its bytes."""

from __future__ import annotations

import re
from typing import Any, BinaryIO, cast

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header

from selfright.protocol.errors import RequestError

_MOST_PARTS = 256
_NAME = re.compile(r"(.+?)\[(\w*)\]")  # a list's item as name[], and an object's as name[key]


def parse_form(body: bytes, content_type: str) -> dict[str, Any]:
    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data":
        raise RequestError("The body must be multipart/form-data.")
    parts: list[tuple[bytes | None, str | bytes]] = []
    ended: list[bool] = []

    def add(name: bytes | None, value: str | bytes) -> None:
        parts.append((name, value))
        if len(parts) > _MOST_PARTS:
            raise RequestError(f"The form has over {_MOST_PARTS} parts.")

    def add_field(field: Field) -> None:
        add(field.field_name, (field.value or b"").decode(errors="replace"))

    def add_file(file: File) -> None:
        held = cast(BinaryIO, file.file_object)
        held.seek(0)
        add(file.field_name, held.read())

    try:
        parser = FormParser(
            "multipart/form-data",
            add_field,
            add_file,
            lambda: ended.append(True),
            options.get(b"boundary"),
            config={"MAX_MEMORY_FILE_SIZE": len(body)},
        )
        parser.write(body)
    except FormParserError as error:
        raise RequestError(f"The form cannot be read: {error}") from None
    if not ended:
        raise RequestError("The form cannot be read: it lacks its closing boundary.")
    return _nested(parts)


def _nested(parts: list[tuple[bytes | None, str | bytes]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for raw, value in parts:
        name = (raw or b"").decode(errors="replace")[:200]
        name, key = match.groups() if (match := _NAME.fullmatch(name)) else (name, None)
        if value == "":  # as a page's blank input sends it
            continue
        empty: Any = None if key is None else {} if key else []
        if name in fields and (key is None or type(fields[name]) is not type(empty)):
            raise RequestError(
                f"The form has {name} more than once. Give a list as {name}[].", name
            )
        if key is None:
            fields[name] = value
        elif key:
            fields.setdefault(name, empty)[key] = value
        else:
            fields.setdefault(name, empty).append(value)
    return fields
