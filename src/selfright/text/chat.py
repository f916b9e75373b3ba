"""From OpenAI-style messages to a prompt, on any template.

Whatever a template can express, it gets as transformers would pass it. The rest is rewritten in
terms that it knows, so that nothing a client sent is dropped or refused for its form alone.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from selfright.errors import RequestError
from selfright.text.conversation import read_messages, read_tools, text_part
from selfright.text.parsers.registry import tool_format_for
from selfright.text.parsers.tool_format import Call, ToolFormat
from selfright.text.template import Message
from selfright.text.template_traits import Traits, traits_of
from selfright.text.tokenizer_core import check_unicode

if TYPE_CHECKING:
    from selfright.text.tokenizer import Tokenizer

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # holds its own special tokens: encode it with add_special_tokens=False
    images: list[Any]  # URLs or image objects, one for each placeholder in the text


def render_chat(
    tokenizer: Tokenizer,
    messages: Sequence[Any],
    *,
    tools: Sequence[Any] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    tool_format: ToolFormat | None = None,
) -> ChatPrompt:
    """`tool_format` is how calls are written if the template does not show them itself."""
    turns, images = read_messages(messages)
    offered = read_tools(tools)
    template = tokenizer.template(chat_template, with_tools=bool(offered))
    traits = traits_of(template)
    tool_format = tool_format or tool_format_for(template.source)

    if not traits.developer:
        turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
    if offered and not traits.tools:
        turns = _with_system_text(turns, _describe_tools(offered, tool_format))
    if not traits.calls:
        turns = _with_calls_as_text(turns, tool_format)
    elif not traits.parallel_calls:
        turns = _with_one_call_a_turn(turns)
    if not traits.late_system:
        turns = _with_one_system_turn(turns, traits)
    text = template.render(
        [_for_template(turn, traits) for turn in turns],
        offered or None,
        add_generation_prompt,
        continue_final_message,
        tokenizer.special_tokens_map | template_variables(chat_template_kwargs),
    )
    check_unicode(text, "messages")
    return ChatPrompt(text, images)


def template_variables(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Templates have three names for the thinking switch. Setting one sets those left unset."""
    variables = {name: value for name, value in (given or {}).items() if value is not None}
    for name in _OWN_VARIABLES:
        if name in variables:
            raise RequestError(
                f"chat_template_kwargs cannot set {name}: it is a field of the request itself.",
                "chat_template_kwargs",
            )
    thinking = variables.get("enable_thinking", variables.get("thinking"))
    if thinking is None and "reasoning_effort" in variables:
        thinking = variables["reasoning_effort"] != "none"
    if thinking is None:
        return variables
    return {"enable_thinking": thinking, "thinking": thinking} | variables


def _describe_tools(tools: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = tool_format.write([Call("tool_name", {"parameter": "value"})])
    return f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"


def _joined(first: Message, parts: list[Any]) -> Message:
    """`first` with more parts, as a new paragraph."""
    before = first["content"]
    if before and parts and "text" in before[-1] and "text" in parts[0]:
        seam = text_part(f"{before[-1]['text']}\n\n{parts[0]['text']}")
        return first | {"content": [*before[:-1], seam, *parts[1:]]}
    return first | {"content": before + parts}


def _merge_runs(turns: list[Message], absorbed: Sequence[bool]) -> list[Message]:
    """Joins each flagged turn with its neighbours of the same role: roles often must alternate."""
    runs: list[list[Message]] = []
    for index, turn in enumerate(turns):
        joins = index > 0 and (absorbed[index] or absorbed[index - 1])
        if joins and runs[-1][0]["role"] == turn["role"]:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return [_merge(run) for run in runs]


def _merge(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    middle = len(run) // 2  # by halves, or a run of thousands would be copied thousands of times
    return _joined(_merge(run[:middle]), _merge(run[middle:])["content"])


def _with_system_text(turns: list[Message], text: str) -> list[Message]:
    if turns[0]["role"] == "system":
        return [_joined(turns[0], [text_part(text)]), *turns[1:]]
    return [{"role": "system", "content": [text_part(text)]}, *turns]


def _with_calls_as_text(turns: list[Message], tool_format: ToolFormat) -> list[Message]:
    rewritten = []
    for turn in turns:
        if "tool_calls" in turn:
            calls = [Call(**call["function"]) for call in turn["tool_calls"]]
            rest = {name: field for name, field in turn.items() if name != "tool_calls"}
            turn = _joined(rest, [text_part(tool_format.write(calls))])
        elif turn["role"] == "tool":
            parts = [text_part("<tool_response>"), *turn["content"], text_part("</tool_response>")]
            turn = {"role": "user", "content": parts}
        rewritten.append(turn)
    return _merge_runs(rewritten, [turn["role"] == "tool" for turn in turns])


def _with_one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Each call becomes a turn of its own, followed by its result."""
    results = {t.get("tool_call_id"): i for i, t in enumerate(turns) if t["role"] == "tool"}
    moved = set()
    rewritten = []
    for index, turn in enumerate(turns):
        calls = turn.get("tool_calls", ())
        if len(calls) < 2 and index not in moved:
            rewritten.append(turn)
        for number, call in enumerate(calls if len(calls) > 1 else ()):
            head = turn if number == 0 else {"role": "assistant", "content": []}
            rewritten.append(head | {"tool_calls": [call]})
            result = results.get(call.get("id"), -1)
            if result > index and result not in moved:
                moved.add(result)
                rewritten.append(turns[result])
    return rewritten


def _with_one_system_turn(turns: list[Message], traits: Traits) -> list[Message]:
    """Late system text becomes the user's, in its place: moving it up would spoil prefix hits."""
    is_system = [turn["role"] == "system" for turn in turns]
    leading = [*is_system, False].index(False) if traits.system else 0
    recast = [
        turn | {"role": "user"} if is_system[index] and index >= leading else turn
        for index, turn in enumerate(turns)
    ]
    return _merge_runs(recast, is_system)


def _for_template(turn: Message, traits: Traits) -> Message:
    parts = turn["content"]
    message = dict(turn)
    if all("text" in part for part in parts):
        if not (traits.parts and len(parts) > 1):
            message["content"] = "\n".join(part["text"] for part in parts)
    elif not traits.parts:
        raise RequestError(
            "The messages hold an image, but this model's chat template takes only text.",
            "messages",
        )
    if "tool_calls" in turn:
        message["tool_calls"] = [_call_for_template(call, traits) for call in turn["tool_calls"]]
        if traits.null_content and not parts:
            message["content"] = None
    if traits.short_ids and turn["role"] == "tool":
        message["tool_call_id"] = _short_id(str(turn.get("tool_call_id")))
    return message


def _call_for_template(call: dict[str, Any], traits: Traits) -> dict[str, Any]:
    if traits.string_arguments:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": arguments}}
    return call | {"id": _short_id(str(call.get("id")))} if traits.short_ids else call


def _short_id(call_id: str) -> str:
    if len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
