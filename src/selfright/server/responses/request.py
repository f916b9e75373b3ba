"""From a Responses request, and the items before it, to the internal one."""

from __future__ import annotations

from collections.abc import Iterable

from selfright.protocol.errors import RequestError
from selfright.server.bodies import ChatCompletionRequest, Object
from selfright.server.http.fields import note_once
from selfright.server.responses.bodies import Item, Part, ResponsesRequest
from selfright.server.responses.client_tools import CLIENT_CALLS, client_arguments
from selfright.server.responses.tools import ToolSet, function_name
from selfright.server.single_reply import json_text, refuse_misplaced, required
from selfright.text.chat.conversation import text_part, texts_joined

_LOGPROBS = "message.output_text.logprobs"
_CALLS = ("function_call", "custom_tool_call", "tool_search_call", *CLIENT_CALLS)
_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call")
_PAYLOADS = ("content", "arguments", "input", "output", "tools")
_PAYLOAD_BY_TYPE = {
    "message": "content",
    "reasoning": "content",
    "agent_message": "content",
    "function_call": "arguments",
    "custom_tool_call": "input",
    **{f"{call}_output": "output" for call in _CALLS},
}


def input_items(body: ResponsesRequest) -> list[Item]:
    if isinstance(body.input, str):
        return [Item(role="user", content=body.input)]
    if not body.input and body.previous_response_id is None:
        raise RequestError("input is required, unless there is a previous_response_id.", "input")
    return body.input or []


def is_reference(item: Item) -> bool:
    return item.type == "item_reference" or (item.type is None and not item.role and bool(item.id))


def to_chat_request(
    body: ResponsesRequest, earlier: list[Item], items: list[Item], tools: ToolSet
) -> ChatCompletionRequest:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    conversation = _Conversation(tools)
    conversation.add_all(earlier, "previous_response_id")
    conversation.add_all(items, "input")
    if not conversation.messages:
        raise RequestError("input holds nothing that the model can read.", "input")
    offered, choice = tools.for_chat()
    chat = body.chat_request(
        [*messages, *conversation.messages],
        max_completion_tokens=body.max_output_tokens,
        logprobs=_LOGPROBS in (body.include or ()) or bool(body.top_logprobs),
        top_logprobs=body.top_logprobs,
        tools=offered,
        tool_choice=choice if offered or choice != "auto" else None,
        parallel_tool_calls=body.parallel_tool_calls,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )
    for name in body.include or ():
        if name != _LOGPROBS:
            note_once(f"{name[:100]!r} in include has no effect.")
    if body.truncation == "auto":
        note_once('truncation "auto" has no effect: a prompt past the context is refused.')
    return chat


class _Conversation:
    """Chat messages, from items. A turn's reasoning, text and calls are items of their own."""

    def __init__(self, tools: ToolSet) -> None:
        self.messages: list[Object] = []
        self._tools = tools

    def add_all(self, items: Iterable[Item], where: str) -> None:
        for index, item in enumerate(items):
            self._add(item, f"{where}[{index}]")

    def _add(self, item: Item, where: str) -> None:
        kind = item.type or "message"
        if read := _PAYLOAD_BY_TYPE.get(kind):
            refuse_misplaced(item, (name for name in _PAYLOADS if name != read), kind, where)
        if kind == "message":
            parts = _parts(item.content, f"{where}.content")
            said = {"content": parts, **_stated(name=item.name)}
            if required(item.role, f"{where}.role") == "assistant":
                self._assistant(unless="content").update(said)
            else:
                required(item.content, f"{where}.content")
                self.messages.append({"role": item.role, **said})
        elif kind == "agent_message":  # from another agent, who stands in the user's place
            parts = _parts(item.content, f"{where}.content")
            self.messages.append({"role": "user", "content": parts})
        elif kind == "reasoning":
            parts = _parts(item.content or item.summary, f"{where}.content")
            if text := "\n".join(part.get("text", "") for part in parts):
                self.messages.append({"role": "assistant", "reasoning": text})
        elif kind in _CALLS:
            self._call(_call_id(item, where), *_called(kind, item, where))
        elif kind.removesuffix("_output") in _CALLS:
            self._result(_call_id(item, where), _output(kind, item, f"{where}.output"))
        elif kind in _HOSTED_CALLS:  # one item holds both the call and its result
            call_id = item.id or where
            asked = item.arguments or item.action or _stated(queries=item.queries, code=item.code)
            self._call(call_id, item.name or kind.removesuffix("_call"), asked)
            found = item.error or item.output or item.results or item.outputs or item.status
            text = found if isinstance(found, str) else json_text(found)
            self._result(call_id, [text_part(text)])
        elif kind in ("tool_search_output", "additional_tools"):
            names = self._tools.add(required(item.tools, f"{where}.tools"), f"{where}.tools")
            if kind == "tool_search_output":
                self._result(_call_id(item, where), [text_part(json_text({"tools": names}))])
        elif kind == "mcp_list_tools":
            note_once("Items of type 'mcp_list_tools' are left out: only clients run tools.")
        else:
            raise RequestError(f"{where}.type {kind[:60]!r} is not supported.", f"{where}.type")

    def _call(self, call_id: str, name: str, arguments: str | Object | None) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant().setdefault("tool_calls", []).append(call)

    def _result(self, call_id: str, content: list[Object]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _assistant(self, unless: str | None = None) -> Object:
        """The assistant's turn so far, or a new one if that already has the field `unless`."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or unless in last:
            self.messages.append({"role": "assistant"})
        return self.messages[-1]


def _call_id(item: Item, where: str) -> str:
    kind = item.type or ""
    if kind.startswith("tool_search"):  # one that OpenAI ran has none
        return item.call_id or kind.removesuffix("_output").removesuffix("_call")
    known = item.call_id or (item.id if kind == "local_shell_call_output" else None)
    return str(required(known, f"{where}.call_id"))


def _called(kind: str, item: Item, where: str) -> tuple[str, str | Object | None]:
    """The function's name, and its arguments."""
    if kind in CLIENT_CALLS:
        name = kind.removesuffix("_call")
        return name, client_arguments(name, item)
    if kind == "tool_search_call":
        return "tool_search", item.arguments
    name = function_name(required(item.name, f"{where}.name"), item.namespace)
    return name, item.arguments if kind == "function_call" else {"input": item.input or ""}


def _output(kind: str, item: Item, where: str) -> list[Object]:
    output = item.output
    if kind == "computer_call_output" and isinstance(output, dict):
        image = required(output.get("image_url"), f"{where}.image_url")
        return [{"type": "image_url", "image_url": image, "detail": output.get("detail")}]
    if kind == "shell_call_output" and isinstance(output, list):
        return [text_part("\n".join(map(_command_result, output)))]
    if kind == "apply_patch_call_output":  # its status may be all that it says
        return [text_part(f"Status: {item.status}\n"), *_parts(output, where)]
    return _parts(output, where)


def _command_result(part: Part) -> str:
    outcome = part.outcome and json_text(part.outcome)
    fields = _stated(stdout=part.stdout, stderr=part.stderr, text=part.text, outcome=outcome)
    return "\n".join(f"{name}: {value}" for name, value in fields.items())


def _stated(**fields: object) -> Object:
    return {name: value for name, value in fields.items() if value}


def _parts(content: str | list[Part] | Object | None, where: str) -> list[Object]:
    if isinstance(content, dict):
        raise RequestError(f"{where} must be a string or a list of parts.", where)
    if isinstance(content, str):
        return [text_part(content)]
    parts = enumerate(content or ())
    return texts_joined(_part(part, f"{where}[{index}]") for index, part in parts)


def _part(part: Part, where: str) -> Object:
    kind = required(part.type, f"{where}.type")
    refuse_misplaced(part, ["text" if "image" in kind else "image_url"], kind, where)
    if kind.endswith("text"):  # input_text, output_text, reasoning_text or summary_text
        return text_part(required(part.text, f"{where}.text"))
    if kind == "encrypted_content":  # agents put plain text here for servers other than OpenAI's
        return text_part(required(part.encrypted_content, f"{where}.encrypted_content"))
    if kind == "refusal":
        return text_part(required(part.refusal, f"{where}.refusal"))
    if kind in ("input_image", "image_url"):
        image = required(part.image_url, f"{where}.image_url")
        return {"type": "image_url", "image_url": image, "detail": part.detail}
    raise RequestError(
        f"{where}.type is {kind[:60]!r}, but only text and images are supported.",
        f"{where}.type",
    )
