"""The periodic log line of throughput and cache use. An idle engine writes none."""

from __future__ import annotations

from selfright.frontend.metrics import Metrics
from selfright.system.log import get_logger

logger = get_logger(__name__)

_INTERVAL = 10.0


class StatusLog:
    def __init__(self, metrics: Metrics) -> None:
        self.due_at: float | None = None
        self._metrics = metrics
        self._totals = metrics.totals()

    def tick(self, now: float, busy: bool) -> None:
        if self.due_at is not None and now >= self.due_at:
            self._write(now - self.due_at + _INTERVAL)
            self.due_at = None
        if self.due_at is None and busy:
            self.due_at = now + _INTERVAL

    def _write(self, seconds: float) -> None:
        before, totals = self._totals, self._metrics.totals()
        self._totals = totals

        def rate(name: str) -> float:
            return (totals[name] - before[name]) / seconds

        logger.info(
            "Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
            "Running: %d reqs, Waiting: %d reqs, KV cache usage: %.1f%%, "
            "Prefix cache hit rate: %.1f%%",
            rate("vllm:prompt_tokens"),
            rate("vllm:generation_tokens"),
            totals["vllm:num_requests_running"],
            totals["vllm:num_requests_waiting"],
            100 * totals["vllm:kv_cache_usage_perc"],
            100 * totals["vllm:prefix_cache_hits"] / (totals["vllm:prefix_cache_queries"] or 1),
        )
