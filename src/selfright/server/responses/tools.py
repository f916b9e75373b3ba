"""A request's tools, offered to the model as the plain functions that templates know.

A custom tool becomes a function of one string, and a tool in a namespace takes its name as a
prefix. Tools that OpenAI runs on its own side are skipped, and unknown ones are refused.
"""

from __future__ import annotations

import json
from typing import NamedTuple

import msgspec

from selfright.protocol import checks
from selfright.protocol.errors import RequestError
from selfright.server.bodies import Object
from selfright.server.http.fields import note_once
from selfright.server.responses.bodies import ResponsesRequest, ResponseTool, ResponseToolChoice
from selfright.server.responses.client_tools import client_call, client_function, client_tool_name
from selfright.server.single_reply import function_tool, required
from selfright.text.grammar.lark_regex import NotRegularError, lark_to_regex
from selfright.text.parsers.events import ToolCall

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_LONGEST_NAMESPACE = 256  # each of its tools repeats it
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock"),
    "programmatic_tool_calling",
)


class _Offered(NamedTuple):
    tool: ResponseTool
    namespace: str | None
    purpose: str | None = None  # its namespace's description, which the first tool of it shows


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolSet:
    def __init__(self, body: ResponsesRequest) -> None:
        self._offered: dict[str, _Offered] = {}
        self.described = self._offer(body.tools or [], "tools", None)  # for the response to repeat
        self._choice = body.tool_choice or "auto"

    def add(self, given: list[Object], where: str) -> list[str]:
        """Tools that came in an input item, and their names. They replace those of those names."""
        try:
            tools = msgspec.convert(given, list[ResponseTool])
        except msgspec.ValidationError as error:
            raise RequestError(f"{where} is invalid: {error}.", where) from None
        earlier, self._offered = self._offered, {}
        self._offer(tools, where, None)
        added, self._offered = self._offered, earlier
        self._offered |= added
        return list(added)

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
        chosen: Object | str
        if isinstance(choice, str):
            chosen = choice
        elif choice.type == "allowed_tools":
            listed: list[ResponseTool] = required(choice.tools, "tool_choice.tools")
            allowed = {_name_of(tool) for tool in listed if not _is_hosted(tool)}
            known = {
                n for tool, group, _ in self._offered.values() for n in (_name_of(tool), group)
            }
            for unknown in filter(None, allowed - known):
                raise RequestError(
                    f"tool_choice names {unknown[:100]!r}, which is not among the tools.",
                    "tool_choice",
                )
            names = [
                {"name": name}
                for name, (tool, namespace, _) in self._offered.items()
                if _name_of(tool) in allowed or (namespace and namespace in allowed)
            ]
            chosen = {"type": "allowed_tools", "mode": choice.mode, "tools": names}
        else:
            wanted = client_tool_name(choice.type) or required(choice.name, "tool_choice.name")
            inner = (name for name, (tool, *_) in self._offered.items() if tool.name == wanted)
            name = wanted if wanted in self._offered else next(inner, wanted)
            chosen = {"type": "function", "function": {"name": name}}
        functions, introduced = [], set()
        for name, (tool, namespace, purpose) in self._offered.items():
            functions.append(_function(name, tool, None if namespace in introduced else purpose))
            introduced.add(namespace)
        return functions or None, chosen

    def takes_json(self, name: str) -> bool:
        """Whether a call's item holds its arguments as they are, so that they can be streamed."""
        return name not in self._offered or self._offered[name].tool.type == "function"

    def item(self, call: ToolCall) -> Object:
        """The output item for a call, under the name and type that the client knows."""
        unknown = _Offered(ResponseTool(type="function", name=call.name), None)
        tool, namespace, _ = self._offered.get(call.name, unknown)
        if not call.last and tool.type != "function":  # it has no form but its JSON so far
            tool = ResponseTool(type="function", name=tool.name or call.name)
        if tool.type == "tool_search":
            searched = {"execution": "client", "arguments": msgspec.Raw(call.arguments)}
            return {"type": "tool_search_call", "call_id": call.id, **searched}
        if name := client_tool_name(tool.type):
            if called := client_call(name, tool.type, call.arguments):
                return called | {"call_id": call.id}
            tool = unknown.tool  # the client sees what was written, and can answer with an error
        item = {"call_id": call.id, "name": tool.name}
        if namespace:
            item["namespace"] = namespace
        if tool.type == "function":
            return {"type": "function_call", **item, "arguments": call.arguments}
        text = json.loads(call.arguments).get("input")
        usable = isinstance(text, str) and not any("\ud800" <= c <= "\udfff" for c in text)
        return {"type": "custom_tool_call", **item, "input": text if usable else call.arguments}

    def _offer(
        self, tools: list[ResponseTool], where: str, group: ResponseTool | None
    ) -> list[Object]:
        namespace, purpose = (group.name, group.description) if group else (None, None)
        described = []
        for index, tool in enumerate(tools):
            here = f"{where}[{index}]"
            is_group = tool.type == "namespace" and namespace is None
            if _is_hosted(tool):
                note_once(f"Tools of type {tool.type[:60]!r} are skipped: only clients run tools.")
                continue
            is_plain = tool.type in ("function", "custom")
            if not (is_group or is_plain or (_defined_name(tool) and not group)):
                raise RequestError(
                    f"{here}.type is {tool.type[:60]!r}, which cannot be offered to the model. "
                    "Describe the tool as a function.",
                    f"{here}.type",
                )
            name = function_name(required(_name_of(tool), f"{here}.name"), namespace)
            entry = msgspec.to_builtins(tool)
            if is_group:
                checks.at_most(f"{here}.name", len(name), _LONGEST_NAMESPACE, "characters")
                inner = self._offer(tool.tools or [], f"{here}.tools", tool)
                described += [{"description": ""} | entry | {"tools": inner}] if inner else []
                continue
            if name in self._offered:
                raise RequestError(f"{here}.name repeats the name {name[:100]!r}.", f"{here}.name")
            self._offered[name] = _Offered(tool, namespace, purpose)
            unstated = {"parameters": None, "strict": False} if tool.type == "function" else {}
            described.append(unstated | entry)
        return described


def _is_hosted(tool: ResponseTool) -> bool:
    if tool.type == "shell" and isinstance(tool.environment, dict):
        return tool.environment.get("type") != "local"
    if tool.type == "tool_search":
        return tool.execution != "client"
    return tool.execution == "server" or tool.type.startswith(_HOSTED)


def _defined_name(tool: ResponseTool) -> str | None:
    return tool.type if tool.type == "tool_search" else client_tool_name(tool.type)


def _name_of(tool: ResponseTool) -> str | None:
    return _defined_name(tool) or tool.name


def _function(name: str, tool: ResponseTool, purpose: str | None) -> Object:
    if client_tool_name(tool.type):
        return function_tool(name, *client_function(name, tool), None)
    description = "\n\n".join(filter(None, (purpose, tool.description))) or tool.description
    if tool.type != "custom":
        return function_tool(name, description, tool.parameters, tool.strict)
    wanted = tool.format or {}
    pattern = grammar = wanted.get("definition")
    if grammar and wanted.get("syntax") != "regex":
        pattern = _as_pattern(str(grammar), name)
        description = (
            f"{description or ''}\n\nThe input must follow this grammar:\n{grammar}".strip()
        )
    if not pattern:
        return function_tool(name, description, _ONE_STRING, None)
    matching = {"input": {"type": "string", "pattern": f"^(?:{pattern})$"}}
    return function_tool(name, description, _ONE_STRING | {"properties": matching}, True)


def _as_pattern(grammar: str, name: str) -> str | None:
    try:
        return lark_to_regex(grammar)
    except NotRegularError as reason:
        note_once(
            f"A custom tool's Lark grammar is shown to the model, but not enforced: {reason}."
        )
        return None
    except ValueError as error:
        raise RequestError(
            f"The Lark grammar of the tool {name[:100]!r} is invalid: {error}.", "tools"
        ) from None
