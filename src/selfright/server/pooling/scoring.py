"""Routes that say how well documents answer a query: /score and /rerank."""

from __future__ import annotations

from typing import Annotated, ClassVar

from msgspec import Meta
from starlette.responses import Response

from selfright.protocol.errors import RequestError
from selfright.server.bodies import Object
from selfright.server.http.fields import Body
from selfright.server.http.replies import json_reply
from selfright.server.openai.chunks import reply_header
from selfright.server.pooling.embeddings import PoolingBody, usage_of
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service, check_count, new_id, prompt_field

Texts = str | list[str]


class ScoringBody(PoolingBody, kw_only=True):
    # Each text keeps its first so many tokens; 0 keeps all.
    max_tokens_per_query: int | None = None
    max_tokens_per_doc: int | None = None

    REFUSED: ClassVar[dict[str, str]] = PoolingBody.REFUSED | {
        "chat_template_kwargs": "a pair's template takes the variables in the model's own files",
    }


class ScoreRequest(ScoringBody, kw_only=True):
    """Takes queries and documents, under one of their names each."""

    queries: Texts | None = None
    text_1: Texts | None = None
    data_1: Texts | None = None
    documents: Texts | None = None
    text_2: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def texts(self, *names: str) -> list[str]:
        given: list[Texts] = [getattr(self, n) for n in names if getattr(self, n) is not None]
        if len(given) != 1:
            raise RequestError(f"Give exactly one of {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else given[0]


class Document(Body):
    text: str

    REFUSED: ClassVar[dict[str, str]] = dict.fromkeys(
        ("title", "content", "image"), "only text is scored, so put all of the document there"
    )


class RerankRequest(ScoringBody, kw_only=True):
    query: str
    documents: str | list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0 keeps all
    return_documents: bool | None = None

    REFUSED: ClassVar[dict[str, str]] = ScoringBody.REFUSED | {
        "rank_fields": "only a document's text is scored"
    }
    SYNONYMS: ClassVar[dict[str, str]] = {"top_k": "top_n"}


async def score(call: Call, body: ScoreRequest) -> Response:
    header = reply_header(
        new_id("score-", body.request_id), "list", call.service.model_name(body.model)
    )
    queries = body.texts("queries", "text_1", "data_1")
    documents = body.texts("documents", "text_2", "data_2", "items")
    scores, usage = await _scores(call.service, body, header["id"], queries, documents)
    data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
    return json_reply({**header, "data": data, "usage": usage})


async def rerank(call: Call, body: RerankRequest) -> Response:
    header = {
        "id": new_id("rerank-", body.request_id),
        "model": call.service.model_name(body.model),
    }
    listed = [body.documents] if isinstance(body.documents, str) else body.documents
    documents = [given if isinstance(given, str) else given.text for given in listed]
    scores, usage = await _scores(call.service, body, header["id"], [body.query], documents)
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results = [
        {"index": index, "relevance_score": scores[index]}
        | (
            {}
            if body.return_documents is False
            else {"document": {"text": documents[index], "multi_modal": None}}
        )
        for index in best_first[: body.top_n or None]
    ]
    return json_reply({**header, "results": results, "usage": usage})


async def _scores(
    service: Service, body: ScoringBody, reply_id: str, queries: list[str], documents: list[str]
) -> tuple[list[float], Object]:
    from selfright.api.scoring import Scoring  # it needs numpy, which generation does not

    limit = service.options.max_prompts
    check_count("documents", len(documents), limit, "--max-prompts", "documents")
    limits = (body.max_tokens_per_query or 0, body.max_tokens_per_doc or 0)
    with prompt_field("documents"):
        scoring = await service.in_thread(Scoring, service.engine, queries, documents, *limits)
        prompts, params = scoring.prompts, body.params(scoring.task)
        special = body.add_special_tokens is not False
        requests = await service.in_thread(
            service.prepare, prompts, params, reply_id, body, special, scoring.place
        )
    stream = service.submit(requests)
    try:
        outputs = {index: output async for index, output in stream}
    finally:
        stream.abort()
    scored = await service.in_thread(scoring.scores, [outputs[i] for i in range(len(prompts))])
    return [output.outputs.score for output in scored], usage_of(requests)


ROUTES = [
    *(
        Endpoint("POST", path, score, "A score for each query and document", (ScoreRequest,))
        for path in ("/score", "/v1/score")
    ),
    *(
        Endpoint("POST", path, rerank, "The documents, best first", (RerankRequest,))
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    ),
]
