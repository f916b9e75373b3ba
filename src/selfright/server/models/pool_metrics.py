"""A pool's /metrics: each model's own series, and its state."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from selfright.server.models.interface import State
from selfright.server.models.pooled import PooledModel


class _Merged(Collector):
    """The format allows each family once, however many models have it."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            if (first := self._by_name.setdefault(family.name, family)) is not family:
                first.samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()


def render(models: Sequence[PooledModel], budget: int) -> bytes:
    name = ["model_name"]
    states = GaugeMetricFamily(
        "selfright:model_state", "1 for the state that a model is in.", labels=[*name, "state"]
    )
    reserved = GaugeMetricFamily(
        "selfright:model_reserved_bytes", "Memory that is set aside for it now.", labels=name
    )
    waiting = GaugeMetricFamily(
        "selfright:model_requests_waiting", "Requests waiting for it to load.", labels=name
    )
    loads = CounterMetricFamily("selfright:model_loads", "Times that it was loaded.", labels=name)
    whole = GaugeMetricFamily("selfright:models_memory_bytes", "What all of them share.", budget)
    families: list[Metric] = [states, reserved, waiting, loads, whole]
    for model in models:
        for state in get_args(State):
            states.add_metric([model.name, state], state == model.state)
        reserved.add_metric([model.name], model.reserved)
        waiting.add_metric([model.name], len(model.waiting))
        loads.add_metric([model.name], model.loads)
        families += model.metrics.collect() if model.metrics else ()
    return generate_latest(_Merged(families))
