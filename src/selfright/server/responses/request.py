"""From a Responses request, and the items before it, to the internal one."""

from __future__ import annotations

from collections.abc import Iterable

from selfright.errors import RequestError
from selfright.server.fields import note_once
from selfright.server.generation import ChatRequest
from selfright.server.openai.bodies import Object
from selfright.server.responses.bodies import Item, Part, ResponsesRequest
from selfright.server.responses.tools import Toolbox, function_name
from selfright.server.single_reply import required
from selfright.text.conversation import text_part

_LOGPROBS = "message.output_text.logprobs"
_CALLS = ("function_call", "custom_tool_call")


def input_items(body: ResponsesRequest) -> list[Item]:
    if isinstance(body.input, str):
        return [Item(role="user", content=body.input)]
    if not body.input and body.previous_response_id is None:
        raise RequestError("input is required, unless there is a previous_response_id.", "input")
    return body.input or []


def is_reference(item: Item) -> bool:
    return item.type == "item_reference" or (item.type is None and not item.role and bool(item.id))


def to_chat_request(
    body: ResponsesRequest, earlier: list[Item], items: list[Item], tools: Toolbox, response_id: str
) -> ChatRequest:
    messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
    conversation = _Conversation()
    conversation.add_all(earlier, "previous_response_id")
    conversation.add_all(items, "input")
    if not conversation.messages:
        raise RequestError("input holds nothing that the model can read.", "input")
    offered, choice = tools.for_chat()
    chat = body.chat_request(
        [*messages, *conversation.messages],
        response_id,
        tools=offered,
        tool_choice=choice if offered or choice != "auto" else None,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
    )
    if body.max_output_tokens is not None:
        chat.sampling["max_tokens"] = body.max_output_tokens
    if _LOGPROBS in (body.include or ()) or body.top_logprobs:
        chat.sampling["logprobs"] = body.top_logprobs or 0
    for name in body.include or ():
        if name != _LOGPROBS:
            note_once(f"{name[:100]!r} in include has no effect.")
    if body.truncation == "auto":
        note_once('truncation "auto" has no effect: a prompt past the context is refused.')
    return chat


class _Conversation:
    """Chat messages, from items. A turn's reasoning, text and calls are items of their own."""

    def __init__(self) -> None:
        self.messages: list[Object] = []

    def add_all(self, items: Iterable[Item], where: str) -> None:
        for index, item in enumerate(items):
            self._add(item, f"{where}[{index}]")

    def _add(self, item: Item, where: str) -> None:
        kind = item.type or "message"
        if kind == "message":
            parts = _parts(item.content, f"{where}.content")
            if required(item.role, f"{where}.role") == "assistant":
                self._assistant(unless="content")["content"] = parts
            else:
                self.messages.append({"role": item.role, "content": parts})
        elif kind == "reasoning":
            parts = _parts(item.content or item.summary, f"{where}.content")
            if text := "\n".join(part.get("text", "") for part in parts):
                self.messages.append({"role": "assistant", "reasoning": text})
        elif kind in _CALLS:
            name = function_name(required(item.name, f"{where}.name"), item.namespace)
            arguments = item.arguments if kind == "function_call" else {"input": item.input or ""}
            call = {
                "id": required(item.call_id, f"{where}.call_id"),
                "function": {"name": name, "arguments": arguments},
            }
            self._assistant().setdefault("tool_calls", []).append(call)
        elif kind.removesuffix("_output") in _CALLS:
            call_id = required(item.call_id, f"{where}.call_id")
            content = _parts(item.output, f"{where}.output")
            self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        elif kind.endswith(("_call", "_output")) or kind.startswith("mcp_"):
            note_once(f"Items of type {kind[:60]!r} are left out of the prompt.")
        else:
            raise RequestError(f"{where}.type {kind[:60]!r} is not supported.", f"{where}.type")

    def _assistant(self, unless: str | None = None) -> Object:
        """The assistant's turn so far, or a new one if that already has the field `unless`."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or unless in last:
            self.messages.append({"role": "assistant"})
        return self.messages[-1]


def _parts(content: str | list[Part] | Object | None, where: str) -> list[Object]:
    if isinstance(content, dict):
        raise RequestError(f"{where} must be a string or a list of parts.", where)
    if isinstance(content, str):
        return [text_part(content)]
    return [_part(part, f"{where}[{index}]") for index, part in enumerate(content or ())]


def _part(part: Part, where: str) -> Object:
    if part.type.endswith("text"):  # input_text, output_text, reasoning_text or summary_text
        return text_part(required(part.text, f"{where}.text"))
    if part.type == "refusal":
        return text_part(required(part.refusal, f"{where}.refusal"))
    if part.type in ("input_image", "image_url"):
        return {"type": "image_url", "image_url": required(part.image_url, f"{where}.image_url")}
    raise RequestError(
        f"{where}.type is {part.type[:60]!r}, but only text and images are supported.",
        f"{where}.type",
    )
