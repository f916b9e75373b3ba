"""Routes that give numbers for each input: /v1/embeddings, /classify and /pooling."""

from __future__ import annotations

import base64
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from heapq import nlargest
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from starlette.responses import Response

from selfright.frontend.requests.pooling_inputs import purpose_of
from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.outputs import PoolingOutput, PoolingRequestOutput
from selfright.pooling_params import LateChunkingParams, PoolingParams, PoolingTask
from selfright.protocol.errors import RequestError, RequestFailedError
from selfright.server.bodies import (
    CacheSalt,
    ChatCompletionRequest,
    Message,
    Object,
    Priority,
    RequestId,
)
from selfright.server.generation import format_chat
from selfright.server.http.fields import Body, note_once
from selfright.server.http.replies import check_reply_size, collect, json_reply
from selfright.server.openai.chunks import reply_header
from selfright.server.pooling.packing import Endianness, NumberType, pack
from selfright.server.prompts import read_prompts
from selfright.server.routing import Call, Endpoint
from selfright.server.service import Service, at_index, check_count, new_id, prompt_field

if TYPE_CHECKING:
    from selfright.frontend.requests.request import Request
    from selfright.ops.matrices import Floats

_SAMPLED = 16  # of a request's lists of ids
_EXTRAS = ("late_chunking", "offsets", "entities")
_FOREIGN_IDS = (
    "LangChain's OpenAIEmbeddings sends another tokenizer's ids unless it is given "
    "check_embedding_ctx_length=False."
)

Pooled = PoolingRequestOutput[PoolingOutput]


class PoolingBody(Body, kw_only=True):
    """What every pooling request has."""

    model: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # an older name for use_activation
    prompt_name: str | None = None
    input_type: str | None = None
    request_id: RequestId | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority | None = None

    REFUSED: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("activation", "softmax"), "use use_activation"),
        "task": "to embed a query or a document, use input_type or prompt_name",
        **dict.fromkeys(("output_dimension", "output_dimensionality"), "use dimensions"),
        **dict.fromkeys(("output_dtype", "embedding_types"), "use encoding_format and embed_dtype"),
        "late_chunking": "use late_chunking_params",
        **dict.fromkeys(
            ("max_tokens_per_doc", "max_tokens_per_query"), "use truncate_prompt_tokens"
        ),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), "pooling takes only text"),
        "padding": "an input is read at its own length",
        "data": "there are no input processors, so send input or messages",
        "late_chunking_params": "use /v1/embeddings or /pooling",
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
            truncation_side=self.truncation_side,
        )


class ClassifyRequest(PoolingBody, kw_only=True):
    """Takes either `input` or `messages`."""

    # Either may hold a conversation, or a list of them.
    input: str | list[int | str | Message | list[int | Message]] | None = None
    messages: list[Message | list[Message]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None


class LateChunking(Body, kw_only=True):
    chunk_size: int


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    dimensions: int | None = None
    late_chunking_params: LateChunking | None = None
    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] | None = None
    embed_dtype: NumberType | None = None
    endianness: Endianness | None = None

    def vector_params(self, task: PoolingTask | None) -> PoolingParams:
        params = self.params(task, self.dimensions)
        if self.late_chunking_params:
            params.late_chunking_params = LateChunkingParams(self.late_chunking_params.chunk_size)
        return params

    def spell(self, numbers: Floats) -> Any:
        if self.encoding_format != "base64":
            return numbers.tolist()
        return base64.b64encode(self.pack(numbers)).decode()

    def pack(self, numbers: Floats) -> bytes:
        return pack(numbers, self.embed_dtype or "float32", self.endianness or "native")


class PoolingRequest(EmbeddingRequest, kw_only=True):
    """Takes either `input` or `messages`."""

    task: PoolingTask | Literal["plugin"] | None = None


async def embed(call: Call, body: EmbeddingRequest) -> Response:
    by_token = body.late_chunking_params or call.service.engine.config.pooling_task == "token_embed"
    if by_token and body.encoding_format not in (None, "float"):
        raise RequestError(
            "encoding_format must be float where an input has many vectors: clients would read "
            "their bytes as one.",
            "encoding_format",
        )
    params = body.vector_params("token_embed" if by_token else "embed")
    return await _vectors(call.service, body, params, "embd-", "embedding", "embedding")


async def pool(call: Call, body: PoolingRequest) -> Response:
    if body.task == "plugin":
        raise RequestError("The task plugin is not supported: there are no such plugins.", "task")
    params = body.vector_params(body.task)
    return await _vectors(call.service, body, params, "pooling-", "pooling", "data")


async def classify(call: Call, body: ClassifyRequest) -> Response:
    labels = call.service.engine.model_config.get("id2label") or {}

    def entry(output: Pooled) -> Object:
        numbers = output.outputs.data
        label = labels.get(str(numbers.argmax()))
        return {"label": label, "probs": numbers.tolist(), "num_classes": len(numbers)}

    run = await PoolingRun.start(call.service, body, body.params("classify"), "classify-")
    return await run.listing(entry)


async def _vectors(
    service: Service,
    body: EmbeddingRequest,
    params: PoolingParams,
    id_prefix: str,
    kind: str,
    key: str,
) -> Response:
    def entry(output: Pooled) -> Object:
        extras = {name: value for name in _EXTRAS if (value := getattr(output, name)) is not None}
        return {"object": kind, key: body.spell(output.outputs.data), **extras}

    run = await PoolingRun.start(service, body, params, id_prefix)
    if body.encoding_format not in ("bytes", "bytes_only"):
        return await run.listing(entry)
    arrays = await run.arrays()
    parts, items, size = [body.pack(array) for array in arrays], [], 0
    for index, (array, part) in enumerate(zip(arrays, parts, strict=True)):
        kinds = {
            "embed_dtype": body.embed_dtype or "float32",
            "endianness": body.endianness or "native",
        }
        items.append(
            {"index": index, **kinds, "start": size, "end": size + len(part), "shape": array.shape}
        )
        size += len(part)
    metadata = json.dumps({**run.header, "data": items, "usage": usage_of(run.requests)})
    headers = {"metadata": metadata} if body.encoding_format == "bytes" else None
    return Response(b"".join(parts), headers=headers, media_type="application/octet-stream")


class PoolingRun:
    """A body's inputs, prepared. Either `listing` or `arrays` runs them."""

    def __init__(self, service: Service, header: Object, requests: Sequence[Request]) -> None:
        self._service = service
        self.header = header
        self.requests = requests

    @classmethod
    async def start(
        cls, service: Service, body: ClassifyRequest, params: PoolingParams, id_prefix: str
    ) -> PoolingRun:
        model = service.model_name(body.model)
        header = reply_header(new_id(id_prefix, body.request_id), "list", model)
        return cls(
            service, header, await service.in_thread(_prepare, service, body, params, header["id"])
        )

    async def listing(self, entry: Callable[[Pooled], Object]) -> Response:
        async with aclosing(self._outputs()) as outputs:
            entries = ({"index": index, **entry(output)} async for index, output in outputs)
            data = await collect(entries, self._service.options.max_reply_bytes)
        return json_reply({**self.header, "data": data, "usage": usage_of(self.requests)})

    async def arrays(self, bytes_per_number: int = 4) -> list[Floats]:
        """`bytes_per_number` is what one will take in the reply."""
        found, size = {}, 0
        async with aclosing(self._outputs()) as outputs:
            async for index, output in outputs:
                found[index] = output.outputs.data
                size += found[index].size * bytes_per_number
                check_reply_size(size, self._service.options.max_reply_bytes)
        return [found[index] for index in sorted(found)]

    async def _outputs(self) -> AsyncGenerator[tuple[int, Pooled], None]:
        stream = self._service.submit(self.requests)
        try:
            async for output in stream:
                yield output
        except RequestFailedError as error:
            failed = next((i for i, r in enumerate(self.requests) if r.error is error), None)
            raise error if failed is None else at_index(error, failed, len(self.requests)) from None
        finally:
            stream.abort()


def usage_of(requests: Sequence[Request]) -> Object:
    tokens = sum(len(request.prompt_token_ids) for request in requests)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _prepare(
    service: Service, body: ClassifyRequest, params: PoolingParams, reply_id: str
) -> Sequence[Request]:
    if (body.input is None) == (body.messages is None):
        raise RequestError("Give either input or messages.", "input")
    given: Any = body.messages if body.input is None else body.input
    if body.input is None or _is_conversation(given) or (given and _is_conversation(given[0])):
        each = given if given and all(map(_is_conversation, given)) else [given]
        check_count(
            "messages", len(each), service.options.max_prompts, "--max-prompts", "conversations"
        )
        rendered = [{"prompt": _conversation(service, body, one), "rendered": True} for one in each]
        with prompt_field("messages"):
            return service.prepare(rendered, params, reply_id, body, bool(body.add_special_tokens))
    prompts = read_prompts(given, "input", service.options.max_prompts)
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


def _is_conversation(given: Any) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], dict)


def _check_own_ids(service: Service, prompts: Sequence[Any]) -> None:
    """Another tokenizer's ids are often in range, but are not what ours makes of any text."""
    encoder = service.engine.pooler and service.engine.pooler.encoder
    lists = [prompt["prompt_token_ids"] for prompt in prompts]
    if encoder and encoder.boundary:
        token, at = encoder.boundary
        for index, ids in enumerate(lists):
            if ids[at] != token:
                spelled = f"{token} ({service.tokenizer.token_text(token).strip()})"
                how = f"do not {'end' if at else 'start'} with {spelled}, as this model's do"
                raise at_index(_not_own(how), index, len(lists))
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
    if not all(isinstance(message, dict) for message in messages):
        raise RequestError("Give one list of messages, or a list of such lists.", "messages")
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
