"""OpenAI's routes. Each is also served without its /v1, for a base URL that leaves that out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from starlette.responses import Response

from selfright.server.openai.bodies import ChatCompletionRequest, CompletionRequest
from selfright.server.openai.chat import chat
from selfright.server.openai.completions import complete
from selfright.server.replies import json_reply
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service


def _card(service: Service, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "selfright",
        "root": service.model_name(None),
        "parent": None,
        "max_model_len": service.engine.max_model_len,
    }


async def _models(call: Call) -> Response:
    names = call.service.engine.config.served_model_names
    return json_reply({"object": "list", "data": [_card(call.service, name) for name in names]})


async def _model(call: Call) -> Response:
    requested = call.http.path_params["model"]
    first = call.service.model_name(requested)
    return json_reply(_card(call.service, requested or first))


async def _invoke(call: Call, body: ChatCompletionRequest | CompletionRequest) -> Response:
    if isinstance(body, ChatCompletionRequest):
        return await chat(call, body)
    return await complete(call, body)


_CHAT, _TEXT = (ChatCompletionRequest,), (CompletionRequest,)
_V1 = [
    Endpoint("GET", "/models", _models, "The model, under each of its names"),
    Endpoint("GET", "/models/{model:path}", _model, "The model, under one name"),
    Endpoint("POST", "/completions", complete, "Continue one prompt or many", _TEXT),
    Endpoint("POST", "/chat/completions", chat, "Answer a conversation", _CHAT),
]
ROUTES = [
    *(replace(endpoint, path=f"/v1{endpoint.path}") for endpoint in _V1),
    *_V1,
    Endpoint("POST", "/invocations", _invoke, "SageMaker: a chat or a completion", _CHAT + _TEXT),
]
