"""Tells a model of its tools, where the chat template has no place for them.

`python -m benchmarks.agents` measures this wording.
"""

from __future__ import annotations

from typing import Any

from selfright.text.chat.conversation import text_part
from selfright.text.parsers.tool_format import Call, ToolFormat, to_json
from selfright.text.templates.template import Message

RULE = "Call a tool when the request needs what it does. Answer every other request yourself."
_PRACTICE_TOOL = {
    "name": "get_time",
    "description": "Get the time in a place.",
    "parameters": {"type": "object", "properties": {"place": {"type": "string"}}},
}


def tool_instructions(tools: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    """System text, which is enough for a model that was trained on calls."""
    example = tool_format.write([Call("tool_name", {"parameter": "value"})])
    return (
        f"You can call these tools:\n{_listing(tools)}\n\nTo call one, write:\n{example}\n\n"
        f"{RULE} Once you have the results that you need, stop calling, and answer."
    )


def practice_turns(tools: list[dict[str, Any]], tool_format: ToolFormat) -> list[Message]:
    """Turns that show when to call, when not to and when to stop, and then name the real tools.

    Given the same as instructions, a small model calls a tool for everything, or else apologises.
    """
    exchanges = [
        (
            f"Your tools:\n{to_json(_PRACTICE_TOOL)}\n\nIs it late in Lima now?",
            tool_format.write([Call("get_time", {"place": "Lima"})]),
        ),
        ("<tool_response>\n23:10\n</tool_response>", "It is 23:10 in Lima, which is late."),
        ("Who painted the Mona Lisa?", "Leonardo da Vinci painted it."),
        ("What is 6 times 7?", "It is 42."),
        ("What is the capital of Peru?", "The capital of Peru is Lima."),
        (
            f"From now on your tools are:\n{_listing(tools)}\n\n"
            "One last practice question: what is the opposite of up?",
            "The opposite of up is down.",
        ),
    ]
    return [
        {"role": role, "content": [text_part(text)]}
        for exchange in exchanges
        for role, text in zip(("user", "assistant"), exchange, strict=True)
    ]


def _listing(tools: list[dict[str, Any]]) -> str:
    return "\n".join(to_json(tool["function"]) for tool in tools)
