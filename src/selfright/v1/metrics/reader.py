"""vLLM's path to the types that LLM.get_metrics returns."""

from selfright.frontend.metrics import Counter, Gauge, Histogram, Metric, Vector

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]
