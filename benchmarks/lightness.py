"""Launch to first token, memory beyond weights and cache, and how prefill scales with threads."""

from __future__ import annotations

import re
import time
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.in_process import RecordedModel
from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.subjects import Subject
from benchmarks.workloads import WORKLOADS, Prompts

_PREFILL = WORKLOADS["prefill"]


def memory(server: Server, field: str) -> list[int]:
    """A field of /proc/PID/status for each of the server's processes, in bytes.

    Resident sizes count a library that both processes map twice, so their sum errs high.
    """
    parent = psutil.Process(server.process.pid)
    sizes = []
    for process in (parent, *parent.children(recursive=True)):
        status = Path(f"/proc/{process.pid}/status").read_text()
        sizes += [1024 * int(size) for size in re.findall(rf"{field}:\s*(\d+) kB", status)]
    return sizes


def launch(model: Path, precision: str, threads: int, prompt: list[int]) -> dict[str, float]:
    with Server.selfright(model, precision, threads) as server:
        server.wait()
        server.complete(prompt, 1)
        seconds = time.perf_counter() - server.launched
        # The worker is the largest process, and the only one that loads weights.
        return {
            "seconds": seconds,
            "peak": max(memory(server, "VmHWM")),
            "loaded": max(memory(server, "VmRSS")),
        }


def measure(
    model: Path, precision: str, threads: int, launches: int, rounds: int
) -> dict[str, Any]:
    source = Prompts(model)
    recorded = RecordedModel(model, precision, threads)
    starts = [launch(model, precision, threads, source.take(8)) for _ in range(launches)]
    with (
        Server.selfright(model, precision, threads) as many,
        Server.selfright(model, precision, 1) as one,
    ):
        many.wait()
        one.wait()
        rates = [
            [_PREFILL.run(server, prompts, seed=0) for server in (many, one)]
            for prompts in _PREFILL.prompts(source, rounds)
        ]
        resident = sum(memory(many, "VmRSS"))
    cache = rounds * _PREFILL.prompt * recorded.cost().cache_bytes
    weights = recorded.footprint.weight_bytes
    rate_many, rate_one = map(median, zip(*rates, strict=True))
    return {
        "precision": precision,
        "launch_seconds": [round(start["seconds"], 2) for start in starts],
        "weights_mb": weights / 1e6,
        "beyond_mb": (resident - weights - cache) / 1e6,
        "load_peak": max(start["peak"] / start["loaded"] for start in starts),
        "prefill_many": rate_many,
        "prefill_one": rate_one,
    }


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--launches", type=int, default=3, help="the first may fill disk caches")
    parser.add_argument("--rounds", type=int, default=3, help="of prefill, at each thread count")
    arguments = parser.parse_args()
    subject, threads = Subject.named(arguments.model), arguments.threads
    results = []
    for precision in arguments.precision:
        row = measure(subject.path, precision, threads, arguments.launches, arguments.rounds)
        results.append(row)
        seconds, many, one = row["launch_seconds"], row["prefill_many"], row["prefill_one"]
        print(f"{subject.name}, {precision}: {row['weights_mb']:.0f} MB of weights")
        print(f"  launch to first token     {median(seconds):.2f} s, the median of {seconds}")
        print(f"  beyond weights and cache  {row['beyond_mb']:.0f} MB, over all processes")
        print(f"  the worker's peak         {row['load_peak']:.2f}x its size once loaded")
        print(f"  prefill on {threads} threads      {many:.0f} tokens/s, {many / one:.2f}x of one")
    save({"model": subject.name, "threads": threads, "results": results}, arguments.json)


if __name__ == "__main__":
    main()
