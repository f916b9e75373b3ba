"""A request's tools, offered to the model as the plain functions that templates know.

Claude was trained on the tools that Anthropic defines, so a request gives only their type. Other
models need the schema that Anthropic publishes for each.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from selfright.protocol.errors import RequestError
from selfright.server.anthropic.bodies import ToolDefinition
from selfright.server.bodies import Object
from selfright.server.http.fields import note_once
from selfright.server.single_reply import function_tool, json_text, required

_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_")


def offered_tools(tools: Sequence[ToolDefinition]) -> Iterator[Object]:
    for index, tool in enumerate(tools):
        where, kind = f"tools[{index}]", tool.type or "custom"
        if kind == "custom" or tool.input_schema is not None:
            description, schema = tool.description, tool.input_schema
        elif kind.startswith(_HOSTED):
            note_once(f"Tools of type {kind[:60]!r} are skipped: only clients run tools.")
            continue
        else:
            description, schema = _defined(tool, kind, where)
        if tool.input_examples:
            examples = "\n".join(map(json_text, tool.input_examples))
            description = f"{description or ''}\n\nExamples of its input:\n{examples}".strip()
        yield function_tool(required(tool.name, f"{where}.name"), description, schema, tool.strict)


def _defined(tool: ToolDefinition, kind: str, where: str) -> tuple[str, Object]:
    match kind:
        case "bash_20241022" | "bash_20250124":
            return _bash()
        case "text_editor_20241022" | "text_editor_20250124":
            return _editor("new_str", "undo_edit")
        case "text_editor_20250429":
            return _editor("new_str")
        case "text_editor_20250728":
            return _editor("insert_text")
        case "memory_20250818":
            return _memory()
        case "computer_20241022" | "computer_20250124" | "computer_20251124":
            return _computer(tool, where)
    raise RequestError(
        f"{where}.type is {kind[:60]!r}, whose schema is not known here. Give it an input_schema.",
        f"{where}.type",
    )


def _field(kind: str, description: str) -> Object:
    return {"type": kind, "description": description}


def _integers(count: int, description: str) -> Object:
    sized = {"items": {"type": "integer"}, "minItems": count, "maxItems": count}
    return _field("array", description) | sized


def _one_of(*names: str) -> Object:
    return {"type": "string", "enum": list(names)}


def _schema(needed: list[str], **properties: Object) -> Object:
    return {"type": "object", "properties": properties, "required": needed}


def _bash() -> tuple[str, Object]:
    return "Runs a command in a bash session, which keeps its state between calls.", _schema(
        [],
        command=_field("string", "The command. It is needed unless restart is true."),
        restart=_field("boolean", "True starts a new session."),
    )


def _file_fields(inserted: str) -> dict[str, Object]:
    fields = {
        "path": _field("string", "The file or directory."),
        "view_range": _integers(2, "For view: the first and last line, from 1. -1 is the end."),
        "file_text": _field("string", "For create: the file's content."),
        "old_str": _field("string", "For str_replace: a text that occurs exactly once."),
        "new_str": _field("string", "For str_replace: the text to put in its place."),
        "insert_line": _field("integer", "For insert: the line to insert after. 0 is the start."),
    }
    also = fields[inserted]["description"] if inserted in fields else ""
    return fields | {inserted: _field("string", f"{also} For insert: the new text.".strip())}


def _editor(inserted: str, *more: str) -> tuple[str, Object]:
    return "Views, creates and edits text files, and lists directories.", _schema(
        ["command", "path"],
        command=_one_of("view", "create", "str_replace", "insert", *more),
        **_file_fields(inserted),
    )


def _memory() -> tuple[str, Object]:
    purpose = "Keeps notes between conversations, as files under /memories. View it before a task."
    return purpose, _schema(
        ["command"],
        command=_one_of("view", "create", "str_replace", "insert", "delete", "rename"),
        **_file_fields("insert_text"),
        old_path=_field("string", "For rename: the present path."),
        new_path=_field("string", "For rename: the new path."),
    )


def _computer(tool: ToolDefinition, where: str) -> tuple[str, Object]:
    width = required(tool.display_width_px, f"{where}.display_width_px")
    height = required(tool.display_height_px, f"{where}.display_height_px")
    actions = ["screenshot", "cursor_position", "mouse_move", "key", "type", "left_click_drag"]
    actions += ["left_click", "right_click", "middle_click", "double_click"]
    fields = {
        "coordinate": _integers(2, "x and y, in pixels from the top left."),
        "text": _field("string", "The text to type, or the keys to press, such as ctrl+s."),
    }
    if tool.type != "computer_20241022":
        actions += ["triple_click", "left_mouse_down", "left_mouse_up"]
        actions += ["scroll", "hold_key", "wait"]
        fields |= {
            "start_coordinate": _integers(2, "For left_click_drag: where it starts."),
            "scroll_direction": _one_of("up", "down", "left", "right"),
            "scroll_amount": _field("integer", "For scroll: clicks of the wheel."),
            "duration": _field("number", "For hold_key and wait: seconds."),
        }
    if tool.enable_zoom:
        actions.append("zoom")
        fields["region"] = _integers(4, "For zoom: the left, top, right and bottom.")
    purpose = f"Works a computer by mouse and keyboard. Its screen has {width} x {height} pixels."
    return purpose, _schema(["action"], action=_one_of(*actions), **fields)
