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
    system: bool
    late_system: bool  # shows a second system message too, where it stands
    developer: bool
    tools: bool  # shows the tools on offer
    calls: bool  # shows earlier calls and their results
    parallel_calls: bool
    string_arguments: bool  # wants a call's arguments as JSON text
    null_content: bool  # adds an empty turn unless a message of calls alone has null content
    short_ids: bool  # refuses call ids that are not nine letters and digits


@lru_cache(maxsize=16)
def traits_of(template: ChatTemplate) -> Traits:
    def render(*messages: Message, tools: list[Any] | None = None) -> str:
        try:
            return template.render(messages, tools, True, False, {"bos_token": "", "eos_token": ""})
        except TemplateLimitError:
            raise
        except RequestError:  # perhaps only because it is a template for requests with tools
            return "" if tools else render(*messages, tools=[_TOOL])

    def with_calls(arguments: Any, content: str | None = "", id: str = _ID, count: int = 1) -> str:
        function = {"name": _NAME, "arguments": arguments}
        calls = [{"id": id, "type": "function", "function": function}] * count
        results = [{"role": "tool", "tool_call_id": id, "content": _SECOND}] * count
        turn = {"role": "assistant", "content": content, "tool_calls": calls}
        text = render(_USER, turn, *results, tools=[_TOOL])
        return text if _FIRST in text and _SECOND in text else ""

    arguments: Any = {"a": _FIRST}
    string_arguments = not with_calls(arguments)
    if string_arguments:
        arguments = f'{{"a": "{_FIRST}"}}'
    with_empty, with_null = with_calls(arguments), with_calls(arguments, content=None)
    first, second = ({"role": "system", "content": text} for text in (_FIRST, _SECOND))
    two_systems = render(first, _USER, _ASSISTANT, second, _USER).partition(_ANSWER)
    plain = render({"role": "user", "content": _FIRST})
    return Traits(
        parts=plain != "" and render({"role": "user", "content": [text_part(_FIRST)]}) == plain,
        system=_FIRST in render(first, _USER),
        late_system=_FIRST in two_systems[0] and _SECOND in two_systems[2],
        developer=re.search(r"""["']developer["']""", template.source) is not None,
        tools=_NAME in render(_USER, tools=[_TOOL]),
        calls=bool(with_empty),
        parallel_calls=with_calls(arguments, count=2).count(_FIRST) == 2,
        string_arguments=string_arguments,
        null_content=0 < len(with_null) < len(with_empty),
        short_ids=bool(with_empty) and not with_calls(arguments, id="call_0123456789abcdef"),
    )
