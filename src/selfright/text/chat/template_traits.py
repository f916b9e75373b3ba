"""What a chat template can express, learnt by rendering small conversations with it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from selfright.protocol.errors import RequestError
from selfright.text.chat.conversation import text_part
from selfright.text.templates.template import ChatTemplate, Message, TemplateLimitError

_NAME, _FIRST, _SECOND = "probe_tool", "probe_first", "probe_second"
_CALLED = "probe_called"
_ID = "probe1234"  # nine letters and digits, as Mistral's templates demand
_USER = {"role": "user", "content": "question"}
_ANSWER = "probe_answer"
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "string", "description": "A probe."}},
            "required": ["a"],
        },
    },
}


@dataclass(frozen=True)
class Traits:
    parts: bool  # takes content as a list of parts, and so can place images
    only_parts: bool  # shows nothing of content that is a string
    system: bool
    late_system: bool  # shows a second system message too, where it stands
    developer: bool  # names that role, and shows it
    late_developer: bool  # shows it after the first message too
    tools: bool  # shows the tools on offer
    calls: bool  # shows earlier calls and their results
    parallel_calls: bool
    string_arguments: bool  # wants a call's arguments as JSON text
    null_content: bool  # adds an empty turn unless a message of calls alone has null content
    short_ids: bool  # refuses call ids that are not nine letters and digits
    names_in_ids: bool  # shows a call's id in the place of its name
    bare_tools: bool  # takes a tool with no description or parameters
    thought_as_part: bool  # shows reasoning only as a part of the content
    thought_beside_text: bool  # takes both in a message with calls


@lru_cache(maxsize=16)
def traits_of(template: ChatTemplate) -> Traits:
    only_parts = False

    def render(*messages: Message, tools: list[Any] | None = None) -> str:
        messages = tuple(map(_in_parts, messages)) if only_parts else messages
        try:
            return template.render(messages, tools, True, False, {"bos_token": "", "eos_token": ""})
        except TemplateLimitError:
            raise
        except RequestError:  # perhaps only because it is a template for requests with tools
            return "" if tools else render(*messages, tools=[_TOOL])

    def with_calls(arguments: Any, id: str = _ID, count: int = 1, **fields: Any) -> str:
        function = {"name": _CALLED, "arguments": arguments}
        calls = [{"id": id, "type": "function", "function": function}] * count
        results = [{"role": "tool", "tool_call_id": id, "content": _SECOND}] * count
        turn = {"role": "assistant", "content": "", "tool_calls": calls} | fields
        text = render(_USER, turn, *results, tools=[_TOOL])
        return text if _FIRST in text and _SECOND in text else ""

    said = {"role": "user", "content": _FIRST}
    plain, in_parts = render(said), render(_in_parts(said))
    only_parts = _FIRST not in plain and _FIRST in in_parts
    arguments: Any = {"a": _FIRST}
    string_arguments = not with_calls(arguments)
    if string_arguments:
        arguments = f'{{"a": "{_FIRST}"}}'
    with_empty, with_null = with_calls(arguments), with_calls(arguments, content=None)
    first, second = ({"role": "system", "content": text} for text in (_FIRST, _SECOND))
    two_systems = render(first, _USER, _ASSISTANT, second, _USER).partition(_ANSWER)
    developer = first | {"role": "developer"}
    names_developer = re.search(r"""["']developer["']""", template.source) is not None
    bare_tool = {"type": "function", "function": {"name": _NAME}}
    with_thought = with_calls(arguments, content="text", reasoning=_ANSWER)
    with_part = with_calls(arguments, content=[{"type": "thinking", "thinking": _ANSWER}])
    return Traits(
        parts=only_parts or (plain != "" and in_parts == plain),
        only_parts=only_parts,
        system=_FIRST in render(first, _USER),
        late_system=_FIRST in two_systems[0] and _SECOND in two_systems[2],
        developer=names_developer and _FIRST in render(developer, _USER),
        late_developer=names_developer and _FIRST in render(_USER, _ASSISTANT, developer, _USER),
        tools=_NAME in render(_USER, tools=[_TOOL]),
        calls=bool(with_empty),
        parallel_calls=with_calls(arguments, count=2).count(_FIRST) == 2,
        string_arguments=string_arguments,
        null_content=0 < len(with_null) < len(with_empty),
        short_ids=bool(with_empty) and not with_calls(arguments, id="call_0123456789abcdef"),
        names_in_ids=_ID in with_empty and _CALLED not in with_empty,
        bare_tools=bool(render(_USER, tools=[bare_tool])),
        thought_beside_text=bool(with_thought or not with_empty),
        thought_as_part=_ANSWER not in with_thought
        and _ANSWER in with_part
        and "'thinking'" not in with_part,  # or it only printed the list
    )


def _in_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message
