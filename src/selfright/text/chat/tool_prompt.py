"""Tells a model of its tools, where the chat template has no place for them.

Small models are swayed by single words here. `python -m benchmarks.agents` measures the wording.
"""

from __future__ import annotations

from typing import Any

from selfright.text.parsers.tool_format import Call, ToolFormat, to_json

# In the system text alone, such advice does not stop a small model from calling again.
AFTER_RESULTS = "If this is all that you need, answer in plain text now."


def tool_instructions(tools: list[dict[str, Any]], tool_format: ToolFormat) -> str:
    """System text. Example turns in its place made a small model invent results, and never call."""
    listing = "\n".join(to_json(tool["function"]) for tool in tools)
    example = tool_format.write([Call("tool_name", {"parameter": "value"})])
    return (
        f"You have access to these tools:\n{listing}\n\n"
        f"If one of the tools fits the request, reply with a call:\n{example}\n\n"
        "Answer general knowledge questions in plain text, without a tool."
    )


def whole_system_text(instructions: str) -> str:
    """For a request that has none. Under the instructions alone, a small model calls too seldom."""
    return (
        f"You are a helpful assistant. {instructions} Answer from a tool's result once you have it."
    )
