"""SageMaker's one route. The body's fields and the kind of model say which of ours is meant."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import msgspec
from starlette.responses import Response

from selfright.server.bodies import ChatCompletionRequest, CompletionRequest
from selfright.server.openai.chat import chat
from selfright.server.openai.completions import complete
from selfright.server.pooling import embeddings, scoring
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service

_HANDLERS: dict[type[msgspec.Struct], Any] = {
    ChatCompletionRequest: chat,
    CompletionRequest: complete,
    scoring.RerankRequest: scoring.rerank,
    scoring.ScoreRequest: scoring.score,
    embeddings.ClassifyRequest: embeddings.classify,
    embeddings.EmbeddingRequest: embeddings.embed,
}


def _kinds(service: Service, fields: Container[str]) -> tuple[type[msgspec.Struct], ...]:
    if service.engine.generates:
        return ChatCompletionRequest, CompletionRequest
    if "input" not in fields and "messages" not in fields:
        return scoring.RerankRequest, scoring.ScoreRequest
    embeds = "embed" in service.engine.pooling_tasks
    return (embeddings.EmbeddingRequest if embeds else embeddings.ClassifyRequest,)


async def _invoke(call: Call, body: msgspec.Struct) -> Response:
    response: Response = await _HANDLERS[type(body)](call, body)
    return response


ROUTES = [
    Endpoint("POST", "/invocations", _invoke, "SageMaker's route", tuple(_HANDLERS), choose=_kinds)
]
