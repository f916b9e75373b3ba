"""The body of a Responses request."""

from __future__ import annotations

from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from selfright.server.bodies import Effort, Object
from selfright.server.http.fields import Body
from selfright.server.http.foreign_fields import REFUSED_IN_A_TURN
from selfright.server.single_reply import SingleReplyBody, required

Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]


class Part(Body, kw_only=True, omit_defaults=True):
    type: str | None = None  # a shell command's output has none
    text: str | None = None
    refusal: str | None = None
    encrypted_content: str | None = None
    image_url: str | Object | None = None
    detail: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    outcome: Object | None = None


class Item(Body, kw_only=True, omit_defaults=True):
    """Every type of item has this one shape: a message may come without its type."""

    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | Object | None = None
    input: str | None = None
    output: str | list[Part] | Object | None = None
    status: str | None = None
    tools: list[Object] | None = None
    # Of the tools that OpenAI defines.
    action: Object | None = None
    actions: list[Object] | None = None
    operation: Object | None = None
    queries: list[str] | None = None
    code: str | None = None
    results: list[Object] | None = None
    outputs: list[Object] | None = None
    error: str | Object | None = None

    REFUSED: ClassVar[dict[str, str]] = REFUSED_IN_A_TURN


class ResponseTool(Body, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None
    format: Object | None = None  # of a custom tool's input
    tools: list[ResponseTool] | None = None  # in a namespace
    execution: Literal["client", "server"] | None = None
    environment: str | Object | None = None
    display_width: int | None = None
    display_height: int | None = None

    REFUSED: ClassVar[dict[str, str]] = {"input_schema": "use parameters"}


class ResponseToolChoice(Body, kw_only=True, omit_defaults=True):
    type: Literal[
        "function",
        "custom",
        "allowed_tools",
        "shell",
        "local_shell",
        "apply_patch",
        "computer",
        "computer_use",
        "computer_use_preview",
    ]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[ResponseTool] | None = None


class TextFormat(Body, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Object | None = None
    strict: bool | None = None  # a schema is always enforced


class TextOptions(Body, kw_only=True):
    format: TextFormat | None = None


class ReasoningOptions(Body, kw_only=True):
    effort: Effort | None = None


class ResponsesRequest(SingleReplyBody, kw_only=True):
    input: str | list[Item] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    store: bool | None = None
    background: bool | None = None
    metadata: Metadata | None = None
    enable_response_messages: bool | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        **SingleReplyBody.REFUSED,
        "conversation": "use previous_response_id",
        "prompt": "send the prompt's text as instructions or input",
        "messages": "send them as input",
        "previous_input_messages": "a conversation is its input and output items",
    }

    @property
    def text_format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat(type="text")

    def _constraints(self) -> dict[str, Object | None]:
        wanted = self.text_format
        constraint: Object | None = {"json_object": True} if wanted.type == "json_object" else None
        if wanted.type == "json_schema":
            constraint = {"json": required(wanted.schema, "text.format.schema")}
        return super()._constraints() | {"text.format": constraint}
