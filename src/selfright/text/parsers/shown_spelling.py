"""Learns how a declared format is written, from two calls that the chat template renders."""

from __future__ import annotations

import re
from typing import Any

from selfright.protocol.errors import RequestError
from selfright.text.parsers.delimiter import any_of
from selfright.text.parsers.response_template import Field
from selfright.text.parsers.spelling import Spelling
from selfright.text.templates.template import TemplateLimitError, compile_template

_NAME, _ANSWER = "probe_tool", "probe_answer"
_ARGUMENTS = {"probe_a": "probe_text", "probe_b": 7309}
_AS_JSON = re.compile(r'\{\s*"probe_a":\s*"probe_text",\s*"probe_b":\s*7309\s*\}')


def shown_spelling(field: Field, template: str) -> Spelling | None:
    """A guess, for arguments in JSON or between tags. The caller must check that it reads back."""
    text = _two_calls(template)
    pattern = field.content_args.tag_pattern
    forms: dict[str, str] = {}
    if pattern is None:
        text = _AS_JSON.sub("{arguments}", text)
    elif len(tags := any_of(pattern).all_in(text)) == 2 * len(_ARGUMENTS):
        string, number = tags[:2]
        forms = {
            "string_parameter": string[0]
            .replace("probe_a", "{key}")
            .replace("probe_text", "{value}"),
            "parameter": number[0].replace("probe_b", "{key}").replace("7309", "{value}"),
            "comma": text[string.end() : number.start()],
        }
        text = text.replace(text[string.start() : number.end()], "{arguments}")
    call = rf"{_NAME}(?:(?!\{{arguments}}).)*\{{arguments}}"
    if not (found := re.fullmatch(rf"(.+?)({call})(.*?)\2(.*)", text, re.S)):
        return None
    opener, call, between, closer = found.groups()
    if any(
        not form.partition("{value}")[2].strip() for name, form in forms.items() if name != "comma"
    ):
        return None  # nothing would end a value
    spelling = Spelling(opener, call.replace(_NAME, "{name}"), between, closer, **forms)
    return None if re.search("probe_|7309", repr(spelling)) else spelling


def _two_calls(template: str) -> str:
    """What stands in the place of an answer. Empty if the turn differs around that too."""

    def render(**said: Any) -> str:
        messages = [{"role": "user", "content": "question"}, {"role": "assistant", **said}]
        variables = {"bos_token": "", "eos_token": ""}
        return compile_template(template).render(messages, None, False, False, variables).strip()

    call = {"type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    try:
        before, _, after = render(content=_ANSWER).partition(_ANSWER)
        text = render(content="", tool_calls=[call, call])
    except TemplateLimitError:
        raise
    except RequestError:
        return ""
    before, after = before.rstrip(), after.lstrip()
    fits = text.startswith(before) and text.endswith(after)
    return text[len(before) : len(text) - len(after)].strip() if fits else ""
