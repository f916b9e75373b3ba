"""vLLM's path to the types that LLM.get_metrics returns."""

from selfright.frontend.metrics import Counter, Gauge, Histogram, Metric

__all__ = ["Counter", "Gauge", "Histogram", "Metric"]
