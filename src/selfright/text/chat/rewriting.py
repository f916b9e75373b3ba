"""Restates a conversation in the terms that a chat template knows."""

from __future__ import annotations

import enum
import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from selfright.protocol.errors import RequestError
from selfright.text.chat.conversation import text_part, texts_joined
from selfright.text.chat.coverage import Piece
from selfright.text.chat.template_traits import Traits
from selfright.text.chat.tool_prompt import AFTER_RESULTS, tool_instructions, whole_system_text
from selfright.text.parsers.tool_format import Call, ToolFormat
from selfright.text.templates.template import Message


class TurnOrder(enum.IntEnum):
    """What a template may demand of the order of roles. Each step includes those before it."""

    AS_GIVEN = 0
    USER_FIRST = 1
    NO_ROLE_TWICE = 2
    ANSWER_AFTER_RESULTS = 3


@dataclass(frozen=True)
class Rewriting:
    traits: Traits
    tool_format: ToolFormat
    calls: Literal["as given", "apart from text", "as text"] = "as given"
    order: TurnOrder = TurnOrder.AS_GIVEN
    documents_as_text: bool = False
    tools_as_text: bool = False
    names_as_text: frozenset[int] = frozenset()  # the indices of their messages

    def showing(self, missing: Sequence[Piece], turns: Sequence[Message]) -> Rewriting:
        """The next step towards showing what is missing. It is this one if there is no other."""
        kinds, calls = {piece.kind for piece in missing}, self.calls
        if "text beside calls" in kinds and calls == "as given":
            calls = "apart from text"
        elif kinds & {"text beside calls", "call"}:
            calls = "as text"
        named = {piece.at for piece in missing if piece.kind == "name"}
        # The one assistant's name tells the model nothing, and it would learn to sign its replies.
        if len({str(turn.get("name")) for turn in turns if _is_named_assistant(turn)}) < 2:
            named = {index for index in named if turns[index]["role"] != "assistant"}
        return replace(
            self,
            calls=calls,
            documents_as_text=self.documents_as_text or "document" in kinds,
            tools_as_text=self.tools_as_text or "tool" in kinds,
            names_as_text=self.names_as_text | named,
        )

    def tools_for_template(self, tools: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
        if self.traits.bare_tools:
            return tools or None
        unstated = {"description": "", "parameters": {"type": "object", "properties": {}}}
        return [tool | {"function": unstated | tool["function"]} for tool in tools] or None

    def apply(
        self, turns: list[Message], tools: list[dict[str, Any]], documents: list[Any]
    ) -> list[Message]:
        traits = self.traits
        turns = [_signed(t) if i in self.names_as_text else t for i, t in enumerate(turns)]
        is_late = not traits.late_developer and any(t["role"] == "developer" for t in turns[1:])
        if is_late or not traits.developer:
            turns = [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]
        if self.documents_as_text:
            turns = _with_documents(turns, documents)
        if tools and self.tools_as_text:
            turns = _with_system_text(turns, tool_instructions(tools, self.tool_format))
        if self.calls == "apart from text":
            turns = _with_calls_apart(turns)
        if not traits.calls or self.calls == "as text":
            turns = _with_calls_as_text(turns, self.tool_format, bool(tools) and self.tools_as_text)
        elif not traits.parallel_calls:
            turns = _with_one_call_a_turn(turns)
        if not traits.thought_beside_text:
            turns = [_with_text_as_thought(turn) for turn in turns]
        if traits.names_in_ids and not traits.short_ids:
            turns = _with_names_in_ids(turns)
        if not traits.late_system:
            turns = _with_one_system_turn(turns, traits)
        return [_for_template(turn, traits) for turn in _in_order(turns, self.order)]


def _is_named_assistant(turn: Message) -> bool:
    return turn["role"] == "assistant" and bool(turn.get("name"))


def _signed(turn: Message) -> Message:
    parts = turn["content"]
    if parts and "text" in parts[0]:
        return turn | {"content": [text_part(f"{turn['name']}: {parts[0]['text']}"), *parts[1:]]}
    return turn | {"content": [text_part(f"{turn['name']}:"), *parts]}


def _with_documents(turns: list[Message], documents: list[Any]) -> list[Message]:
    """They open the last user turn: untrusted text must not speak as the system."""
    listing = "\n".join(f"<document>\n{_as_lines(each)}\n</document>" for each in documents)
    opening = {"role": "user", "content": [text_part(listing)]}
    roles = [turn["role"] for turn in turns]
    if "user" not in roles:
        at = next((index for index, role in enumerate(roles) if role != "system"), len(turns))
        return [*turns[:at], opening, *turns[at:]]
    at = len(roles) - 1 - roles[::-1].index("user")
    return [*turns[:at], _joined(turns[at] | opening, turns[at]["content"]), *turns[at + 1 :]]


def _as_lines(document: str | dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        is_text = isinstance(value, str)
        return str(value) if is_text else json.dumps(value, ensure_ascii=False, default=str)

    if isinstance(document, str):
        return document
    return "\n".join(f"{key}: {shown(value)}" for key, value in document.items())


def _with_calls_apart(turns: list[Message]) -> list[Message]:
    rewritten = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"]:
            rewritten.append({name: field for name, field in turn.items() if name != "tool_calls"})
            turn = {"role": turn["role"], "content": [], "tool_calls": turn["tool_calls"]}
        rewritten.append(turn)
    return rewritten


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
    first, second = _merge(run[:middle]), _merge(run[middle:])
    merged = _joined(second | first, second["content"])
    if "reasoning" in first and "reasoning" in second:
        merged["reasoning"] = f"{first['reasoning']}\n\n{second['reasoning']}"
    if "tool_calls" in first and "tool_calls" in second:
        merged["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return merged


def _in_order(turns: list[Message], order: TurnOrder) -> list[Message]:
    """What is added is empty, and stays in its place as the conversation grows."""
    if order >= TurnOrder.USER_FIRST:
        at = [*(turn["role"] in ("system", "developer") for turn in turns), False].index(False)
        if at == len(turns) or turns[at]["role"] != "user":
            turns = [*turns[:at], {"role": "user", "content": []}, *turns[at:]]
    if order >= TurnOrder.NO_ROLE_TWICE:
        turns = _merge_runs(turns, [turn["role"] != "tool" for turn in turns])
    if order < TurnOrder.ANSWER_AFTER_RESULTS:
        return turns
    answered = turns[:1]
    for turn in turns[1:]:
        if turn["role"] == "user" and answered[-1]["role"] == "tool":
            answered.append({"role": "assistant", "content": []})
        answered.append(turn)
    return answered


def _with_system_text(turns: list[Message], text: str) -> list[Message]:
    if turns[0]["role"] == "system":
        return [_joined(turns[0], [text_part(text)]), *turns[1:]]
    return [{"role": "system", "content": [text_part(whole_system_text(text))]}, *turns]


def _with_calls_as_text(
    turns: list[Message], tool_format: ToolFormat, advises: bool
) -> list[Message]:
    """With `advises`, each run of results ends by saying when to stop calling."""
    rewritten = []
    for turn, following in itertools.pairwise([*turns, {"role": None}]):
        if "tool_calls" in turn:
            calls = [Call(**call["function"]) for call in turn["tool_calls"]]
            rest = {name: field for name, field in turn.items() if name != "tool_calls"}
            turn = _joined(rest, [text_part(tool_format.write(calls))])
        elif turn["role"] == "tool":
            parts = [text_part("<tool_response>"), *turn["content"], text_part("</tool_response>")]
            turn = {"role": "user", "content": texts_joined(parts)}
            if advises and following["role"] != "tool":
                turn = _joined(turn, [text_part(AFTER_RESULTS)])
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


def _with_text_as_thought(turn: Message) -> Message:
    texts = [part["text"] for part in turn["content"] if "text" in part]
    if not (texts and "tool_calls" in turn and "reasoning" in turn):
        return turn
    others = [part for part in turn["content"] if "text" not in part]
    return turn | {"reasoning": "\n\n".join([turn["reasoning"], *texts]), "content": others}


def _with_names_in_ids(turns: list[Message]) -> list[Message]:
    """Kimi's form: the calls are numbered through the conversation."""
    numbers = itertools.count()
    renamed: dict[Any, str] = {}

    def named(call: dict[str, Any]) -> dict[str, Any]:
        renamed[call.get("id")] = f"functions.{call['function']['name']}:{next(numbers)}"
        return call | {"id": renamed[call.get("id")]}

    rewritten = []
    for turn in turns:
        if "tool_calls" in turn:
            turn = turn | {"tool_calls": list(map(named, turn["tool_calls"]))}
        elif turn["role"] == "tool" and turn.get("tool_call_id") in renamed:
            turn = turn | {"tool_call_id": renamed[turn.get("tool_call_id")]}
        rewritten.append(turn)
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
    if traits.only_parts:  # some read only the first
        message["content"] = texts_joined(parts) or [text_part("")]
    elif all("text" in part for part in parts):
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
    if traits.thought_as_part and "reasoning" in turn:
        message["content"] = [{"type": "thinking", "thinking": turn["reasoning"]}, *parts]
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
