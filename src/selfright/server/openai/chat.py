"""/v1/chat/completions."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from selfright.protocol.errors import RequestError
from selfright.server.generation import ChatDelta, ChatGeneration, ChatRequest, start_chat
from selfright.server.http.replies import EventStream, encoded
from selfright.server.openai.bodies import ChatCompletionRequest
from selfright.server.openai.chunks import Framing, heading
from selfright.server.openai.logprobs import TokenNames, chat_logprobs, prompt_logprobs
from selfright.server.routing import Call
from selfright.server.service import Service, check_count, new_id
from selfright.text.chat.conversation import read_messages
from selfright.text.parsers.events import ToolCall
from selfright.text.tokenization.tokenizer import Tokenizer


async def chat(call: Call, body: ChatCompletionRequest) -> Response:
    service = call.service
    model = service.model_name(body.model)
    request = to_chat_request(service, body)
    generation = await start_chat(service, request)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    top = heading(request.request_id, kind, model)
    framing = Framing(service, top, generation.usage, body.stream_options)
    reply = _Reply(body, generation, framing, service.tokenizer)
    if body.stream:
        return EventStream(reply.stream(), generation.abort)
    choices = await generation.collect()
    is_long = len(choices) > 64 or body.logprobs or body.prompt_logprobs is not None
    return await service.in_thread(reply.whole, choices) if is_long else reply.whole(choices)


def to_chat_request(service: Service, body: ChatCompletionRequest) -> ChatRequest:
    sampling = body.sampling()
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    if body.logprobs:
        sampling["logprobs"] = top = body.top_logprobs or 0
        if (limit := service.engine.config.max_logprobs) >= 0:
            check_count("top_logprobs", top, limit, "--max-logprobs", "logprobs")
    elif body.top_logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    variables = dict(body.chat_template_kwargs or {})
    for name in ("documents", "enable_thinking"):
        if (value := getattr(body, name)) is not None:
            if variables.get(name) not in (None, value):
                raise RequestError(f"{name} is in chat_template_kwargs too; give it once.", name)
            variables[name] = value
    return ChatRequest(
        messages=body.messages,
        model=body.model,
        sampling=sampling,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        reasoning_effort=body.reasoning_effort,
        chat_template=body.chat_template,
        chat_template_kwargs=variables,
        mm_processor_kwargs=body.mm_processor_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=bool(body.continue_final_message),
        add_special_tokens=bool(body.add_special_tokens),
        cache_salt=body.cache_salt,
        priority=body.priority,
        request_id=new_id("chatcmpl-", body.request_id),
    )


class _Reply:
    def __init__(
        self,
        body: ChatCompletionRequest,
        generation: ChatGeneration,
        framing: Framing,
        tokenizer: Tokenizer,
    ) -> None:
        self._body = body
        self._generation = generation
        self._framing = framing
        self._names = TokenNames(tokenizer, body.return_tokens_as_token_ids)

    def whole(self, choices: list[ChatDelta]) -> Response:
        echoed, listed = self._echoed(), []
        for choice in choices:
            message = {"role": "assistant", "refusal": None, **self._reasoning(choice)}
            content = echoed + choice.content
            if calls := choice.tool_calls:
                message["tool_calls"] = [_call(call) for call in calls]
            message["content"] = content or (None if calls or choice.reasoning else "")
            listed.append(encoded(self._choice(choice) | {"message": message}))
        return self._framing.whole(listed, **self._about_prompt())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """A choice's role waits for its first token: benchmarks time the first chunk."""
        begun: set[int] = set()
        async for news in self._generation:
            chunks = b""
            if news.index not in begun:
                opening = {"role": "assistant", "content": self._echoed()}
                first = {"index": news.index, "delta": opening, "logprobs": None}
                about_prompt = {} if begun else self._about_prompt()
                chunks = self._framing.chunk(first | {"finish_reason": None}, **about_prompt)
                begun.add(news.index)
            delta = self._reasoning(news)
            if content := news.content:
                delta["content"] = content
            if calls := news.tool_calls:
                delta["tool_calls"] = [{"index": call.index, **_call(call)} for call in calls]
            if delta or news.finish_reason or self._body.logprobs or self._body.return_token_ids:
                chunks += self._framing.chunk(self._choice(news) | {"delta": delta})
            if chunks:
                yield chunks
        yield self._framing.ending()

    def _choice(self, news: ChatDelta) -> dict[str, Any]:
        top = self._generation.params.logprobs
        choice: dict[str, Any] = {
            "index": news.index,
            "logprobs": None,
            "finish_reason": news.finish_reason,
            "stop_reason": news.stop_reason,
        }
        if top is not None:
            choice["logprobs"] = chat_logprobs(self._names, news.token_ids, news.logprobs, top)
        if self._body.return_token_ids:
            choice["token_ids"] = news.token_ids
        return choice

    def _reasoning(self, news: ChatDelta) -> dict[str, Any]:
        """Clients are split between the two names."""
        text = news.reasoning if self._body.include_reasoning is not False else ""
        return {"reasoning": text, "reasoning_content": text} if text else {}

    def _echoed(self) -> str:
        if not self._body.echo or self._body.messages[-1]["role"] != "assistant":
            return ""
        said = {name: self._body.messages[-1].get(name) for name in ("role", "content", "refusal")}
        [last], _ = read_messages([said])
        return "\n".join(part["text"] for part in last["content"] if "text" in part)

    def _about_prompt(self) -> dict[str, Any]:
        about: dict[str, Any] = {}
        if self._body.return_token_ids:
            about["prompt_token_ids"] = self._generation.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(self._generation.prompt_logprobs)
        return about


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
