"""From a Messages request to the internal one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from selfright.errors import RequestError
from selfright.server.anthropic.bodies import Block, BlockSource, MessagesRequest, ToolUseChoice
from selfright.server.fields import note_once
from selfright.server.generation import ChatRequest
from selfright.server.openai.bodies import Object
from selfright.server.service import new_id
from selfright.server.single_reply import function_tool, required
from selfright.text.conversation import text_part

# Claude Code opens its system prompt with this line, and changes it on every call.
_BILLING_HEADER = "x-anthropic-billing-header:"
_THINKING_VARIABLES = ("enable_thinking", "thinking", "reasoning_effort")

Placed = tuple[Block, str]  # a block, and where in the request it stands


def to_chat_request(body: MessagesRequest, template_defaults: Mapping[str, Any]) -> ChatRequest:
    choice = body.tool_choice
    chat = body.chat_request(
        _messages(body),
        new_id("msg_"),
        tools=list(_tools(body)) or None,
        tool_choice=choice and _tool_choice(choice),
        parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
    )
    if body.stop_sequences:
        also = chat.sampling.get("stop") or []
        chat.sampling["stop"] = body.stop_sequences + ([also] if isinstance(also, str) else also)

    # A last turn of the assistant's is the start of the reply.
    last = chat.messages[-1]
    if body.continue_final_message is None and not body.add_generation_prompt:
        is_prefill = last["role"] == "assistant" and "tool_calls" not in last
        chat.continue_final_message = is_prefill

    # Clients that do not ask for thinking take the first block for the answer.
    variables = {**template_defaults, **chat.chat_template_kwargs}
    if body.thinking or not any(name in variables for name in _THINKING_VARIABLES):
        thinks = body.thinking is not None and body.thinking.type != "disabled"
        chat.chat_template_kwargs.setdefault("enable_thinking", thinks)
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
    return messages


def _placed(content: str | list[Block], where: str) -> list[Placed]:
    blocks = [Block(type="text", text=content)] if isinstance(content, str) else content
    return [(block, f"{where}[{index}]") for index, block in enumerate(blocks)]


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
    thoughts, calls, rest = [], [], []
    for block, where in blocks:
        if block.type == "thinking":
            thoughts.append(required(block.thinking, f"{where}.thinking"))
        elif block.type == "tool_use":
            function = {"name": required(block.name, f"{where}.name"), "arguments": block.input}
            calls.append({"id": required(block.id, f"{where}.id"), "function": function})
        elif block.type in ("redacted_thinking", "server_tool_use") or block.type.endswith(
            "_tool_result"
        ):
            note_once(f"Blocks of type {block.type[:60]!r} are left out of the prompt.")
        else:
            rest.append((block, where))
    message = {"role": "assistant", "content": _parts(rest), "reasoning": "\n".join(thoughts)}
    return [message | {"tool_calls": calls} if calls else message]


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
    title = [text_part(block.title)] if block.title else []
    if block.type == "search_result":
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


def _tools(body: MessagesRequest) -> Iterator[Object]:
    for index, tool in enumerate(body.tools or ()):
        if tool.type in (None, "custom") or tool.input_schema is not None:
            name = required(tool.name, f"tools[{index}].name")
            yield function_tool(name, tool.description, tool.input_schema, tool.strict)
        else:
            note_once(f"Tools of type {str(tool.type)[:60]!r} are skipped: they have no schema.")


def _tool_choice(choice: ToolUseChoice) -> str | Object:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": required(choice.name, "tool_choice.name")}}
    return "required" if choice.type == "any" else choice.type
