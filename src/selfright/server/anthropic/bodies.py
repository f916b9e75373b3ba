"""The body of a Messages request."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from selfright.server.bodies import Object
from selfright.server.http.fields import Body
from selfright.server.http.foreign_fields import REFUSED_IN_A_TURN
from selfright.server.single_reply import SingleReplyBody


class BlockSource(Body, kw_only=True):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: str | list[Block] | None = None


class Block(Body, kw_only=True):
    """Every type of block has this one shape, so that an unknown type can be named."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: BlockSource | str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None
    id: str | None = None
    name: str | None = None
    input: Object | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: str | list[Block] | dict[str, Any] | None = None
    is_error: bool | None = None


class Turn(Body, kw_only=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    REFUSED: ClassVar[dict[str, str]] = REFUSED_IN_A_TURN


class ToolDefinition(Body, kw_only=True):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Object | None = None
    input_examples: list[Object] | None = None
    strict: bool | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool | None = None

    REFUSED: ClassVar[dict[str, str]] = {"parameters": "use input_schema"}


class ToolUseChoice(Body, kw_only=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Body, kw_only=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class OutputFormat(Body, kw_only=True):
    type: Literal["json_schema"]
    schema: Object


class OutputConfig(Body, kw_only=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesRequest(SingleReplyBody, kw_only=True):
    messages: list[Turn]
    system: str | list[Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[ToolDefinition] | None = None
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # where the beta API had output_config.format

    REFUSED: ClassVar[dict[str, str]] = {
        **SingleReplyBody.REFUSED,
        "container": "tools are run by the client",
        "mcp_servers": "let the client connect to them, and offer their tools in tools",
    }

    def _constraints(self) -> dict[str, Object | None]:
        wanted = (self.output_config and self.output_config.format) or self.output_format
        schema = {"json": wanted.schema} if wanted else None
        return super()._constraints() | {"output_config.format": schema}
