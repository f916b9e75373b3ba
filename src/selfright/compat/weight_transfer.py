"""The trainer's side of vLLM's weight transfer, for an engine in the trainer's own process."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from selfright.api.training import TrainingMethods


@dataclass(frozen=True)
class ParamMeta:
    name: str
    dtype: Any
    shape: tuple[int, ...]


class WeightSource:
    """A trainer's subclass yields each whole tensor, under the name that a checkpoint gives it."""

    def iter_full(self) -> Iterator[tuple[str, Any]]:
        raise NotImplementedError(f"{type(self).__name__} must define iter_full().")


@dataclass(frozen=True)
class InprocTrainerInitInfo:
    rank: int  # each rank of a trainer updates its own engine


@dataclass(frozen=True)
class LLMWeightSyncClient:
    llm: TrainingMethods


@dataclass(frozen=True)
class InprocTrainerWeightTransferEngine:
    client: LLMWeightSyncClient
    source: WeightSource

    @classmethod
    def trainer_init(
        cls, init_info: InprocTrainerInitInfo, *, client: LLMWeightSyncClient, source: WeightSource
    ) -> InprocTrainerWeightTransferEngine:
        return cls(client, source)

    def send_weights(self) -> None:
        llm = self.client.llm
        llm.start_weight_update()
        llm.update_weights({"update_info": {"weights": self.source.iter_full()}})
        llm.finish_weight_update()
