"""Cohere's /v2/embed."""

from __future__ import annotations

import base64
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from msgspec import Meta
from starlette.responses import Response

from selfright.protocol.errors import RequestError
from selfright.server.bodies import CacheSalt, Priority, RequestId
from selfright.server.http.fields import Body
from selfright.server.http.replies import json_reply
from selfright.server.pooling.embeddings import EmbeddingRequest, PoolingBody, PoolingRun, usage_of
from selfright.server.pooling.packing import pack
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service

if TYPE_CHECKING:
    from selfright.ops.matrices import Floats

_INPUT_TYPES = ("search_query", "search_document", "classification", "clustering")
_BYTES_PER_NUMBER = {"float": 22, "base64": 6, "binary": 1, "ubinary": 1}  # in JSON, at most


class EmbedText(Body, kw_only=True):
    type: Literal["text"]
    text: str


class EmbedInput(Body, kw_only=True):
    content: list[EmbedText]


class CohereEmbedRequest(Body, kw_only=True):
    """Takes either `texts` or `inputs`."""

    model: str | None = None
    texts: list[str] | None = None
    inputs: list[EmbedInput] | None = None
    input_type: str | None = None
    embedding_types: list[Literal["float", "base64", "binary", "ubinary"]] | None = None
    output_dimension: int | None = None
    truncate: Literal["NONE", "START", "END"] | None = None  # the default is END
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    request_id: RequestId | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority | None = None

    REFUSED: ClassVar[dict[str, str]] = PoolingBody.REFUSED | {"images": "pooling takes only text"}


async def embed(call: Call, body: CohereEmbedRequest) -> Response:
    service = call.service
    if bool(body.texts) == bool(body.inputs):
        raise RequestError("Give either texts or inputs, with at least one entry.", "texts")
    _check_input_type(service, body.input_type)
    texts = body.texts or ["\n".join(p.text for p in each.content) for each in body.inputs or ()]
    fits = body.max_tokens is not None and body.max_tokens <= service.engine.max_model_len
    request = EmbeddingRequest(
        model=body.model,
        input=list(texts),
        input_type=body.input_type,
        dimensions=body.output_dimension,
        truncate_prompt_tokens=None if body.truncate == "NONE" else body.max_tokens if fits else -1,
        truncation_side="left" if body.truncate == "START" else "right",
        request_id=body.request_id,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )
    try:
        run = await PoolingRun.start(service, request, request.vector_params("embed"), "embd-")
    except RequestError as error:
        error.param = {"input": "texts", "dimensions": "output_dimension"}.get(
            error.param or "", error.param
        )
        raise
    longest = max(len(each.prompt_token_ids) for each in run.requests)
    if longest > (body.max_tokens or longest):
        raise RequestError(
            f"A text has {longest} tokens, over max_tokens {body.max_tokens}. Set truncate to END.",
            "max_tokens",
        )
    kinds = dict.fromkeys(body.embedding_types or ["float"])
    vectors = await run.arrays(sum(_BYTES_PER_NUMBER[kind] for kind in kinds))
    billed = {"input_tokens": usage_of(run.requests)["prompt_tokens"], "image_tokens": 0}

    def reply() -> Response:
        return json_reply(
            {
                "id": run.header["id"],
                "response_type": "embeddings_by_type",
                "embeddings": {kind: [_spell(each, kind) for each in vectors] for kind in kinds},
                "texts": body.texts or [],
                "meta": {"api_version": {"version": "2"}, "billed_units": billed},
            }
        )

    return await service.in_thread(reply)


def _check_input_type(service: Service, input_type: str | None) -> None:
    pooler = service.engine.pooler
    known = [*_INPUT_TYPES, "query", "document", *(pooler.spec.inputs.prompts if pooler else ())]
    if input_type is not None and input_type not in known:
        listed = ", ".join(dict.fromkeys(known))
        raise RequestError(
            f"Unsupported input_type {input_type[:100]!r}. Use one of {listed}.", "input_type"
        )


def _spell(vector: Floats, kind: str) -> Any:
    """The binary kinds hold each number's sign, eight to a byte."""
    import numpy as np  # generation does not need it

    if kind == "float":
        return vector.tolist()
    if kind == "base64":
        return base64.b64encode(pack(vector)).decode()
    return (np.packbits(vector >= 0).astype(int) - (128 if kind == "binary" else 0)).tolist()


ROUTES = [Endpoint("POST", "/v2/embed", embed, "Cohere's embeddings", (CohereEmbedRequest,))]
