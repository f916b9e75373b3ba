"""The mixture-of-experts block."""

from __future__ import annotations

import copy
from typing import Protocol

from selfright.models.blocks import FeedForward, GatedMLP
from selfright.models.settings import Settings
from selfright.models.shard import Shard
from selfright.models.source import Scope
from selfright.ops import Activation, Expert, Ops, Router, Tensor
from selfright.ops.matrices import Linear


class SharedExpert(FeedForward, Protocol):
    def share(self, shard: Shard) -> SharedExpert: ...


class MixtureOfExperts:
    """`shared` is an expert that every token goes through, beside the ones that it is routed to."""

    def __init__(
        self,
        scope: Scope,
        settings: Settings,
        count: int,
        router: Router,
        activation: Activation,
        shared: SharedExpert | None = None,
    ) -> None:
        eligible = count // router.groups * router.top_groups
        if router.top_k > eligible:
            raise settings.error("num_experts_per_tok", f"only {eligible} experts can be chosen")
        hidden, inner = settings.size("hidden_size"), settings.size("moe_intermediate_size")
        # A rounding error here would swap whole experts.
        self.scores = Linear((scope / "gate.weight").matrix(count, hidden, min_bits=None))
        self.experts: list[Expert | None] = [
            *_load_experts(scope / "experts", count, hidden, inner, activation)
        ]
        self.router = router
        self.activation = activation
        self.shared = shared

    def __call__(self, ops: Ops, x: Tensor, residual: Tensor | None) -> Tensor:
        y = ops.experts(x, ops.linear(x, self.scores), self.router, self.experts, self.activation)
        if self.shared is not None:
            residual = self.shared(ops, x, residual)
        return y if residual is None else ops.add(y, residual)

    def share(self, shard: Shard) -> MixtureOfExperts:
        """Every rank routes every token, from the same input, so all choose the same experts."""
        part = copy.copy(self)
        if shard.expert_parallel:
            held = shard.part(len(self.experts), "experts")
            part.experts = [each if at in held else None for at, each in enumerate(self.experts)]
        else:
            part.experts = [each and self._share_of(each, shard) for each in self.experts]
        part.shared = None if self.shared is None else self.shared.share(shard)
        return part

    def _share_of(self, expert: Expert, shard: Shard) -> Expert:
        mlp = GatedMLP(Linear(expert.gate), Linear(expert.up), Linear(expert.down), self.activation)
        return _as_expert(mlp.share(shard))


def _as_expert(mlp: GatedMLP) -> Expert:
    return Expert(mlp.gate.matrix, mlp.up.matrix, mlp.down.matrix)


def _load_experts(
    scope: Scope, count: int, hidden: int, inner: int, activation: Activation
) -> list[Expert]:
    if not (scope / "gate_up_proj").exists():
        mlps = [GatedMLP.load(scope / index, hidden, inner, activation) for index in range(count)]
        return [_as_expert(mlp) for mlp in mlps]
    # Stacked, as [experts, 2 * inner, hidden] and [experts, hidden, inner].
    gate_up = (scope / "gate_up_proj").matrix(count * 2 * inner, hidden)
    down = (scope / "down_proj").matrix(count * hidden, inner)
    return [
        Expert(
            gate_up.slice(2 * index * inner, (2 * index + 1) * inner),
            gate_up.slice((2 * index + 1) * inner, (2 * index + 2) * inner),
            down.slice(index * hidden, (index + 1) * hidden),
        )
        for index in range(count)
    ]
