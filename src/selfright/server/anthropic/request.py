"""From a Messages request to a chat completion request."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from selfright.protocol.errors import RequestError
from selfright.server.anthropic.bodies import Block, BlockSource, MessagesRequest, ToolUseChoice
from selfright.server.anthropic.tools import offered_tools
from selfright.server.bodies import ChatCompletionRequest, Object
from selfright.server.http.fields import note_once
from selfright.server.single_reply import json_text, refuse_misplaced, required
from selfright.text.chat.conversation import text_part, texts_joined

# Claude Code opens its system prompt with this line, and changes it on every call.
_BILLING_HEADER = "x-anthropic-billing-header:"
_THINKING_VARIABLES = ("enable_thinking", "thinking", "reasoning_effort")

_PAYLOADS = ("text", "thinking", "source", "input", "content")
_PAYLOADS_BY_TYPE = {
    "text": ("text",),
    "thinking": ("thinking",),
    "image": ("source",),
    "document": ("source",),
    "search_result": ("source", "content"),
    "tool_use": ("input",),
    "tool_result": ("content",),
}

Placed = tuple[Block, str]  # a block, and where in the request it stands


def to_chat_request(
    body: MessagesRequest, template_defaults: Mapping[str, Any]
) -> ChatCompletionRequest:
    choice = body.tool_choice
    chat = body.chat_request(
        _messages(body),
        tools=list(offered_tools(body.tools or ())) or None,
        tool_choice=choice and _tool_choice(choice),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
    )
    if body.stop_sequences:
        also = body.stop or []
        chat.stop = body.stop_sequences + ([also] if isinstance(also, str) else also)

    # A last turn of the assistant's is the start of the reply.
    last = chat.messages[-1]
    if body.continue_final_message is None and not body.add_generation_prompt:
        is_prefill = last["role"] == "assistant" and "tool_calls" not in last
        chat.continue_final_message = is_prefill

    # Clients that do not ask for thinking take the first block for the answer.
    given = body.chat_template_kwargs or {}
    variables = {**template_defaults, **given}
    if body.thinking or not any(name in variables for name in _THINKING_VARIABLES):
        thinks = body.thinking is not None and body.thinking.type != "disabled"
        chat.chat_template_kwargs = {"enable_thinking": thinks, **given}
    if body.thinking and chat.thinking_token_budget is None:
        chat.thinking_token_budget = body.thinking.budget_tokens
    if body.thinking and body.thinking.display == "omitted":
        chat.include_reasoning = False
    if body.max_tokens == 0:  # it only fills the cache, which takes a step that yields a token
        chat.max_tokens = 1
    chat.reasoning_effort = body.output_config.effort if body.output_config else None
    return chat


def _messages(body: MessagesRequest) -> list[Object]:
    if not body.messages:
        raise RequestError("messages must hold at least one message.", "messages")
    messages = _system(_placed(body.system or [], "system"))
    # As in Anthropic's API, neighbouring turns of one role are one turn.
    for role, run in itertools.groupby(enumerate(body.messages), lambda entry: entry[1].role):
        blocks = [b for i, turn in run for b in _placed(turn.content, f"messages[{i}].content")]
        messages += {"system": _system, "user": _user, "assistant": _assistant}[role](blocks)
    if not messages:
        raise RequestError("messages holds no content.", "messages")
    return [message | {"content": texts_joined(message["content"])} for message in messages]


def _placed(content: str | list[Block], where: str) -> list[Placed]:
    blocks = [Block(type="text", text=content)] if isinstance(content, str) else content
    placed = [(block, f"{where}[{index}]") for index, block in enumerate(blocks)]
    for block, here in placed:
        read = _PAYLOADS_BY_TYPE.get(block.type, _PAYLOADS)
        refuse_misplaced(block, (name for name in _PAYLOADS if name not in read), block.type, here)
    return placed


def _system(blocks: list[Placed]) -> list[Object]:
    parts = _parts(blocks)
    for part in parts:
        if part.get("text", "").startswith(_BILLING_HEADER):
            part["text"] = part["text"].partition("\n")[2].lstrip("\n")
    parts = [part for part in parts if part.get("text") != ""]
    return [{"role": "system", "content": parts}] if parts else []


def _user(blocks: list[Placed]) -> list[Object]:
    """Results come first: a template expects them straight after the calls."""
    results = [_result(block, where) for block, where in blocks if block.type == "tool_result"]
    parts = _parts([placed for placed in blocks if placed[0].type != "tool_result"])
    return results + ([{"role": "user", "content": parts}] if parts or not results else [])


def _result(block: Block, where: str) -> Object:
    parts = _inner_parts(block.content, f"{where}.content")
    return {
        "role": "tool",
        "tool_call_id": required(block.tool_use_id, f"{where}.tool_use_id"),
        "content": [text_part("Error:"), *parts] if block.is_error else parts,
    }


def _assistant(blocks: list[Placed]) -> list[Object]:
    """The results of tools that Anthropic ran stand in the assistant's own turn."""
    messages = []
    runs = itertools.groupby(blocks, lambda placed: placed[0].type.endswith("_tool_result"))
    for are_results, run in runs:
        messages += (
            [_hosted_result(*placed) for placed in run]
            if are_results
            else [_assistant_message(run)]
        )
    return messages or [_assistant_message([])]


def _hosted_result(block: Block, where: str) -> Object:
    if isinstance(block.content, dict):
        block = replace(block, content=json_text(block.content))
    return _result(block, where)


def _assistant_message(blocks: Iterable[Placed]) -> Object:
    thoughts, calls, rest = [], [], []
    for block, where in blocks:
        if block.type == "thinking":
            thoughts.append(required(block.thinking, f"{where}.thinking"))
        elif block.type in ("tool_use", "server_tool_use", "mcp_tool_use"):
            function = {"name": required(block.name, f"{where}.name"), "arguments": block.input}
            calls.append({"id": required(block.id, f"{where}.id"), "function": function})
        elif block.type == "redacted_thinking":
            note_once("Blocks of type 'redacted_thinking' are left out: only Anthropic reads them.")
        else:
            rest.append((block, where))
    message = {"role": "assistant", "content": _parts(rest), "reasoning": "\n".join(thoughts)}
    return message | {"tool_calls": calls} if calls else message


def _parts(blocks: list[Placed]) -> list[Object]:
    return [part for block, where in blocks for part in _block_parts(block, where)]


def _inner_parts(content: str | list[Block] | Object | None, where: str) -> list[Object]:
    if isinstance(content, dict):
        raise RequestError(f"{where} must be a string or a list of blocks.", where)
    return _parts(_placed(content or [], where))


def _block_parts(block: Block, where: str) -> list[Object]:
    if block.type == "text":
        return [text_part(required(block.text, f"{where}.text"))]
    if block.type == "tool_reference":
        return [text_part(required(block.tool_name, f"{where}.tool_name"))]
    origin = block.source if isinstance(block.source, str) else block.url
    heading = "".join(f"{line}\n" for line in (block.title, origin, block.context) if line)
    title = [text_part(heading)] if heading else []
    if block.type in ("search_result", "web_search_result"):
        return title + _inner_parts(block.content, f"{where}.content")
    if block.type not in ("image", "document"):
        raise RequestError(
            f"{where}.type is {block.type[:60]!r}, which is not supported in this place.",
            f"{where}.type",
        )
    where += ".source"
    if not isinstance(source := block.source, BlockSource):
        raise RequestError(f"{where} must be an object.", where)
    match block.type, source.type:
        case "image", "base64":
            data = required(source.data, f"{where}.data")
            return [_image(f"data:{source.media_type or 'image/png'};base64,{data}")]
        case "image", "url":
            return [_image(required(source.url, f"{where}.url"))]
        case "document", "text":
            return [*title, text_part(required(source.data, f"{where}.data"))]
        case "document", "content":
            return title + _inner_parts(source.content, f"{where}.content")
    raise RequestError(
        f"{where}.type is {source.type[:60]!r}. An image must be base64 or url, and a document "
        "text or content: send a PDF's text, or pictures of its pages.",
        f"{where}.type",
    )


def _image(url: str) -> Object:
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_choice(choice: ToolUseChoice) -> str | Object:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": required(choice.name, "tool_choice.name")}}
    return "required" if choice.type == "any" else choice.type
