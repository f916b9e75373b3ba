"""The engine's Prometheus metrics, under vLLM's names, in a registry of their own."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import prometheus_client as prometheus

from selfright.system import streams

if TYPE_CHECKING:
    from prometheus_client.samples import Sample

    from selfright.frontend.requests.request import Choice, Request
    from selfright.protocol.config import EngineConfig
    from selfright.protocol.messages import Settled, Stats

_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.025, 0.04, 0.05, 0.06, 0.075, 0.08, 0.1, 0.15, 0.2, 0.25, 0.3),
    *(0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_REQUEST_SECONDS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_FINISH_REASONS = ("stop", "length", "repetition", "abort", "error")


@dataclass
class Metric:
    """One series as `LLM.get_metrics` returns it."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: float


@dataclass
class Vector(Metric):
    """Scripts test each metric for this kind. Selfright has no series of it."""

    values: list[int]


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # cumulative, by upper bound


class _OneWriterHistogram(prometheus.Histogram):
    """The library's takes two locks for each value, and tries each bucket in turn."""

    def _metric_init(self) -> None:
        super()._metric_init()
        self._counts, self._total = [0] * len(self._upper_bounds), 0.0

    def observe(self, amount: float, exemplar: object = None, times: int = 1) -> None:
        self._total += amount * times
        self._counts[bisect_left(self._upper_bounds, amount)] += times

    def _child_samples(self) -> Iterable[Sample]:
        for bucket, count in zip(self._buckets, self._counts, strict=True):
            bucket.set(float(count))
        self._sum.set(self._total)
        return super()._child_samples()


class Metrics:
    """Written by the supervisor's thread, and read from any. A request of n choices counts as n."""

    CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, model_name: str, max_loras: int | None = None) -> None:
        self.registry = prometheus.CollectorRegistry()
        self._labels = {"model_name": model_name, "engine": "0"}
        gauge, counter, histogram = self._gauge, self._counter, self._histogram

        self._running = gauge("vllm:num_requests_running", "Requests in the model's batch.")
        self._waiting = gauge("vllm:num_requests_waiting", "Requests waiting for their turn.")
        self._waiting_for_room = gauge(
            "vllm:num_requests_waiting_by_reason",
            "The same requests, by what they wait for.",
            reason="capacity",
        )
        self._cache_usage = [
            gauge(f"vllm:{name}_cache_usage_perc", "The share of the cache in use; 1 is all.")
            for name in ("kv", "gpu")
        ]
        self._levels = 0, 0, 0.0

        self._cache_info: prometheus.Gauge | None = None
        self._max_loras = max_loras
        self._adapters: dict[str, Tally[str]] = {"running": Tally(), "waiting": Tally()}
        self._adapter_info = prometheus.Gauge(
            "vllm:lora_requests_info",
            "The adapters that have requests. The value is when that last changed.",
            [*self._labels, "max_lora", "running_lora_adapters", "waiting_lora_adapters"],
            registry=self.registry,
        )
        if max_loras:
            self._show_adapters()

        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens processed.")
        self._cached_tokens = counter("vllm:prompt_tokens_cached", "Those that the cache held.")
        self.rejected = counter("vllm:admission_rejections", "Requests refused by a full queue.")
        self._generation_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        finished = prometheus.Counter(
            "vllm:request_success",
            "Finished requests.",
            [*self._labels, "finished_reason"],
            registry=self.registry,
        )
        self._finished = {
            reason: finished.labels(**self._labels, finished_reason=reason)
            for reason in _FINISH_REASONS
        }
        self._from_stats = {
            field: counter(name, meaning)
            for field, name, meaning in (
                ("preemptions", "vllm:num_preemptions", "Requests put back for want of cache."),
                ("prefix_queries", "vllm:prefix_cache_queries", "Tokens looked up in the cache."),
                ("prefix_hits", "vllm:prefix_cache_hits", "Tokens found in the cache."),
                ("drafts", "vllm:spec_decode_num_drafts", "Drafts proposed."),
                ("draft_tokens", "vllm:spec_decode_num_draft_tokens", "Tokens in drafts."),
                ("accepted_tokens", "vllm:spec_decode_num_accepted_tokens", "Draft tokens kept."),
                ("step_seconds", "selfright:step_seconds", "Time spent in steps."),
                ("kernel_seconds", "selfright:kernel_seconds", "The kernels' share of that time."),
            )
        }
        self.restarts = counter("selfright:worker_restarts", "Workers started to replace one.")
        self.resumed = counter("selfright:resumed_streams", "Streams handed to a new worker.")
        self.blamed = counter("selfright:blamed_requests", "Requests failed for crashing workers.")
        self._dropped_lines = counter("selfright:dropped_log_lines", "Lines that stderr refused.")
        self._dropped_lines_counted = 0
        # Until `flush`. Each series takes a lock, and a step's streams mostly have one gap.
        self._new_tokens = 0
        self._new_gaps: list[float] = []

        self._first_token = histogram("time_to_first_token", "From arrival.", _TOKEN_SECONDS)
        self._inter_token = histogram("inter_token_latency", "Between outputs.", _TOKEN_SECONDS)
        self._per_token = histogram(
            "request_time_per_output_token", "A request's mean, after its first.", _TOKEN_SECONDS
        )
        self._end_to_end = histogram("e2e_request_latency", "From arrival to the end.")
        self._queue_time = histogram("request_queue_time", "Until the first step.")
        self._prefill_time = histogram("request_prefill_time", "From then to the first token.")
        self._decode_time = histogram("request_decode_time", "From the first token to the last.")
        self._prompt_length = histogram("request_prompt", "Prompt lengths.", _TOKENS, "tokens")
        self._output_length = histogram("request_generation", "Output lengths.", _TOKENS, "tokens")
        self._inference_time = histogram(
            "request_inference_time", "From the first step to the end."
        )
        self._computed = histogram(
            "request_prefill_kv_computed", "Prompt tokens that were not cached.", _TOKENS, "tokens"
        )
        self._max_tokens = histogram("request_params_max", "Limits on outputs.", _TOKENS, "tokens")
        self._choices = histogram("request_params", "Choices of a request.", _TOKENS[:5], "n")
        self._longest = histogram(
            "request_max_num_generation", "A request's longest choice.", _TOKENS, "tokens"
        )
        self._preemptions = histogram(
            "request_num", "Times that a request was put back.", (0, *_TOKENS[:6]), "preemptions"
        )
        self._step_tokens = histogram(
            "iteration_tokens", "Tokens in a step.", _TOKENS[:13], "total"
        )

    @classmethod
    def of(cls, config: EngineConfig) -> Metrics:
        return cls(config.served_model_names[0], config.max_loras if config.enable_lora else None)

    def render(self) -> bytes:
        self._count_dropped_lines()
        return prometheus.generate_latest(self.registry)

    def collect(self) -> Iterable[prometheus.Metric]:
        self._count_dropped_lines()
        return self.registry.collect()

    def _count_dropped_lines(self) -> None:
        dropped = streams.dropped_lines()
        self._dropped_lines.inc(max(dropped - self._dropped_lines_counted, 0))
        self._dropped_lines_counted = dropped

    def snapshot(self) -> list[Metric]:
        series: list[Metric] = []
        for family in self.collect():
            if family.type == "histogram":
                values = {s.name.removeprefix(family.name): s.value for s in family.samples}
                buckets = {s.labels["le"]: int(s.value) for s in family.samples if "le" in s.labels}
                count, total = int(values["_count"]), values["_sum"]
                series.append(Histogram(family.name, dict(self._labels), count, total, buckets))
            else:
                kind = Counter if family.type == "counter" else Gauge
                series += [
                    kind(family.name, dict(sample.labels), sample.value)
                    for sample in family.samples
                    if not sample.name.endswith("_created")
                ]
        return series

    def totals(self) -> dict[str, float]:
        """Each counter's and gauge's value by its name, summed over its labels."""
        totals: dict[str, float] = {}
        for metric in self.snapshot():
            if isinstance(metric, Counter | Gauge):
                totals[metric.name] = totals.get(metric.name, 0.0) + metric.value
        return totals

    def describe_cache(self, config: EngineConfig, settled: Settled) -> None:
        facts = self._labels | {
            "block_size": str(config.block_size),
            "num_gpu_blocks": str(settled.pages),
            "kv_cache_size_tokens": str(tokens := settled.pages * config.block_size),
            "kv_cache_max_concurrency": f"{tokens / settled.max_model_len:.2f}",
            "cache_dtype": config.kv_cache_dtype,
            "enable_prefix_caching": str(config.enable_prefix_caching),
            "gpu_memory_utilization": str(config.gpu_memory_utilization),
        }
        self._cache_info = self._cache_info or prometheus.Gauge(
            "vllm:cache_config_info", "The cache's settings.", facts, registry=self.registry
        )
        self._cache_info.clear()  # of an earlier engine for the same model
        self._cache_info.labels(**facts).set(1)

    def set_levels(self, running: int, waiting: int, cache_usage: float) -> None:
        if self._levels == (running, waiting, cache_usage):
            return
        self._levels = running, waiting, cache_usage
        self._running.set(running)
        self._waiting.set(waiting)
        self._waiting_for_room.set(waiting)
        for gauge in self._cache_usage:
            gauge.set(cache_usage)

    def count_step(self, stats: Stats) -> None:
        for field, counter in self._from_stats.items():
            if amount := getattr(stats, field):
                counter.inc(amount)
        if stats.tokens:
            self._step_tokens.observe(stats.tokens)

    def count_tokens(
        self, request: Request, choice: Choice, count: int, previous_at: float, now: float
    ) -> None:
        """`previous_at` is when this choice last had a token: 0 if these are its first."""
        self._new_tokens += count
        if previous_at:
            self._new_gaps.append(now - previous_at)
        else:
            self._prompt_tokens.inc(request.input_tokens)
            self._cached_tokens.inc(choice.cached_tokens)
            self._first_token.observe(now - request.arrived_at)

    def flush(self) -> None:
        """Shows what `count_tokens` has counted."""
        if not (self._new_tokens or self._new_gaps):
            return
        self._generation_tokens.inc(self._new_tokens)
        for gap, times in Tally(self._new_gaps).items():
            self._inter_token.observe(gap, times=times)
        self._new_tokens, self._new_gaps = 0, []

    def count_finish(self, request: Request, choice: Choice, now: float) -> None:
        self._finished[choice.finish_reason or "error"].inc()
        if choice.finish_reason not in ("stop", "length", "repetition"):
            return
        decode_time = choice.last_token_at - choice.first_token_at
        self._end_to_end.observe(now - request.arrived_at)
        self._queue_time.observe(choice.scheduled_at - request.timings.queued_ts)
        self._prefill_time.observe(choice.first_token_at - choice.scheduled_at)
        self._decode_time.observe(decode_time)
        if len(choice.tokens) > 1:
            self._per_token.observe(decode_time / (len(choice.tokens) - 1))
        self._prompt_length.observe(request.input_tokens)
        self._output_length.observe(len(choice.tokens))
        self._inference_time.observe(choice.last_token_at - choice.scheduled_at)
        self._computed.observe(request.input_tokens - choice.cached_tokens)
        self._preemptions.observe(choice.preemptions)
        if request.max_tokens:
            self._max_tokens.observe(request.max_tokens)
        if request.finished:
            self._choices.observe(len(request.choices))
            self._longest.observe(max(len(each.tokens) for each in request.choices))

    def count_adapter(self, name: str, **changes: int) -> None:
        """`changes` are to its numbers of `running` and `waiting` sequences."""
        shown = [name in tally for tally in self._adapters.values()]
        for state, change in changes.items():
            self._adapters[state][name] += change
            if not self._adapters[state][name]:
                del self._adapters[state][name]
        if shown != [name in tally for tally in self._adapters.values()]:
            self._show_adapters()

    def _show_adapters(self) -> None:
        names = {f"{state}_lora_adapters": ",".join(t) for state, t in self._adapters.items()}
        self._adapter_info.clear()
        self._adapter_info.labels(**self._labels, max_lora=self._max_loras, **names).set(
            time.time()
        )

    def _gauge(self, name: str, meaning: str, **more: str) -> prometheus.Gauge:
        labels = self._labels | more
        return prometheus.Gauge(name, meaning, labels, registry=self.registry).labels(**labels)

    def _counter(self, name: str, meaning: str) -> prometheus.Counter:
        family = prometheus.Counter(name, meaning, self._labels, registry=self.registry)
        return family.labels(**self._labels)

    def _histogram(
        self,
        name: str,
        meaning: str,
        buckets: Sequence[float] = _REQUEST_SECONDS,
        unit: str = "seconds",
    ) -> _OneWriterHistogram:
        family = _OneWriterHistogram(
            f"vllm:{name}_{unit}", meaning, self._labels, buckets=buckets, registry=self.registry
        )
        return family.labels(**self._labels)
