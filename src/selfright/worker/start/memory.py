"""The arithmetic of what fits: from a model's needs and a memory limit to a context and a cache."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import astuple, dataclass
from typing import NamedTuple

from selfright.backends.interface import Footprint
from selfright.cache.tables import Tables
from selfright.ops.recording import Windows
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.system.host import Limit, format_bytes

_FRONT_END_BYTES = 250 << 20
_RANK_BYTES = 100 << 20  # a worker's own interpreter
_GPU_RANK_BYTES = 1536 << 20  # the CUDA context, graphs and communication buffers
# Cached prefixes keep their memory, so the default is where a busy server levels off.
_DEFAULT_CACHE_BYTES = 4 << 30
_DEFAULT_MOST_PAGES = 1 << 18  # a tiny model's pages would weigh less than their bookkeeping
_COMFORTABLE_STATES = 32
SHORTEST_CONTEXT = 256  # a server that fits only less than this is of no use


@dataclass(frozen=True)
class Needs:
    """Bytes, with a draft model's included. A page for each of the tables counts as one."""

    weight_bytes: int
    activation_bytes: int
    page_bytes: int
    state_bytes: int
    page_size: int  # tokens
    process_bytes: int = _FRONT_END_BYTES + _RANK_BYTES
    ranks: int = 1  # that these figures add up
    windows: Windows = (None,)
    whole_rows: int = 0
    expert_bytes: int = 0  # that can be left on disk
    encoder_rows: int = 0  # the most in an encoder's output, which each sequence holds too

    @property
    def scope(self) -> str:
        return f" in {self.ranks} ranks" if self.ranks > 1 else ""

    def pages(self, tokens: int) -> int:
        """That one sequence of this length needs."""
        tables = Tables(self.page_size, self.windows, self.whole_rows)
        return -(-tables.most_pages(tokens) // len(self.windows)) + tables.pages(self.encoder_rows)

    def longest(self, pages: int, context: int) -> int:
        """The most of `context` that one sequence can have, in that many pages."""
        return bisect_right(range(1, context + 1), pages, key=self.pages)

    def cache_bytes(self, tokens: int, states: int = 1) -> int:
        return self.pages(tokens) * self.page_bytes + states * self.state_bytes

    @property
    def fixed_bytes(self) -> int:
        return self.weight_bytes + self.activation_bytes + self.process_bytes

    def total(self, tokens: int) -> int:
        """The least that serves one sequence of this length."""
        return self.fixed_bytes + self.cache_bytes(tokens)


def needs_of(
    config: EngineConfig,
    leader: list[Footprint],
    followers: list[Footprint],
    slots: int,
    windows: Windows = (None,),
) -> Needs:
    """Of the `slots` ranks that share this host; a GPU holds one. `leader` may have two parts."""
    both = tuple(sum(sizes) for sizes in zip(*map(astuple, leader), strict=True))
    shards = [both, *map(astuple, followers)]
    ranks = 1 if config.backend == "cuda" else slots
    replicas, others = divmod(ranks, len(shards))
    # Where only part of a replica is here, it may be the largest part.
    weights, activations, page, state, experts = (
        replicas * sum(sizes) + others * max(sizes) for sizes in zip(*shards, strict=True)
    )
    process = (
        _GPU_RANK_BYTES if config.backend == "cuda" else _FRONT_END_BYTES + ranks * _RANK_BYTES
    )
    held = (weights, activations, page, state)
    return Needs(*held, config.block_size, process, ranks, windows, expert_bytes=experts)


def check_room(needs: Needs, context: int, limit: Limit) -> None:
    """For a context that is already settled."""
    if needs.total(context) > limit.value:
        cache = f"for a context of {context:,} tokens"
        raise ConfigError(
            f"{_breakdown(needs, needs.cache_bytes(context), cache, limit)}. "
            "To fit, run fewer replicas on this host, or raise the limit."
        )


class Fit(NamedTuple):
    context: int
    pages: int
    states: int


def fit(needs: Needs, config: EngineConfig, context: int, limit: Limit) -> Fit:
    """`context` may be shortened only if the user did not ask for it. Raises ConfigError."""
    shortest = context if config.max_model_len else min(context, SHORTEST_CONTEXT)
    room = int(limit.value * config.gpu_memory_utilization) - needs.fixed_bytes
    generous = max(
        needs.ranks * _DEFAULT_CACHE_BYTES, needs.cache_bytes(context, _COMFORTABLE_STATES)
    )
    # Nothing else wants a GPU's memory, so there the cache takes all the room.
    budget = room if config.backend == "cuda" else min(room, generous)

    if not needs.cache_bytes(context) and room >= 0:  # an encoder: its pages are only counted
        return Fit(context, config.max_num_seqs * (needs.pages(context) + 1), 0)
    if config.num_gpu_blocks_override is not None:
        pages = config.num_gpu_blocks_override
        states = _states(needs, config, min(budget // 2, room - pages * needs.page_bytes))
        flag = f"--num-gpu-blocks-override {pages}"
        asked = pages * needs.page_bytes + states * needs.state_bytes
    elif config.kv_cache_memory_bytes is not None:
        asked = config.kv_cache_memory_bytes * needs.ranks  # it is each rank's, as in vLLM
        pages, states = _divide(needs, config, asked, shortest)
        flag = f"--kv-cache-memory-bytes {config.kv_cache_memory_bytes} (or VLLM_CPU_KVCACHE_SPACE)"
    else:
        if room < needs.cache_bytes(shortest):
            raise ConfigError(_too_large(needs, config, limit, shortest, room))
        pages, states = _divide(needs, config, budget, context if budget >= generous else shortest)
        pages = min(pages, max(_DEFAULT_MOST_PAGES, needs.pages(context)))
        return Fit(needs.longest(pages, context), pages, states)

    # A size that the user names may use all of the limit, as in vLLM.
    tokens = needs.longest(pages, context)
    too_large = needs.fixed_bytes + asked > limit.value
    too_small = tokens < (config.max_model_len or 1)
    if (too_large or too_small) and needs.total(shortest) > limit.value:  # no other size would do
        raise ConfigError(_too_large(needs, config, limit, shortest, room, f"drop {flag} and "))
    if too_large:
        raise ConfigError(_cache_too_large(needs, limit, flag, asked))
    if too_small:
        each = -(-needs.cache_bytes(shortest) // needs.ranks)
        shorter = f"pass --max-model-len {tokens}, or " if tokens else ""
        raise ConfigError(
            f"The cache set by {flag} holds {tokens:,} tokens, but a context of {shortest:,} needs "
            f"{format_bytes(needs.cache_bytes(shortest))} ({needs.pages(shortest):,} blocks). "
            f"To fit, {shorter}pass --kv-cache-memory-bytes {each} in its place."
        )
    return Fit(tokens, pages, states)


def _states(needs: Needs, config: EngineConfig, budget: int) -> int:
    if not needs.state_bytes:
        return 0
    # A sequence's own slot, a snapshot or two of it, and a slot for each of one step's drafts.
    useful = 3 * config.max_num_seqs + _COMFORTABLE_STATES
    return max(1, min(useful, budget // needs.state_bytes))


def _divide(needs: Needs, config: EngineConfig, budget: int, tokens: int) -> tuple[int, int]:
    """Pages and states. States take up to half, but leave pages for `tokens` if they can."""
    states = _states(needs, config, min(budget // 2, budget - needs.cache_bytes(tokens, 0)))
    return max(budget - states * needs.state_bytes, 0) // max(needs.page_bytes, 1), states


def _breakdown(needs: Needs, cache: int, cache_label: str, limit: Limit) -> str:
    return (
        f"This model needs {format_bytes(needs.fixed_bytes + cache)} of memory{needs.scope}: "
        f"{format_bytes(needs.weight_bytes)} of weights, {format_bytes(cache)} of cache "
        f"{cache_label}, {format_bytes(needs.activation_bytes)} of activations and "
        f"{format_bytes(needs.process_bytes)} for the processes. "
        f"The limit is {format_bytes(limit.value)}, set by {limit.source}"
    )


def _cache_too_large(needs: Needs, limit: Limit, flag: str, asked: int) -> str:
    most = (limit.value - needs.fixed_bytes) // needs.ranks
    return (
        f"{_breakdown(needs, asked, f'for {flag}', limit)}. To fit, leave that setting out, or "
        f"pass --kv-cache-memory-bytes {most} or less in its place."
    )


def _too_large(
    needs: Needs, config: EngineConfig, limit: Limit, tokens: int, room: int, first: str = ""
) -> str:
    share, cache = config.gpu_memory_utilization, needs.cache_bytes(tokens)
    remedies = []
    fitting = needs.longest(max(room - needs.state_bytes, 0) // max(needs.page_bytes, 1), tokens)
    if config.max_model_len and fitting:
        remedies.append(f"pass --max-model-len {fitting}")
    if needs.total(tokens) <= limit.value:
        enough = math.ceil(100 * (needs.total(tokens) + 1) / limit.value) / 100
        remedies.append(f"pass --gpu-memory-utilization {min(enough, 1):g}")
    if config.kv_cache_dtype == "auto" and cache * 0.6 < room:
        remedies.append("pass --kv-cache-dtype int8")
    if cache < room + needs.activation_bytes * 0.8 and config.max_num_batched_tokens > 128:
        remedies.append("pass --max-num-batched-tokens 128 --max-num-seqs 16")
    if config.data_parallel_size > 1 and needs.ranks > 1:
        remedies.append("lower --data-parallel-size")
    if config.backend == "cuda":
        remedies.append("spread it over more GPUs with --tensor-parallel-size")
    else:
        remedies.append(f"raise the limit to {format_bytes(needs.total(tokens) / share * 1.01)}")
    return (
        f"{_breakdown(needs, cache, f'for a context of {tokens:,} tokens', limit)}, of which "
        f"--gpu-memory-utilization {share:g} allows {format_bytes(limit.value * share)}. "
        f"To fit, {first}{', or '.join(remedies)}."
    )
