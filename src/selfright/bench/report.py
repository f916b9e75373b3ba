"""A benchmark's results, as a table, as JSON under vLLM's names, and as a plot."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from selfright.arguments import values
from selfright.arguments.flags import Flag
from selfright.bench.plot import bar_chart
from selfright.protocol.errors import ConfigError

FLAGS = (
    Flag("output_json", values.path, None, "write the results to this file"),
    Flag("plot", values.path, None, "draw the percentiles in this SVG file"),
)
TIMES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}


class Report:
    def __init__(self, title: str, **facts: Any) -> None:
        self.results = facts
        self._title = title
        self._lines: list[str] = []
        self._times: dict[str, dict[str, float]] = {}

    def add(self, key: str, label: str, value: float) -> None:
        self.results[key] = value
        self._lines.append(f"{label:36}{value:>12,{'d' if isinstance(value, int) else '.2f'}}")

    def add_rates(self, seconds: float, requests: int, inputs: int, outputs: int) -> None:
        self.add("duration", "Duration (s)", seconds)
        self.add("total_input_tokens", "Input tokens", inputs)
        self.add("total_output_tokens", "Output tokens", outputs)
        self.add("request_throughput", "Requests/s", requests / seconds)
        self.add("output_throughput", "Output tokens/s", outputs / seconds)
        self.add(
            "total_token_throughput", "Input and output tokens/s", (inputs + outputs) / seconds
        )

    def add_times(self, metric: str, seconds: Sequence[float], ranks: Sequence[float]) -> None:
        if not seconds:  # replies of one token have no gaps
            return
        times = 1000 * np.array(seconds)
        figures = {"mean": times.mean(), "median": np.median(times)}
        figures |= {f"p{rank:g}": np.percentile(times, rank) for rank in ranks}
        self._times[f"{TIMES[metric]} (ms)"] = {name: float(ms) for name, ms in figures.items()}
        for name, ms in (figures | {"std": times.std()}).items():
            self.results[f"{name}_{metric}_ms"] = float(ms)

    def publish(self, json_path: str | None, plot_path: str | None) -> None:
        """A failure to print does not cost the files, nor the other way round."""
        try:
            self._print()
        finally:
            self._save(json_path, plot_path)

    def _print(self) -> None:
        print(self._title, *self._lines, sep="\n")
        for index, (label, figures) in enumerate(self._times.items()):
            if not index:
                print("\n" + " " * 36 + "".join(f"{name:>12}" for name in figures))
            print(f"{label:36}" + "".join(f"{ms:12,.1f}" for ms in figures.values()))

    def _save(self, json_path: str | None, plot_path: str | None) -> None:
        if json_path:
            write(json_path, json.dumps(self.results, indent=2) + "\n")
        if plot_path:
            panels = {
                label: {name: {"ms": ms} for name, ms in figures.items()}
                for label, figures in self._times.items()
            }
            write(plot_path, bar_chart(self._title, panels))


def check_writable(*paths: str | None) -> None:
    """Before a run, so that a slip in a path does not cost its results."""
    for path in filter(None, paths):
        existed = Path(path).exists()
        write(path, "", "a")
        if not existed:
            Path(path).unlink()


def write(path: str, text: str, mode: str = "w") -> None:
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Choose another.") from None
