"""What is asked of the model for each row, and the columns that its reply becomes."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from selfright.batch.tables.prompt import Prompt
from selfright.batch.tables.schema_columns import field_kinds, kind_of
from selfright.batch.tables.table import Float32, Kind
from selfright.protocol.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from selfright.server.service import Service

DEFAULT_MAX_TOKENS = 2048  # a small model that repeats itself would otherwise fill the context


class Reply(msgspec.Struct, omit_defaults=True):
    """A row's `response` in the progress file."""

    text: str  # or an embedding's float32 values in base64
    tokens: int = 0
    is_cut: bool = False


class Task(Protocol):
    needed: list[str]  # the input's columns, as the command named them
    columns: dict[str, Kind]

    async def check(self, service: Service) -> None:
        """Raises what every row would."""

    async def ask(self, service: Service, cells: Mapping[str, str], seed: int) -> Reply: ...

    def values(self, reply: Reply) -> Sequence[Any]:
        """One for each column. Raises RequestError if the reply cannot be used."""

    def still_holds(self, reply: Reply) -> bool:
        """Whether the options that may change between runs would give this reply too."""


class Generate:
    def __init__(
        self,
        prompt: Prompt,
        system: str | None,
        choices: Sequence[str] | None,
        schema: dict[str, Any] | None,
        temperature: float,
        max_tokens: int | None,
        request: Mapping[str, Any],
    ) -> None:
        self.needed, self._prompt = prompt.columns, prompt
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._max_tokens = max_tokens or DEFAULT_MAX_TOKENS
        self._has_choices, self._has_schema = bool(choices), schema is not None
        # Only text that the user chose to cut short is a result when it is cut.
        self._may_be_cut = max_tokens is not None and not choices and schema is None
        self._fields = field_kinds(schema) if schema else None
        self.columns = self._fields or {
            "result": str if schema is None else kind_of(schema, schema)
        }
        own: dict[str, Any] = {"temperature": temperature, "max_tokens": self._max_tokens}
        if choices:
            own["structured_outputs"] = {"choice": list(choices)}
        elif schema is not None:
            closed = {"type": "object", "additionalProperties": False} if self._fields else {}
            own["structured_outputs"] = {"json": schema | closed}  # another field has no column
        lost = ("max_completion_tokens", "n", "tools", "logprobs", "prompt_logprobs", "echo")
        self._body = _with_request(own, request, "messages", "return_token_ids", *lost)

    async def check(self, service: Service) -> None:
        from selfright.server.generation import prepare_chat

        body = self._request(dict.fromkeys(self.needed, "x"), 0)
        await service.in_thread(prepare_chat, service, body, "check")

    async def ask(self, service: Service, cells: Mapping[str, str], seed: int) -> Reply:
        from selfright.server.generation import start_chat

        generation = await start_chat(service, self._request(cells, seed), f"map-{seed:x}")
        [choice] = await generation.collect()
        return Reply(choice.content, len(choice.token_ids), choice.finish_reason == "length")

    def values(self, reply: Reply) -> Sequence[Any]:
        if reply.is_cut and not (self._may_be_cut and reply.tokens == self._max_tokens):
            limit = "--max-tokens" if reply.tokens == self._max_tokens else "the context's end"
            raise RequestError(f"The reply was cut off after {reply.tokens} tokens, by {limit}.")
        if not self._has_schema:
            return [reply.text if self._has_choices else reply.text.strip()]
        try:
            value = msgspec.json.decode(reply.text)
            values = [value.get(name) for name in self._fields] if self._fields else [value]
            kinds = zip(values, self.columns.values(), strict=True)
            return [None if each is None else msgspec.convert(each, kind) for each, kind in kinds]
        except msgspec.DecodeError as error:
            raise RequestError(f"The reply does not fit its columns: {error}.") from None

    def still_holds(self, reply: Reply) -> bool:
        if reply.is_cut:
            return self._may_be_cut and reply.tokens == self._max_tokens
        return reply.tokens <= self._max_tokens

    def _request(self, cells: Mapping[str, str], seed: int) -> Any:
        from selfright.server.bodies import ChatCompletionRequest
        from selfright.server.http.fields import to_body

        messages = [*self._opening, {"role": "user", "content": self._prompt.fill(cells)}]
        return to_body({"seed": seed, **self._body, "messages": messages}, (ChatCompletionRequest,))


class _Vector(msgspec.Struct):
    embedding: str


class _Vectors(msgspec.Struct):
    data: tuple[_Vector]


class Embed:
    def __init__(self, column: str, truncate: bool, request: Mapping[str, Any]) -> None:
        self.needed = [column]
        self.columns: dict[str, Kind] = {"embedding": list[Float32]}
        own = {"encoding_format": "base64", "embed_dtype": "float32", "endianness": "little"}
        cut = {"truncate_prompt_tokens": -1} if truncate else {}
        self._body = _with_request({**own, **cut}, request, "input", "messages")

    async def check(self, service: Service) -> None:
        await self.ask(service, {self.needed[0]: "x"}, 0)

    async def ask(self, service: Service, cells: Mapping[str, str], seed: int) -> Reply:
        from selfright.server.batches.entries import call_without_client
        from selfright.server.http.fields import to_body
        from selfright.server.pooling.embeddings import EmbeddingRequest, embed

        body = to_body({**self._body, "input": cells[self.needed[0]]}, (EmbeddingRequest,))
        try:
            response = await embed(call_without_client(service), body)
        except RequestError as error:
            if error.code != "context_length_exceeded":
                raise
            raise RequestError(
                f"The text is longer than the model's {service.engine.max_model_len} tokens. To "
                "embed as much as fits, pass --truncate."
            ) from None
        return Reply(msgspec.json.decode(response.body, type=_Vectors).data[0].embedding)

    def values(self, reply: Reply) -> Sequence[Any]:
        import numpy as np

        return [np.frombuffer(base64.b64decode(reply.text), "<f4").tolist()]

    def still_holds(self, reply: Reply) -> bool:
        return True


def _with_request(own: dict[str, Any], request: Mapping[str, Any], *lost: str) -> dict[str, Any]:
    for name in request:
        if name in (*own, *lost, "stream"):
            raise ConfigError(
                f"--request cannot set {name}: it has a flag of its own, or no place in a table."
            )
    return {**request, **own}
