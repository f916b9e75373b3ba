"""Tells a model of its tools, where the chat template has no place for them.

`python -m benchmarks.agents` measures this wording.
"""

from __future__ import annotations

from typing import Any

from selfright.text.parsers.tool_format import Call, ToolFormat, to_json


def tool_instructions(tools: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    """System text. Example turns in its place made a small model invent results, and never call."""
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    example = tool_format.write([Call("tool_name", {"parameter": "value"})])
    return (
        f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}\n\n"
        "Call a tool when the request needs what it does. Answer every other request yourself. "
        "Once you have the results that you need, stop calling, and answer."
    )
