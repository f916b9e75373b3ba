"""The tools that OpenAI defines and the client runs. A request gives only their type.

Each is offered as a function, whose arguments become the payload of its own type of item.
"""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, Meta, UnsetType

from selfright.server.bodies import Object
from selfright.server.responses.bodies import Item, ResponseTool
from selfright.server.single_reply import json_text


class _Arguments(msgspec.Struct, kw_only=True):
    """A subclass's docstring is what the model is told of the tool."""

    def fields(self, kind: str) -> Object:
        """Those of the output item, for a tool of the type `kind`."""
        raise NotImplementedError


class _Shell(_Arguments, kw_only=True):
    """Runs shell commands in order, and gives each one's output and exit code."""

    commands: list[str]
    timeout_ms: int | UnsetType = UNSET
    max_output_length: int | UnsetType = UNSET

    def fields(self, kind: str) -> Object:
        unstated = {"timeout_ms": None, "max_output_length": None}
        return {"action": unstated | msgspec.to_builtins(self), "environment": None}


class _LocalShell(_Arguments, kw_only=True):
    """Runs a program, and gives its output."""

    command: Annotated[list[str], Meta(description="The program, and then its arguments.")]
    working_directory: str | UnsetType = UNSET
    env: dict[str, str] | UnsetType = UNSET
    timeout_ms: int | UnsetType = UNSET
    user: str | UnsetType = UNSET

    def fields(self, kind: str) -> Object:
        return {"action": {"type": "exec", "env": {}} | msgspec.to_builtins(self)}


_DIFF = (
    "For create_file, the file's lines, each after a +. For update_file, hunks that each open with "
    "a line of @@, and whose lines begin with a space (kept), - (removed) or + (added). For "
    "delete_file, nothing."
)


class _Patch(_Arguments, kw_only=True):
    """Creates, updates or deletes one file."""

    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: Annotated[str, Meta(description=_DIFF)] = ""

    def fields(self, kind: str) -> Object:
        diff = {} if self.type == "delete_file" else {"diff": self.diff}
        return {"operation": {"type": self.type, "path": self.path, **diff}}


_NEEDED_BY_ACTION = {
    "click": ("x", "y"),
    "double_click": ("x", "y"),
    "move": ("x", "y"),
    "scroll": ("x", "y", "scroll_x", "scroll_y"),
    "drag": ("path",),
    "keypress": ("keys",),
    "type": ("text",),
}


class _Computer(_Arguments, kw_only=True):
    """Works a computer by mouse and keyboard, and gives a picture of its screen."""

    type: Literal[
        "screenshot", "click", "double_click", "move", "scroll", "drag", "keypress", "type", "wait"
    ]
    x: int | UnsetType = UNSET
    y: int | UnsetType = UNSET
    button: Literal["left", "right", "wheel", "back", "forward"] | UnsetType = UNSET
    scroll_x: int | UnsetType = UNSET
    scroll_y: int | UnsetType = UNSET
    path: Annotated[list[dict[str, int]], Meta(description="Each x and y.")] | UnsetType = UNSET
    keys: list[str] | UnsetType = UNSET
    text: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if any(getattr(self, name) is UNSET for name in _NEEDED_BY_ACTION.get(self.type, ())):
            raise ValueError("the action is incomplete")

    def fields(self, kind: str) -> Object:
        unstated: dict[str, Object] = {"click": {"button": "left"}, "double_click": {"keys": None}}
        action = unstated.get(self.type, {}) | msgspec.to_builtins(self)
        payload = {"actions": [action]} if kind == "computer" else {"action": action}
        return payload | {"pending_safety_checks": []}


_ARGUMENTS: dict[str, type[_Arguments]] = {
    "shell": _Shell,
    "local_shell": _LocalShell,
    "apply_patch": _Patch,
    "computer": _Computer,
}
CLIENT_CALLS = tuple(f"{name}_call" for name in _ARGUMENTS)


def client_tool_name(kind: str) -> str | None:
    """The function that stands for a type of tool, if it is one of these."""
    name = "computer" if kind in ("computer_use", "computer_use_preview") else kind
    return name if name in _ARGUMENTS else None


def client_function(name: str, tool: ResponseTool) -> tuple[str, Object]:
    """Its description and its parameters."""
    [schema] = msgspec.json.schema_components([_ARGUMENTS[name]])[1].values()
    del schema["title"]
    lines = [schema.pop("description")]
    if tool.display_width and tool.display_height:
        lines.append(f"The screen has {tool.display_width} x {tool.display_height} pixels.")
    if isinstance(tool.environment, str):
        lines.append(f"Its environment: {tool.environment}.")
    elif skills := (tool.environment or {}).get("skills"):
        lines.append(f"Skills, each explained at its path: {json_text(skills)}")
    return " ".join(lines), schema


def client_call(name: str, kind: str, arguments: str) -> Object | None:
    """The item for a call, or None if the arguments are not the tool's."""
    try:
        given = msgspec.json.decode(arguments, type=_ARGUMENTS[name])
    except msgspec.DecodeError:
        return None
    return {"type": f"{name}_call", **given.fields(kind)}


def client_arguments(name: str, item: Item) -> Object:
    """Those of an earlier call, as the model would have written them: SDKs reorder fields."""
    several = item.actions or []
    payload = item.operation or item.action or (several[0] if len(several) == 1 else None)
    given = dict.fromkeys(_ARGUMENTS[name].__struct_fields__) | (payload or {"actions": several})
    return {
        k: v for k, v in given.items() if v not in (None, {}, []) and (k, v) != ("type", "exec")
    }
