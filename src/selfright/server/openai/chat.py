"""/v1/chat/completions."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from starlette.responses import Response

from selfright.server.bodies import ChatCompletionRequest
from selfright.server.generation import Delta, Generation, start_chat
from selfright.server.http.replies import EventStream, encoded
from selfright.server.openai.chunks import ReplyWriter, reply_header
from selfright.server.openai.logprobs import TokenNames, chat_logprobs, prompt_logprobs
from selfright.server.routing import Call
from selfright.server.service import new_id
from selfright.text.chat.conversation import read_messages
from selfright.text.parsers.events import ToolCall
from selfright.text.tokenization.tokenizer import Tokenizer


async def chat(call: Call, body: ChatCompletionRequest) -> Response:
    service = call.service
    model = service.model_name(body.model)
    reply_id = new_id("chatcmpl-", body.request_id)
    generation = await start_chat(service, body, reply_id)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    header = reply_header(reply_id, kind, model)
    writer = ReplyWriter(service, header, generation.usage, body.stream_options)
    reply = _Reply(body, generation, writer, service.tokenizer)
    if body.stream:
        return EventStream(reply.stream(), generation.abort)
    choices = await generation.collect()
    is_long = len(choices) > 64 or body.logprobs or body.prompt_logprobs is not None
    return await service.in_thread(reply.whole, choices) if is_long else reply.whole(choices)


class _Reply:
    def __init__(
        self,
        body: ChatCompletionRequest,
        generation: Generation,
        writer: ReplyWriter,
        tokenizer: Tokenizer,
    ) -> None:
        self._body = body
        self._generation = generation
        self._writer = writer
        self._names = TokenNames(tokenizer, body.return_tokens_as_token_ids)

    def whole(self, choices: list[Delta]) -> Response:
        echoed, listed = self._echoed(), []
        for choice in choices:
            message = {"role": "assistant", "refusal": None, **self._reasoning(choice)}
            content = echoed + choice.content
            if calls := choice.tool_calls:
                message["tool_calls"] = [_call(call) for call in calls]
            message["content"] = content or (None if calls or choice.reasoning else "")
            listed.append(encoded(self._choice(choice) | {"message": message}))
        return self._writer.whole(listed, **self._about_prompt())

    async def stream(self) -> AsyncGenerator[bytes, None]:
        """A choice's role waits for its first token: benchmarks time the first chunk."""
        begun: set[int] = set()
        async for delta in self._generation:
            chunks = b""
            if delta.index not in begun:
                opening = {"role": "assistant", "content": self._echoed()}
                first = {"index": delta.index, "delta": opening, "logprobs": None}
                about_prompt = {} if begun else self._about_prompt()
                chunks = self._writer.chunk(first | {"finish_reason": None}, **about_prompt)
                begun.add(delta.index)
            added = self._reasoning(delta)
            if content := delta.content:
                added["content"] = content
            if calls := delta.tool_calls:
                added["tool_calls"] = [{"index": call.index, **_call(call)} for call in calls]
            if added or delta.finish_reason or self._body.logprobs or self._body.return_token_ids:
                chunks += self._writer.chunk(self._choice(delta) | {"delta": added})
            if chunks:
                yield chunks
        yield self._writer.ending()

    def _choice(self, delta: Delta) -> dict[str, Any]:
        top = self._generation.params.logprobs
        choice: dict[str, Any] = {
            "index": delta.index,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if top is not None:
            choice["logprobs"] = chat_logprobs(self._names, delta.token_ids, delta.logprobs, top)
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _reasoning(self, delta: Delta) -> dict[str, Any]:
        """Clients are split between the two names."""
        text = delta.reasoning if self._body.include_reasoning is not False else ""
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
            about["prompt_token_ids"] = self._generation.requests[0].prompt_token_ids
        if self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = prompt_logprobs(self._generation.prompt_logprobs.get(0))
        return about


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
