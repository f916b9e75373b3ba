"""gpt-oss: a reply is a row of messages, each with a header that names its channel or its tool."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from selfright.text.grammar.builder import Grammar
from selfright.text.parsers.delimiter import literally
from selfright.text.parsers.families import Family, named_call
from selfright.text.parsers.reasoning import Channels, ReasoningFormat
from selfright.text.parsers.response_template import Field
from selfright.text.parsers.spelling import Spelling
from selfright.text.parsers.tool_format import Call, Schemas

_SIGNS = ("<|channel|>analysis<|message|>", "<|start|>assistant")
_THOUGHT, _NEXT_MESSAGE = _SIGNS
_CHANNEL = r"\s*<\|channel\|>\w+"
_REST_OF_HEADER = r"\s*(?:<\|constrain\|>\s*)?\w*\s*<\|message\|>"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows three


class HarmonyCalls(Family):
    """A reply ends with its one call."""

    name = "openai"
    signs = _SIGNS
    needs_opener = False
    field = named_call(
        rf"(?:{_CHANNEL})? ?to=(?:functions\.)?(?P<name>[^\s<]++)(?:{_CHANNEL})?{_REST_OF_HEADER}",
        r"<\|call\|>|<\|end\|>",
    )
    spelling = Spelling(
        "<|channel|>commentary to=functions.",
        "{name} <|constrain|>json<|message|>{arguments}",
        f"<|call|>{_NEXT_MESSAGE}<|channel|>commentary to=functions.",
    )

    def write(self, calls: Sequence[Call]) -> str:
        """The chat template puts the tool before the channel, unlike the model."""
        call, opener = "{name}<|channel|>commentary json<|message|>{arguments}", " to=functions."
        between = f"<|call|>{_NEXT_MESSAGE}{opener}"
        return replace(self.spelling, opener=opener, call=call, between=between).write(calls)

    def grammar(self, grammar: Grammar, tools: Schemas, parallel: bool) -> dict[str, str]:
        return super().grammar(grammar, tools, parallel=False)


class HarmonyThoughts(ReasoningFormat):
    """Commentary that calls nothing is meant for the user, and so is content."""

    name = "openai_gptoss"
    start, end = _THOUGHT, "<|end|>"
    no_thought = start + end + _NEXT_MESSAGE

    def __init__(self, template: str = "") -> None:
        super().__init__(template)
        self.channels = Channels(
            anchor=literally([_NEXT_MESSAGE]),
            thought=Field(open=self.start, close=self.end),
            answer=Field(
                open_pattern=rf"<\|channel\|>(?:final|commentary){_REST_OF_HEADER}",
                close=[self.end, "<|return|>"],
            ),
        )

    @classmethod
    def recognises(cls, template: str) -> bool:
        return HarmonyCalls.recognises(template)

    def variables(self, given: dict[str, Any]) -> dict[str, Any]:
        effort = given.get("reasoning_effort", "none" if given.get("thinking") is False else None)
        return given | ({"reasoning_effort": _EFFORTS.get(str(effort), effort)} if effort else {})
