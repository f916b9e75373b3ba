"""What the Responses and Messages APIs share: a request for one reply, with vLLM's additions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from selfright.protocol.errors import RequestError
from selfright.server.bodies import (
    CacheSalt,
    ChatCompletionRequest,
    GenerationBody,
    Object,
    Priority,
    SamplingBody,
    StructuredOutputs,
)
from selfright.server.http.fields import Body

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "response_format")


class SingleReplyBody(SamplingBody, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    mm_processor_kwargs: Object | None = None
    include_reasoning: bool | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        **GenerationBody.REFUSED,
        **dict.fromkeys(_GUIDED, "use structured_outputs"),
        **dict.fromkeys(
            ("logprobs", "return_token_ids", "return_prompt_text", "use_beam_search"),
            "use /v1/chat/completions",
        ),
    }

    def chat_request(self, messages: list[Object], **rest: Any) -> ChatCompletionRequest:
        for name, neutral in (("n", 1), ("prompt_logprobs", None), ("logprob_token_ids", [])):
            if getattr(self, name) not in (None, neutral):
                raise RequestError(
                    f"This API's reply has no place for {name}: use /v1/chat/completions.", name
                )
        shared = {name: getattr(self, name) for name in SingleReplyBody.__struct_fields__}
        if (constraint := self.constraint()) is not None:
            shared["structured_outputs"] = StructuredOutputs(**constraint)
        return ChatCompletionRequest(messages=messages, **shared, **rest)


def required(value: Any, param: str) -> Any:
    """For a field that only some types of its object need."""
    if value is None:
        raise RequestError(f"{param} is required.", param)
    return value


def refuse_misplaced(part: Body, names: Iterable[str], kind: str, where: str) -> None:
    """For fields that only other types of its object read."""
    for name in names:
        if getattr(part, name):
            raise RequestError(
                f"{where}.{name} would not reach the model: the type {kind[:60]!r} has no such "
                "field.",
                f"{where}.{name}",
            )


def json_text(data: object) -> str:
    """For a prompt, where the request has data and the template takes text."""
    return msgspec.json.encode(data).decode()


def function_tool(
    name: str, description: str | None, parameters: Object | None, strict: bool | None
) -> Object:
    """A tool as chat completions have it. Templates print every key, so none is left null."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}
