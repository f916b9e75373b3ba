"""How well documents answer queries, by a cross-encoder or by the cosine of their embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from selfright.errors import RequestError
from selfright.outputs import PoolingOutput, PoolingRequestOutput, ScoringOutput
from selfright.pooling_params import PoolingTask


class Scoring:
    """Pool `prompts` with `task`, and give the outputs, in that order, to `scores`.

    One query goes with every document; several go with as many documents, pair by pair.
    """

    def __init__(
        self, tasks: Sequence[str], queries: Sequence[Any], documents: Sequence[Any]
    ) -> None:
        if not queries or not documents or len(queries) not in (1, len(documents)):
            raise RequestError(
                "Scoring takes one query and some documents, or as many of each; got "
                f"{len(queries)} queries and {len(documents)} documents."
            )
        if "score" not in tasks and "embed" not in tasks:
            raise RequestError(
                "This model cannot score. That takes a cross-encoder with one label, or an "
                "embedding model (--runner pooling makes one of a model that generates)."
            )
        self._queries = len(queries)
        self.task: PoolingTask = "score" if "score" in tasks else "embed"
        self.prompts = [*queries, *documents]
        if self.task == "score":
            if not all(isinstance(text, str) for text in self.prompts):
                raise RequestError("A cross-encoder's queries and documents must be strings.")
            self.prompts = [
                {"prompt": queries[index % len(queries)], "text_pair": document}
                for index, document in enumerate(documents)
            ]

    def scores(
        self, outputs: Sequence[PoolingRequestOutput[PoolingOutput]]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        if self.task == "score":
            return [o.with_outputs(ScoringOutput(float(o.outputs.data[0]))) for o in outputs]
        scored = []
        for index, document in enumerate(outputs[self._queries :]):
            query = outputs[index % self._queries]
            a, b = (output.outputs.data.astype(np.float64) for output in (query, document))
            cosine = float(a @ b) / max(float(np.linalg.norm(a) * np.linalg.norm(b)), 1e-24)
            both = document.with_outputs(ScoringOutput(cosine))
            both.prompt_token_ids = query.prompt_token_ids + document.prompt_token_ids
            scored.append(both)
        return scored
