"""How well documents answer queries, by a cross-encoder or by how alike their embeddings are."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from selfright.frontend.requests.prompts import need_tokenizer
from selfright.outputs import PoolingOutput, PoolingRequestOutput, ScoringOutput
from selfright.pooling_params import PoolingTask
from selfright.protocol import checks
from selfright.protocol.errors import RequestError

if TYPE_CHECKING:
    from selfright.frontend.engine import Engine

_SIMILARITIES: dict[str, Callable[[Any, Any], Any]] = {
    "cosine": lambda a, b: a @ b / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-24),
    "dot": lambda a, b: a @ b,
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


def _late_interaction(query: Any, document: Any) -> Any:
    """Each of the query's tokens scores its best match in the document."""
    return (query @ document.T).max(axis=1).sum()


class Scoring:
    """Pool `prompts` with `task`, and give the outputs, in that order, to `scores`.

    One query goes with every document; several go with as many documents, pair by pair.
    A limit on tokens keeps each text's first ones, and 0 keeps all. It blocks while it cuts them.
    """

    def __init__(
        self,
        engine: Engine,
        queries: Sequence[Any],
        documents: Sequence[Any],
        max_tokens_per_query: int = 0,
        max_tokens_per_doc: int = 0,
    ) -> None:
        if not queries or not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                "Scoring takes one query and some documents, or as many of each; got "
                f"{len(queries)} queries and {len(documents)} documents."
            )
        pooler, tasks = engine.pooler, engine.pooling_tasks
        if pooler is None or ("score" not in tasks and "embed" not in tasks):
            raise RequestError(
                "This model cannot score. That takes a cross-encoder with one label, or an "
                "embedding model (--runner pooling makes one of a model that generates)."
            )
        queries = _cut(engine, queries, max_tokens_per_query, "max_tokens_per_query")
        documents = _cut(engine, documents, max_tokens_per_doc, "max_tokens_per_doc")
        self._queries = len(queries)
        self.task: PoolingTask = "score" if "score" in tasks else "embed"
        self._similarity = _SIMILARITIES[pooler.spec.similarity]
        if pooler.default_task == "token_embed":
            self.task, self._similarity = "token_embed", _late_interaction
        self.prompts = [_scored_as("query", text) for text in queries]
        self.prompts += [_scored_as("document", text) for text in documents]
        if self.task == "score":
            if not all(isinstance(text, str) for text in (*queries, *documents)):
                raise RequestError("A cross-encoder's queries and documents must be strings.")
            self.prompts = [
                {"prompt": queries[index % len(queries)], "text_pair": document}
                for index, document in enumerate(documents)
            ]

    def place(self, index: int) -> str:
        """Where prompts[index] came from."""
        if self.task != "score":
            index -= self._queries
        return f"document {index}" if index >= 0 else f"query {index + self._queries}"

    def scores(
        self, outputs: Sequence[PoolingRequestOutput[PoolingOutput]]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        if self.task == "score":
            return [o.with_outputs(ScoringOutput(float(o.outputs.data[0]))) for o in outputs]
        scored = []
        for index, document in enumerate(outputs[self._queries :]):
            query = outputs[index % self._queries]
            a, b = (output.outputs.data.astype(np.float64) for output in (query, document))
            both = document.with_outputs(ScoringOutput(float(self._similarity(a, b))))
            both.prompt_token_ids = query.prompt_token_ids + document.prompt_token_ids
            scored.append(both)
        return scored


def _cut(engine: Engine, texts: Sequence[Any], tokens: int, name: str) -> Sequence[Any]:
    if not checks.is_integer(tokens) or tokens < 0:
        raise checks.invalid(name, "a non-negative integer", tokens)
    if not tokens:
        return texts
    tokenizer = need_tokenizer(engine.tokenizer, name)
    # A text that the limit leaves longer than this is refused or cut again anyway.
    kept = min(tokens, 8 * engine.max_model_len)
    return [tokenizer.cut_text(text, kept, param="prompt") for text in texts]


def _scored_as(role: str, prompt: Any) -> Any:
    parts = {"prompt": prompt} if isinstance(prompt, str) else prompt
    return {**parts, "scored_as": role} if isinstance(parts, Mapping) else prompt
