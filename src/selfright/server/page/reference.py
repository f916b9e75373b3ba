"""The API's description as a page. It has no script, because one could use the whole server."""

from __future__ import annotations

import json
from collections.abc import Mapping
from html import escape
from typing import Any

_Schema = Mapping[str, Any]
_OPENING = """<!DOCTYPE html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1"><title>Selfright's API</title>
<link rel="icon" href="page/icon.svg"><link rel="stylesheet" href="page/style.css">
<body class="reference"><h1>Selfright's API</h1>
<p>The same, for tools: <a href="openapi.json">openapi.json</a></p>"""


def render(description: _Schema) -> str:
    routes = [
        _row(escape(f"{method.upper()} {path}"), escape(operation["summary"]), _body(operation))
        for path, operations in description["paths"].items()
        for method, operation in operations.items()
    ]
    parts = [_OPENING, _table("routes", "Routes", ("Route", "Purpose", "Body"), routes)]
    for name, schema in description["components"]["schemas"].items():
        fields = [
            _row(escape(field), _type(kind), _default(kind, field in schema.get("required", ())))
            for field, kind in schema.get("properties", {}).items()
        ]
        parts.append(_table(name, name, ("Field", "Type", "Default"), fields))
    return "\n".join(parts) + "</html>"


def _table(anchor: str, title: str, headings: tuple[str, ...], rows: list[str]) -> str:
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    return (
        f'<section class="card" id="{escape(anchor)}"><h2>{escape(title)}</h2>'
        f"<table><tr>{head}</tr>{''.join(rows)}</table></section>"
    )


def _row(name: str, *cells: str) -> str:
    return f'<tr><td class="code">{name}</td>{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>'


def _body(operation: _Schema) -> str:
    body = operation.get("requestBody")
    return _type(body["content"]["application/json"]["schema"]) if body else ""


def _default(schema: _Schema, required: bool) -> str:
    if schema.get("default") is None:
        return "required" if required else ""
    return escape(json.dumps(schema["default"]))


def _type(schema: _Schema) -> str:
    if "$ref" in schema:
        name = escape(schema["$ref"].rpartition("/")[2])
        return f'<a href="#{name}">{name}</a>'
    if "anyOf" in schema:
        return " or ".join(map(_type, schema["anyOf"]))
    if "enum" in schema:
        return escape(" or ".join(map(json.dumps, schema["enum"])))
    if schema.get("items"):
        return f"array of ({_type(schema['items'])})"
    return escape(schema.get("type", "anything"))
