"""Routes that give numbers for each input: /v1/embeddings, /classify and /pooling."""

from __future__ import annotations

import base64
from collections.abc import Callable, Sequence
from heapq import nlargest
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from starlette.responses import Response

from selfright.frontend.requests.pooling_inputs import purpose_of
from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.pooling_params import PoolingParams, PoolingTask
from selfright.protocol.errors import RequestError
from selfright.server.bodies import (
    CacheSalt,
    ChatCompletionRequest,
    Message,
    Object,
    Priority,
    Prompts,
    RequestId,
)
from selfright.server.generation import format_chat
from selfright.server.http.fields import Body, note_once
from selfright.server.http.replies import collect, json_reply
from selfright.server.openai.chunks import reply_header
from selfright.server.prompts import read_prompts
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service, new_id, prompt_field

if TYPE_CHECKING:
    from selfright.frontend.requests.request import Request
    from selfright.ops.matrices import Floats

_SAMPLED = 16  # of a request's lists of ids
_FOREIGN_IDS = (
    "LangChain's OpenAIEmbeddings sends another tokenizer's ids unless it is given "
    "check_embedding_ctx_length=False."
)


class PoolingBody(Body, kw_only=True):
    """What every pooling request has."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # an older name for use_activation
    prompt_name: str | None = None
    input_type: str | None = None
    request_id: RequestId | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("activation", "softmax"), "use use_activation"),
        "mm_processor_kwargs": "pooling takes only text",
        "task": "to embed a query or a document, use input_type or prompt_name",
        **dict.fromkeys(("output_dimension", "output_dimensionality"), "use dimensions"),
        **dict.fromkeys(("output_dtype", "embedding_types"), "use encoding_format and embed_dtype"),
        "late_chunking": "each input is embedded alone",
        "max_tokens_per_doc": "use truncate_prompt_tokens",
        "truncation_side": "truncate_prompt_tokens cuts as the model's tokenizer does",
        **dict.fromkeys(
            ("instruction", "prompt"),
            "put it in the text, or pick one of the model's prompts with prompt_name",
        ),
    }

    def params(self, task: PoolingTask | None, dimensions: int | None = None) -> PoolingParams:
        return PoolingParams(
            task,
            dimensions,
            self.use_activation,
            self.truncate_prompt_tokens,
            normalize=self.normalize,
            prompt_name=self.prompt_name,
            input_type=self.input_type,
        )


class ClassifyRequest(PoolingBody, kw_only=True):
    """Takes either `input` or `messages`."""

    input: Prompts | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None
    endianness: Literal["native", "little", "big"] | None = None

    def spell(self, numbers: Floats) -> Any:
        if self.encoding_format != "base64":
            return numbers.tolist()
        kind = (">" if self.endianness == "big" else "<") + (
            "f2" if self.embed_dtype == "float16" else "f4"
        )
        return base64.b64encode(numbers.astype(kind).tobytes()).decode()


class PoolingRequest(EmbeddingRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    task: PoolingTask | None = None


async def embed(call: Call, body: EmbeddingRequest) -> Response:
    def entry(numbers: Floats) -> Object:
        return {"object": "embedding", "embedding": body.spell(numbers)}

    return await _listing(call.service, body, body.params("embed", body.dimensions), "embd-", entry)


async def pool(call: Call, body: PoolingRequest) -> Response:
    def entry(numbers: Floats) -> Object:
        return {"object": "pooling", "data": body.spell(numbers)}

    params = body.params(body.task, body.dimensions)
    return await _listing(call.service, body, params, "pool-", entry)


async def classify(call: Call, body: ClassifyRequest) -> Response:
    labels = call.service.engine.model_config.get("id2label") or {}

    def entry(numbers: Floats) -> Object:
        label = labels.get(str(numbers.argmax()))
        return {"label": label, "probs": numbers.tolist(), "num_classes": len(numbers)}

    return await _listing(call.service, body, body.params("classify"), "classify-", entry)


async def _listing(
    service: Service,
    body: ClassifyRequest,
    params: PoolingParams,
    id_prefix: str,
    entry: Callable[[Floats], Object],
) -> Response:
    header = reply_header(
        new_id(id_prefix, body.request_id), "list", service.model_name(body.model)
    )
    requests = await service.in_thread(_prepare, service, body, params, header["id"])
    outputs = service.submit(requests)
    try:
        entries = ({"index": i, **entry(output.outputs.data)} async for i, output in outputs)
        data = await collect(entries, service.options.max_reply_bytes)
    finally:
        outputs.abort()
    return json_reply({**header, "data": data, "usage": usage_of(requests)})


def usage_of(requests: Sequence[Request]) -> Object:
    tokens = sum(len(request.prompt_token_ids) for request in requests)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _prepare(
    service: Service, body: ClassifyRequest, params: PoolingParams, reply_id: str
) -> Sequence[Request]:
    if body.messages is not None and body.input is None:
        prompt = {"prompt": _conversation(service, body, body.messages), "rendered": True}
        with prompt_field("messages"):
            return service.prepare([prompt], params, reply_id, body, bool(body.add_special_tokens))
    if body.input is None or body.messages is not None:
        raise RequestError("Give either input or messages.", "input")
    prompts = read_prompts(body.input, "input", service.options.max_prompts)
    with_special = body.add_special_tokens is not False
    are_ids = bool(prompts[0].get("prompt_token_ids"))
    try:
        with prompt_field("input"):
            requests = service.prepare(prompts, params, reply_id, body, with_special)
    except RequestError as error:
        if are_ids and error.param == "input":
            raise RequestError(f"{error} {_FOREIGN_IDS}", error.param, error.code) from None
        raise
    if are_ids and with_special:
        _check_own_ids(service, prompts)
    return requests


def _check_own_ids(service: Service, prompts: Sequence[Any]) -> None:
    """Another tokenizer's ids are often in range, but are not what ours makes of any text."""
    encoder = service.engine.pooler and service.engine.pooler.encoder
    lists = [prompt["prompt_token_ids"] for prompt in prompts]
    if encoder and encoder.boundary:
        token, at = encoder.boundary
        if any(ids[at] != token for ids in lists):
            spelled = f"{token} ({service.tokenizer.token_text(token).strip()})"
            raise _not_own(f"do not {'end' if at else 'start'} with {spelled}, as this model's do")
    elif encoder and not all(map(encoder.could_have_made, nlargest(_SAMPLED, lists, key=len))):
        raise _not_own("this model's tokenizer would not make of any text")
    else:
        note_once(f"Token ids were given to be pooled: they must be this model's. {_FOREIGN_IDS}")


def _not_own(how: str) -> RequestError:
    return RequestError(
        f"input holds token ids that {how}. Send text, or set add_special_tokens to false to pool "
        f"them as they are. {_FOREIGN_IDS}",
        "input",
    )


def _conversation(service: Service, body: ClassifyRequest, messages: list[Object]) -> str:
    """The model's prompt leads it, as a system message."""
    pooler = service.engine.pooler
    inputs = pooler.spec.inputs if pooler else InputFormat()
    use, purpose = inputs.template, purpose_of(inputs, body.prompt_name, body.input_type)
    if purpose.prompt:
        messages = [{"role": "system", "content": purpose.prompt}, *messages]
    opens_reply = body.add_generation_prompt
    if opens_reply is None and not body.continue_final_message:
        opens_reply = use is not None and use.add_generation_prompt
    chat = ChatCompletionRequest(
        messages=messages,
        chat_template=body.chat_template,
        chat_template_kwargs={
            **(use.variables if use else {}),
            **(body.chat_template_kwargs or {}),
        },
        add_generation_prompt=bool(opens_reply),
        continue_final_message=bool(body.continue_final_message),
    )
    prompt = format_chat(service, chat, None).prompt
    if prompt.images:
        raise RequestError("messages hold an image, but pooling takes only text.", "messages")
    return prompt.text


ROUTES = [
    Endpoint("POST", "/v1/embeddings", embed, "A vector for each input", (EmbeddingRequest,)),
    Endpoint("POST", "/embeddings", embed, "A vector for each input", (EmbeddingRequest,)),
    Endpoint("POST", "/classify", classify, "A class for each input", (ClassifyRequest,)),
    Endpoint("POST", "/pooling", pool, "Any pooling task's numbers", (PoolingRequest,)),
]
