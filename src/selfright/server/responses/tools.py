"""A request's tools, offered to the model as the plain functions that templates know.

A custom tool becomes a function of one string, and a tool in a namespace takes its name as a
prefix. Tools that OpenAI runs on its own side are skipped.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import msgspec

from selfright.errors import RequestError
from selfright.server.fields import note_once
from selfright.server.openai.bodies import Object
from selfright.server.responses.bodies import ResponsesRequest, ResponseTool, ResponseToolChoice
from selfright.server.single_reply import function_tool, required
from selfright.text.parsers.events import ToolCall

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Offered(NamedTuple):
    tool: ResponseTool
    namespace: str | None


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, body: ResponsesRequest) -> None:
        self._offered: dict[str, _Offered] = {}
        self.described = self._offer(body.tools or [], "tools", None)  # for the response to repeat
        self._choice = body.tool_choice or "auto"

    @property
    def described_choice(self) -> Object | str:
        choice = self._choice
        if isinstance(choice, ResponseToolChoice) and choice.type == "allowed_tools":
            choice = msgspec.structs.replace(choice, mode=choice.mode or "auto")
        described: Object | str = msgspec.to_builtins(choice)
        return described

    def for_chat(self) -> tuple[list[Object] | None, Object | str]:
        """The tools and the tool choice, as chat completions have them."""
        choice = self._choice
        names = list(self._offered)
        chosen: Object | str
        if isinstance(choice, str):
            chosen = choice
        elif choice.type == "allowed_tools":
            allowed = {tool.name for tool in required(choice.tools, "tool_choice.tools")}
            names = [
                name
                for name, (tool, namespace) in self._offered.items()
                if tool.name in allowed or (namespace and namespace in allowed)
            ]
            chosen = choice.mode or "auto"
        else:
            wanted = required(choice.name, "tool_choice.name")
            inner = (name for name, (tool, _) in self._offered.items() if tool.name == wanted)
            name = wanted if wanted in self._offered else next(inner, wanted)
            chosen = {"type": "function", "function": {"name": name}}
        return [_function(name, self._offered[name].tool) for name in names] or None, chosen

    def item(self, call: ToolCall) -> Object:
        """The output item for a call, under the name and type that the client knows."""
        unknown = _Offered(ResponseTool(type="function", name=call.name), None)
        tool, namespace = self._offered.get(call.name, unknown)
        item = {"call_id": call.id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace
        if tool.type == "function":
            return {"type": "function_call", **item, "arguments": call.arguments}
        text = json.loads(call.arguments).get("input")
        usable = isinstance(text, str) and not any("\ud800" <= c <= "\udfff" for c in text)
        return {"type": "custom_tool_call", **item, "input": text if usable else call.arguments}

    def _offer(self, tools: list[ResponseTool], where: str, namespace: str | None) -> list[Object]:
        described = []
        for index, tool in enumerate(tools):
            here = f"{where}[{index}]"
            is_group = tool.type == "namespace" and namespace is None
            if not is_group and tool.type not in ("function", "custom"):
                note_once(f"Tools of type {tool.type[:60]!r} are skipped: only clients run tools.")
                continue
            name = function_name(required(tool.name, f"{here}.name"), namespace)
            entry = msgspec.to_builtins(tool)
            if is_group:
                inner = self._offer(tool.tools or [], f"{here}.tools", name)
                described += [{"description": ""} | entry | {"tools": inner}] if inner else []
                continue
            if name in self._offered:
                raise RequestError(f"{here}.name repeats the name {name[:100]!r}.", f"{here}.name")
            self._offered[name] = _Offered(tool, namespace)
            unstated = {"parameters": None, "strict": False} if tool.type == "function" else {}
            described.append(unstated | entry)
        return described


def _function(name: str, tool: ResponseTool) -> Object:
    if tool.type == "function":
        return function_tool(name, tool.description, tool.parameters, tool.strict)
    description = tool.description
    if grammar := (tool.format or {}).get("definition"):
        note_once("A custom tool's grammar is shown to the model, but is not enforced.")
        description = (
            f"{description or ''}\n\nThe input must follow this grammar:\n{grammar}".strip()
        )
    return function_tool(name, description, _ONE_STRING, None)
