"""The longer formulas, on float64 tensors and for one sequence at a time."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from selfright.ops import Activation, Clamp, Router

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
}

_QUERIES_AT_ONCE = 128  # bounds the table of scores


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    distance_bias: torch.Tensor | None = None,
    reach: torch.Tensor | None = None,
    chunk_offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """q is [rows, heads, dim], for the last of the tokens in k and v [tokens, kv_heads, dim].

    `reach` has the counts of tokens that each row sees: after it, or before it and after it.
    `chunk_offsets` has each row's place in its chunk, before whose start it sees nothing.
    """
    tokens = torch.arange(len(k))
    # A mask hides a later token's score. Its weight of zero would not cancel a NaN in its values.
    k = k + (v * 0).sum(-1, keepdim=True)
    v = v.nan_to_num(0, 0, 0)
    results = []
    for queries, positions in zip(
        q.unflatten(1, (k.shape[1], -1)).split(_QUERIES_AT_ONCE),
        tokens[len(k) - len(q) :].split(_QUERIES_AT_ONCE),
        strict=True,
    ):
        scores = torch.einsum("rhgd,thd->hgrt", queries, k) * scale
        age = positions[:, None] - tokens
        if distance_bias is not None:
            table = distance_bias.view(*queries.shape[1:3], -1)
            radius = table.shape[-1] // 2
            scores += table[..., radius - age.clamp(-radius, radius)]
        if reach is not None:
            counts = reach[positions - (len(k) - len(q))].clamp(min=0)
            scores.masked_fill_(-age > counts[:, -1:], -torch.inf)
            if not causal:
                scores.masked_fill_(age > counts[:, :1], -torch.inf)
        elif causal:
            scores.masked_fill_(age < 0, -torch.inf)
        if window is not None:
            scores.masked_fill_(age >= window, -torch.inf)
        if chunk_offsets is not None:
            scores.masked_fill_(
                age > chunk_offsets[positions - (len(k) - len(q)), None], -torch.inf
            )
        if sinks is not None:
            last = sinks.view(k.shape[1], -1, 1, 1).expand(-1, -1, len(queries), 1)
            scores = torch.cat([scores, last], -1)
        results.append(torch.einsum("hgrt,thd->rhgd", scores.softmax(-1)[..., : len(v)], v))
    return torch.cat(results).flatten(1)


def best_tokens(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, count: int
) -> torch.Tensor:
    """One row's positions, ascending: q is [heads, dim], k [tokens, dim] and weights [heads]."""
    scores = weights @ F.relu(q @ k.T)
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def turn(heads: torch.Tensor, angles: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """heads is [rows, heads, dim], and angles [rows, cosines then sines]."""
    turned = angles.shape[1]
    cos, sin = angles[:, None].chunk(2, -1)
    if interleaved:
        first, second = slice(0, turned, 2), slice(1, turned, 2)
    else:
        first, second = slice(0, turned // 2), slice(turned // 2, turned)
    result = heads.clone()
    result[..., first] = heads[..., first] * cos - heads[..., second] * sin
    result[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return result


def clamped_swiglu(gate: torch.Tensor, up: torch.Tensor, clamp: Clamp) -> torch.Tensor:
    gate = gate.clamp(max=clamp.limit)
    return (up.clamp(-clamp.limit, clamp.limit) + 1) * (gate * torch.sigmoid(gate * clamp.alpha))


def unit_length(x: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def route(
    logits: torch.Tensor, router: Router, bias: torch.Tensor | float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's chosen experts and their weights, both [rows, top_k], best first."""

    def best(values: torch.Tensor, count: int) -> torch.Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[..., :count]

    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    merit = scores + bias
    if router.groups > 1:
        grouped = merit.unflatten(1, (router.groups, -1))
        group_merit = grouped.gather(-1, best(grouped, 2)).sum(-1)
        eligible = torch.zeros_like(group_merit, dtype=torch.bool)
        eligible.scatter_(1, best(group_merit, router.top_groups), True)
        merit = grouped.masked_fill(~eligible[..., None], -torch.inf).flatten(1)
    chosen = best(merit, router.top_k)
    weights = scores.gather(1, chosen)
    if router.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * router.scale
