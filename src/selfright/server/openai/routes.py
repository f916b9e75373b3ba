"""OpenAI's routes. Each is also served without its /v1, for a base URL that leaves that out."""

from __future__ import annotations

import time
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from selfright.server.bodies import BatchChatRequest, ChatCompletionRequest, CompletionRequest
from selfright.server.http.replies import json_reply
from selfright.server.models.interface import Models
from selfright.server.openai.chat import chat, chat_batch
from selfright.server.openai.completions import complete
from selfright.server.routing import Call, Endpoint


def _card(models: Models, name: str) -> dict[str, Any]:
    """As both OpenAI's and Anthropic's SDKs read it."""
    model, started = models.find(name), models.started_at
    adapter, base = model.adapters.get(name), model.name
    context = model.traits.context if model.traits else None
    return {
        "id": name,
        "object": "model",
        "created": started,
        "owned_by": "selfright",
        "root": adapter.lora_path if adapter else base,
        "parent": base if adapter else None,
        "max_model_len": context,
        "status": {"value": model.state, "pinned": model.pinned, "error": model.error},
        "permission": [
            {
                "id": f"modelperm-{started}",
                "object": "model_permission",
                "created": started,
                **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
                **dict.fromkeys(("allow_create_engine", "allow_search_indices"), False),
                **dict.fromkeys(("allow_fine_tuning", "is_blocking"), False),
                "organization": "*",
                "group": None,
            }
        ],
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started)),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }


async def _models(call: Call) -> Response:
    await call.models.wait_started()
    names = call.models.names
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return json_reply({"object": "list", "data": [_card(call.models, n) for n in names], **page})


async def _model(call: Call) -> Response:
    await call.models.wait_started()
    name = call.http.path_params["model"] or call.models.all[0].name
    return json_reply(_card(call.models, name))


_CHAT, _TEXT = (ChatCompletionRequest,), (CompletionRequest,)
_V1 = [
    Endpoint(
        "GET", "/models", _models, "Each name of each model, and the adapters", needs_model=False
    ),
    Endpoint("GET", "/models/{model:path}", _model, "A model, under one name", needs_model=False),
    Endpoint("POST", "/completions", complete, "Continue one prompt or many", _TEXT),
    Endpoint("POST", "/chat/completions", chat, "Answer a conversation", _CHAT),
    Endpoint("POST", "/chat/completions/batch", chat_batch, "Answer many", (BatchChatRequest,)),
]
ROUTES = [
    *(replace(endpoint, path=f"/v1{endpoint.path}") for endpoint in _V1),
    *_V1,
]
