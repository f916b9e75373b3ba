"""OpenAI's routes. Each is also served without its /v1, for a base URL that leaves that out."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from selfright.server.bodies import BatchChatRequest, ChatCompletionRequest, CompletionRequest
from selfright.server.http.replies import json_reply
from selfright.server.openai.chat import chat, chat_batch
from selfright.server.openai.completions import complete
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service


def _card(service: Service, name: str) -> dict[str, Any]:
    """As both OpenAI's and Anthropic's SDKs read it."""
    adapter, base = service.adapter(name), service.model_name(None)
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "selfright",
        "root": adapter.lora_path if adapter else base,
        "parent": base if adapter else None,
        "max_model_len": service.engine.max_model_len,
        "permission": [
            {
                "id": f"modelperm-{service.started}",
                "object": "model_permission",
                "created": service.started,
                **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
                **dict.fromkeys(("allow_create_engine", "allow_search_indices"), False),
                **dict.fromkeys(("allow_fine_tuning", "is_blocking"), False),
                "organization": "*",
                "group": None,
            }
        ],
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.started)),
        "lifecycle": "active",
        "max_input_tokens": service.engine.max_model_len,
        "max_tokens": service.engine.max_model_len,
    }


async def _models(call: Call) -> Response:
    names = call.service.model_names
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return json_reply({"object": "list", "data": [_card(call.service, n) for n in names], **page})


async def _model(call: Call) -> Response:
    name = call.http.path_params["model"] or call.service.model_name(None)
    return json_reply(_card(call.service, name))


_CHAT, _TEXT = (ChatCompletionRequest,), (CompletionRequest,)
_V1 = [
    Endpoint("GET", "/models", _models, "The model under each of its names, and its adapters"),
    Endpoint("GET", "/models/{model:path}", _model, "The model, under one name"),
    Endpoint("POST", "/completions", complete, "Continue one prompt or many", _TEXT),
    Endpoint("POST", "/chat/completions", chat, "Answer a conversation", _CHAT),
    Endpoint("POST", "/chat/completions/batch", chat_batch, "Answer many", (BatchChatRequest,)),
]
ROUTES = [
    *(replace(endpoint, path=f"/v1{endpoint.path}") for endpoint in _V1),
    *_V1,
]
