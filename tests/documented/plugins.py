"""A family and two parsers, written with only the plug-in points that the docs show."""

import json
import os

from selfright.models.llama import Llama
from selfright.text.parsers.reasoning import ReasoningFormat
from selfright.text.parsers.registry import register
from selfright.text.parsers.tool_format import Call, ToolFormat, json_calls, repeated


def note(method):
    """The family runs in the worker, so it tells the test of its calls through a file."""
    with open(os.environ["HARBOUR_CALLS"], "a") as file:
        print(method, file=file)


class Harbour(Llama):
    def __init__(self, source):
        super().__init__(source)
        source.ignored.append("lighthouse.*")

    @classmethod
    def context_limit(cls, settings):
        return settings.size("reach")

    def window(self, index):
        note("window")
        return self.settings.size("horizon")

    def attention_spec(self, index):
        note("attention_spec")
        return super().attention_spec(index)

    def rope_of(self, index):
        note("rope_of")
        return super().rope_of(index)

    def mixer(self, scope, index):
        note("mixer")
        return super().mixer(scope, index)

    def mlp(self, scope, index):
        note("mlp")
        return super().mlp(scope, index)

    def norm(self, scope, size):
        note("norm")
        return super().norm(scope, size)

    def layer(self, scope, index):
        note("layer")
        return super().layer(scope, index)

    def embed(self, ops):
        note("embed")
        return super().embed(ops)

    def finish(self, ops, x):
        note("finish")
        return super().finish(ops, x)


@register
class AtSign(ToolFormat):
    """@@name {"a": 1}"""

    name = "at_sign"
    openers = ("@@",)

    def read(self, reader, tools, emit):
        yield from reader.expect("@@")
        name = yield from reader.name()
        arguments = yield from reader.json_object()
        emit(Call(name, arguments))

    def write(self, calls):
        return "\n".join(f"@@{call.name} {json.dumps(call.arguments)}" for call in calls)

    def grammar(self, grammar, tools, parallel):
        call = json_calls(grammar, tools, lambda name: f"{name} ")
        return {"@@": repeated(grammar, call, ["\n@@"], parallel)}


@register
class Brackets(ReasoningFormat):
    name = "brackets"
    start, end = "[THINK]", "[/THINK]"
