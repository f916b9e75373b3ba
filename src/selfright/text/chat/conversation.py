"""Checks OpenAI-style messages and tools, and brings their many spellings to one form."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, NoReturn

from selfright.media.image_request import LOW_DETAIL_PIXELS, ImageRequest, pixel_count, read_video
from selfright.protocol.errors import RequestError
from selfright.text.parsers.json_values import recover_object
from selfright.text.templates.template import Message

ROLES = ("system", "developer", "user", "assistant", "tool")

_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
}
_IMAGE_FIELDS = ("image_url", "image_pil", "image")
_VIDEO_FIELDS = ("video_url", "video")
_PASSED_ON = ("name", "tool_call_id", "prefix")
_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
# Where other APIs put what a message says or shows.
FOREIGN_FIELDS = (
    *("text", "value", "message", "contents", "parts", "documents", "context"),
    *("image", "image_url", "images", "audio", "video", "files", "attachments"),
    *("tools", "tool_responses", "tool_results"),
)
_LABELS = ("role", "id", "type", "status", "phase", "timestamp", *_PASSED_ON)
_MOST_PARTS = 2**17  # with calls and documents: each is walked several times
_LONGEST_RECOVERY = 2**18  # characters of faulty arguments: Python reads them, at its own pace


def read_messages(messages: Any) -> tuple[list[Message], list[Any]]:
    """The messages, and their images and videos in order.

    Every content comes back as a list of {"type": "text", "text": ...}, {"type": "image"} and
    {"type": "video"} parts, and every tool call with its arguments as a dict.
    """
    if not isinstance(messages, list | tuple) or not messages:
        _refuse("messages", "must be a list of one or more messages")
    lists = (m.get(f) for m in messages if isinstance(m, dict) for f in ("content", "tool_calls"))
    if sum(len(each) for each in lists if isinstance(each, list | tuple)) > _MOST_PARTS:
        _refuse("messages", f"hold over {_MOST_PARTS} parts and calls, which is the limit")
    images: list[Any] = []
    return [_message(m, f"messages[{i}]", images) for i, m in enumerate(messages)], images


def read_tools(tools: Any) -> list[dict[str, Any]]:
    """Each tool as {"type": "function", "function": {"name": ..., ...}}."""
    if not isinstance(tools, list | tuple | None):
        _refuse("tools", "must be a list")
    checked = []
    for index, given in enumerate(tools or ()):
        where = f"tools[{index}]"
        tool = _fields(given, where)
        if tool.get("type", "function") != "function":
            _refuse(f"{where}.type", "must be 'function'")
        bare = {name: value for name, value in tool.items() if name != "type"}
        function = _fields(tool.get("function", bare), f"{where}.function")
        for name in ("description", "parameters", "strict"):
            if name in tool and tool[name] != function.get(name):
                _refuse(f"{where}.{name}", "would not reach the model: put it in function")
        if "input_schema" in function and "parameters" not in function:
            _refuse(f"{where}.function.input_schema", "is called parameters here")
        if not _string(function.get("name"), f"{where}.function.name"):
            _refuse(f"{where}.function.name", "must not be empty")
        if not isinstance(function.get("parameters", {}), dict):
            _refuse(f"{where}.function.parameters", "must be a JSON schema object")
        checked.append({"type": "function", "function": function})
    return checked


def read_documents(documents: Any) -> list[str | dict[str, Any]]:
    if not isinstance(documents, list | tuple | None):
        _refuse("documents", "must be a list")
    if len(documents or ()) > _MOST_PARTS:
        _refuse("documents", f"has over {_MOST_PARTS} entries, which is the limit")
    return [
        given if isinstance(given, str) else _fields(given, f"documents[{index}]")
        for index, given in enumerate(documents or ())
    ]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def texts_joined(parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Neighbouring texts as the lines of one: some templates put nothing between parts."""
    joined: list[dict[str, Any]] = []
    for is_text, run in groupby(parts, lambda part: "text" in part):
        if is_text:
            joined.append(text_part("\n".join(part["text"] for part in run if part["text"])))
        else:
            joined += run
    return joined


def _refuse(where: str, problem: str) -> NoReturn:
    raise RequestError(f"{where} {problem}.", where)


def _fields(value: Any, where: str) -> dict[str, Any]:
    """Null means absent. The SDKs' own reply objects are often passed back as they came."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        _refuse(where, "must be an object")
    return {name: field for name, field in value.items() if field is not None}


def _string(value: Any, where: str) -> str:
    if not isinstance(value, str):
        _refuse(where, "must be a string")
    return value


def _message(given: Any, where: str, images: list[Any]) -> Message:
    fields = _fields(given, where)
    role = _string(fields.get("role"), f"{where}.role")
    content = fields.get("content", [])
    if not isinstance(content, str | list | tuple):
        _refuse(f"{where}.content", "must be a string or a list of parts")
    for name in FOREIGN_FIELDS:
        if name in fields and fields[name] not in ("", [], content):
            _refuse(f"{where}.{name}", "would not reach the model: put it in content")
    message: Message = {"role": "tool" if role == "function" else role, "content": []}
    thought = next((fields[name] for name in _REASONING_FIELDS if fields.get(name)), "")
    thoughts = [_string(thought, f"{where}.reasoning")]
    parts = [content] if isinstance(content, str) else list(content)
    if fields.get("refusal"):
        parts.append(_string(fields["refusal"], f"{where}.refusal"))
    for index, given_part in enumerate(parts):
        here = f"{where}.content[{index}]"
        part = text_part(given_part) if isinstance(given_part, str) else _fields(given_part, here)
        if part.get("type") == "thinking":
            thoughts.append(_string(part.get("thinking"), f"{here}.thinking"))
        elif (checked := _part(part, here, images)).get("text") != "":
            message["content"].append(checked)
    if reasoning := "".join(thoughts):
        message["reasoning"] = reasoning
    for name in _PASSED_ON:
        if name in fields:
            if isinstance(fields[name], Mapping | list | tuple):
                _refuse(f"{where}.{name}", "must not be an object or a list")
            message[name] = fields[name]
    calls = fields.get("tool_calls") or []
    if not isinstance(calls, list | tuple):
        _refuse(f"{where}.tool_calls", "must be a list")
    if "function_call" in fields and not calls:
        calls = [{"function": fields["function_call"]}]
    if calls:
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    if not ("content" in fields or parts or reasoning or calls):  # its content may be misspelt
        for name, value in fields.items():
            if name not in _LABELS and isinstance(value, str | list) and value:
                _refuse(f"{where}.{name!s:.60}", "would not reach the model: put it in content")
    for name in ("reasoning", "tool_calls"):
        if name in message and role in ROLES and role != "assistant":
            _refuse(f"{where}.{name}", "is only for the role 'assistant'")
    return message


def _part(part: dict[str, Any], where: str, images: list[Any]) -> dict[str, str]:
    image_field = next((name for name in (*_IMAGE_FIELDS, *_VIDEO_FIELDS) if name in part), None)
    kind = _string(part.get("type", image_field or "text"), f"{where}.type")
    if image_field is not None and (kind in _TEXT_FIELDS or part.get("text")):
        _refuse(where, "holds both text and an image: make two parts of it")
    if kind in _TEXT_FIELDS:
        field = _TEXT_FIELDS[kind]
        return text_part(_string(part.get(field), f"{where}.{field}"))
    if kind not in (*_IMAGE_FIELDS, *_VIDEO_FIELDS, "input_image"):
        _refuse(f"{where}.type", f"is {kind[:40]!r}, but only text, images and video are supported")
    kind = "video" if kind in _VIDEO_FIELDS else "image"
    images.append(_visual(part, kind, image_field or "url", where))
    return {"type": kind}


def _visual(part: dict[str, Any], kind: str, field: str, where: str) -> Any:
    if field not in part:
        _refuse(where, f"holds no {kind}")
    source = part[field]
    if isinstance(source, Mapping):
        where = f"{where}.{field}"
        part = part | _fields(source, where)
        source = _string(source.get("url"), f"{where}.url")
    most = pixel_count(part.get("max_pixels"), f"{where}.max_pixels")
    if part.get("detail") == "low":
        most = min(most or LOW_DETAIL_PIXELS, LOW_DETAIL_PIXELS)
    if kind == "video":
        return read_video(source, part, most, where)
    return source if most is None else ImageRequest(source, most)


def _arguments(text: str) -> dict[str, Any]:
    """A model wrote them, so a fault in them must not end the conversation."""
    value: Any = text
    for _ in range(2):  # some clients encode them twice
        with suppress(ValueError, RecursionError):
            if isinstance(value, str):
                value = json.loads(value.strip() or "{}", strict=False)
    if isinstance(value, dict) or value in (None, []):
        return value or {}
    recovered = recover_object(text) if len(text) <= _LONGEST_RECOVERY else None
    return recovered or {"arguments": text}


def _call(given: Any, where: str) -> dict[str, Any]:
    fields = _fields(given, where)
    function = _fields(fields.get("function"), f"{where}.function")
    name = _string(function.get("name"), f"{where}.function.name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = _arguments(arguments)
    if not isinstance(arguments, dict):
        _refuse(f"{where}.function.arguments", "must be a JSON object")
    call: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if "id" in fields:
        call["id"] = _string(fields["id"], f"{where}.id")
    return call
