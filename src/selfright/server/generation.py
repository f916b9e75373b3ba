"""The one chat request and event stream, to which every wire format is mapped.

generation = await start_chat(service, ChatRequest(...))    # raises before anything is sent
choices = await generation.collect()                        # a whole reply, or
EventStream(encode(generation), generation.abort)           # `async for delta in generation`
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from selfright.outputs import PromptLogprobs, SampleLogprobs
from selfright.protocol.errors import RequestError
from selfright.sampling_params import RequestOutputKind, SamplingParams
from selfright.server.chat_data import ChatDataLimit
from selfright.server.service import Service, check_count, new_id, prompt_field
from selfright.server.submission import Submission
from selfright.text.chat.prompt import template_variables
from selfright.text.chat.reply import Turn
from selfright.text.parsers.events import Content, Event, Reasoning, ToolCall

if TYPE_CHECKING:
    from selfright.frontend.requests.request import Request


@dataclass(kw_only=True)
class ChatRequest:
    """Messages, tools and the tool choice have the shapes of OpenAI's chat completions."""

    messages: list[dict[str, Any]]
    model: str | None = None  # it matters only where it names an adapter
    sampling: dict[str, Any] = field(default_factory=dict)  # see Service.sampling_params
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other turns it on
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool | None = None  # None: unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    mm_processor_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str = field(default_factory=lambda: new_id("chat-"))


@dataclass
class ChatDelta:
    """News of one choice. Only its last delta has a finish reason."""

    index: int
    events: list[Event] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: SampleLogprobs = field(default_factory=list)  # one for each token, if asked for
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    stop_reason: int | str | None = None  # the stop string or id that ended it

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def content(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Content))

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [event for event in self.events if isinstance(event, ToolCall)]


class ChatGeneration:
    """A running chat. Unless it is collected, its holder must call `abort` in the end."""

    def __init__(self, prepared: PreparedChat, submission: Submission) -> None:
        self.params = prepared.params
        self.prompt_token_ids = prepared.request.prompt_token_ids
        self.prompt_logprobs: PromptLogprobs | None = None  # known from the first delta on
        self.usage = submission.usage  # up to date with every delta
        self._turn = prepared.turn
        self._submission = submission

    def abort(self) -> None:
        self._submission.abort()

    async def __aiter__(self) -> AsyncIterator[ChatDelta]:
        parsers = {}
        async for _, output, choice in self._submission:
            self.prompt_logprobs = self.prompt_logprobs or output.prompt_logprobs
            if choice.index not in parsers:
                parsers[choice.index] = self._turn.parser()
            parser = parsers[choice.index]
            thought_before = parser.reasoning_tokens
            events = parser.feed(choice.text, choice.token_ids)
            reason = choice.finish_reason
            if reason is not None:
                events += parsers.pop(choice.index).finish()
                if parser.calls and reason == "stop":
                    reason = "tool_calls"
            self.usage.reasoning_tokens += parser.reasoning_tokens - thought_before
            logprobs = choice.logprobs or []
            yield ChatDelta(
                choice.index, events, choice.token_ids, logprobs, reason, choice.stop_reason
            )

    async def collect(self) -> list[ChatDelta]:
        """The whole reply: each choice's deltas, joined into one."""
        choices = [ChatDelta(index) for index in range(self.params.n)]
        try:
            async for delta in self:
                choice = choices[delta.index]
                choice.events += delta.events
                choice.token_ids += delta.token_ids
                choice.logprobs += delta.logprobs
                choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        finally:
            self.abort()
        return choices


@dataclass
class PreparedChat:
    turn: Turn
    params: SamplingParams
    request: Request


async def start_chat(service: Service, chat: ChatRequest) -> ChatGeneration:
    prepared = await service.in_thread(prepare_chat, service, chat)
    return ChatGeneration(prepared, service.submit([prepared.request]))


async def chat_token_ids(service: Service, chat: ChatRequest) -> list[int]:
    """The prompt that `chat` would have. Only one with images must fit the context."""

    def tokenize() -> list[int]:
        prompt = render_turn(service, chat, None).prompt
        if prompt.images:
            return prepare_chat(service, chat).request.prompt_token_ids
        return service.tokenize(prompt.text, chat.add_special_tokens, "messages")

    return await service.in_thread(tokenize)


def prepare_chat(service: Service, chat: ChatRequest) -> PreparedChat:
    """Checks, renders, tokenizes and compiles. It blocks, so it belongs in a thread."""
    if not service.engine.generates:  # said here, or its lack of a template would get the blame
        raise RequestError("This model does not generate text: it embeds, classifies or scores.")
    params = service.sampling_params(**chat.sampling, output_kind=RequestOutputKind.DELTA)
    turn = render_turn(service, chat, params)
    params.structured_outputs = turn.structured_outputs
    params.keep_special_tokens = turn.keep_special_tokens
    prompt: dict[str, Any] = {"prompt": turn.prompt.text}
    prompt["mm_processor_kwargs"] = chat.mm_processor_kwargs
    if turn.prompt.images:
        prompt["multi_modal_data"] = {"image": turn.prompt.images}
    with prompt_field("messages"):
        [request] = service.prepare(
            [prompt], params, chat.request_id, chat, chat.add_special_tokens
        )
    return PreparedChat(turn, params, request)


def render_turn(service: Service, chat: ChatRequest, params: SamplingParams | None) -> Turn:
    options = service.options
    check_count("messages", len(chat.messages), options.max_messages, "--max-messages", "messages")
    check_count("tools", len(chat.tools or ()), options.max_tools, "--max-tools", "tools")
    limit = ChatDataLimit(options.max_json_depth, options.max_json_items)
    limit.count_calls(chat.messages)
    limit.count(chat.tools, "tools")
    limit.count(chat.chat_template_kwargs.get("documents"), "documents")
    limit.count(chat.chat_template_kwargs | {"documents": None}, "chat_template_kwargs")
    if chat.chat_template is not None and not options.trust_request_chat_template:
        raise RequestError(
            "chat_template is refused unless the server has --trust-request-chat-template.",
            "chat_template",
        )
    if chat.tools and chat.tool_choice in (None, "auto") and not options.enable_auto_tool_choice:
        raise RequestError(
            'tool_choice "auto" is off on this server (--no-enable-auto-tool-choice).',
            "tool_choice",
        )
    variables = template_variables(
        {"reasoning_effort": chat.reasoning_effort, **chat.chat_template_kwargs}
    )
    add_prompt = chat.add_generation_prompt
    return service.chat_format.prepare(
        chat.messages,
        tools=chat.tools,
        tool_choice=chat.tool_choice,
        parallel_tool_calls=chat.parallel_tool_calls,
        structured_outputs=params.structured_outputs if params else None,
        add_generation_prompt=not chat.continue_final_message if add_prompt is None else add_prompt,
        continue_final_message=chat.continue_final_message,
        chat_template=chat.chat_template,
        chat_template_kwargs=options.default_chat_template_kwargs | variables,
        raw_text=service.engine.config.raw_chat_text,
    )
