"""Limits the JSON data of a chat: tools, documents, variables and earlier calls' arguments.

The body's own limits do not see JSON inside a string, and they admit millions of numbers, which
may be token ids. Here every value counts, for each is walked, copied and printed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from selfright.protocol.errors import RequestError
from selfright.server.http.json_body import shape_so_far


class ChatDataLimit:
    """For one request. What is malformed is left for the text layer to name."""

    def __init__(self, max_depth: int, max_values: int) -> None:
        self._max_depth = max_depth
        self._max_values = max_values
        self._values = 0

    def count_calls(self, messages: list[dict[str, Any]]) -> None:
        for where, function in _called(messages):
            arguments = function.get("arguments") if isinstance(function, dict) else None
            if isinstance(arguments, str):
                self._count_text(arguments, f"{where}.arguments")
            else:
                self.count(arguments, f"{where}.arguments")

    def count(self, data: Any, param: str) -> None:
        pending = [data] if isinstance(data, dict | list) else []
        while pending:
            node = pending.pop()
            self._add(len(node), param)
            inside = node.values() if isinstance(node, dict) else node
            pending += [value for value in inside if type(value) in (dict, list)]

    def _count_text(self, text: str, param: str) -> None:
        counted = 0
        for depth, items, commas in shape_so_far(text.encode(errors="replace")):
            if depth > self._max_depth:
                raise RequestError(
                    f"{param} is nested more than {self._max_depth} deep (--max-json-depth).", param
                )
            self._add(max(items, commas) - counted, param)
            counted = max(items, commas)

    def _add(self, values: int, param: str) -> None:
        self._values += values
        if self._values > self._max_values:
            raise RequestError(
                f"With {param}, the request's tools, calls and documents hold more than "
                f"{self._max_values} values (--max-json-items).",
                param,
            )


def _called(messages: list[dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    for index, message in enumerate(messages):
        if function := message.get("function_call"):
            yield f"messages[{index}].function_call", function
        calls = message.get("tool_calls")
        for number, call in enumerate(calls if isinstance(calls, list) else ()):
            if isinstance(call, dict):
                yield f"messages[{index}].tool_calls[{number}].function", call.get("function")
