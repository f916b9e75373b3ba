"""Replays a trace of real chat traffic, with worker kills, disconnects and bad requests mixed in.

The trace keeps its order and its bursts. Its lengths are shrunk, and its clock is stretched until
it offers a set share of what this machine is measured to do. Exits 1 if anything was lost,
if a worker died that was not killed, or if no kill interrupted a stream.
"""

from __future__ import annotations

import argparse
import csv
import http.client
import json
import random
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks.disturbance import READ_SECONDS, Stream, kill_worker, worker_of
from benchmarks.options import common_parser, save
from benchmarks.servers import COMPLETIONS, Server
from benchmarks.subjects import Subject
from benchmarks.workloads import Prompts, Workload
from benchmarks.workspace import shared_file

_KILLS_A_MINUTE = 2.5
_DISCONNECTS = 0.1  # of the trace's requests
_BAD = 0.2  # for each of the trace's requests
_SAMPLES = 10
_REPLAYS = 20
_TEXT_TOKENS = 50_000
_RESTARTS = re.compile(r"^selfright:worker_restarts_total\S* (\S+)$", re.MULTILINE)
_BAD_BODIES = (
    '{"prompt": "cut off',
    {"prompt": ""},
    {"prompt": [5, 10**9]},
    {"prompt": "hi", "logit_bias": {"-1": 5}},
    {"prompt": "hi", "n": 100_000_000},
    {"prompt": "far too long " * 100_000},
    {"prompt": "hi", "structured_outputs": {"json": {"properties": {"a": "oops"}}}},
)

Event = tuple[float, Callable[[], object]]  # seconds from the start, and what happens then


@dataclass
class Soak:
    server: Server
    streams: list[Stream] = field(default_factory=list)
    bad_statuses: list[int] = field(default_factory=list)
    kills: list[float] = field(default_factory=list)
    samples: list[dict[str, float]] = field(default_factory=list)

    def send_bad(self, body: Any) -> None:
        text = body if isinstance(body, str) else json.dumps(body)
        try:
            self.bad_statuses.append(self.server.status(COMPLETIONS, text, READ_SECONDS))
        except (OSError, http.client.HTTPException):
            self.bad_statuses.append(0)

    def kill(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for a stream to interrupt."""
        deadline = time.perf_counter() + timeout
        while time.perf_counter() < deadline and not any(s.under_way for s in self.streams):
            time.sleep(0.05)
        self.kills.append(kill_worker(self.server))

    def sample(self, minute: float) -> None:
        front_end, worker = psutil.Process(self.server.process.pid), worker_of(self.server)
        sockets = sum(c.status != psutil.CONN_LISTEN for c in front_end.net_connections("tcp"))
        sample = {
            "minute": minute,
            "front end MB": front_end.memory_info().rss / 1e6,
            "worker MB": worker.memory_info().rss / 1e6,
            "clients": sockets,
            "other files": front_end.num_fds() - sockets + worker.num_fds(),
        }
        if not self.samples:
            print("".join(f"{name:>14}" for name in sample))
        self.samples.append(sample)
        print("".join(f"{round(value, 1):14g}" for value in sample.values()), flush=True)

    def restarts(self) -> int:
        """By the server's own count. Recovery would hide a death that no kill accounts for."""
        with self.server.send("/metrics", seconds=READ_SECONDS) as response:
            text = response.read().decode()
        return int(float(_RESTARTS.findall(text)[0]))

    def replay_interrupted(self) -> tuple[int, int]:
        """Runs some of the streams that a kill interrupted again: (how many, how many differ)."""
        hit = [s for s in self.streams if any(map(s.pause_after, self.kills)) and not s.problem]
        chosen = hit[:: max(len(hit) // _REPLAYS, 1)][:_REPLAYS]
        differ = 0
        for stream in chosen:
            again = Stream(stream.prompt, len(stream.tokens), stream.seed)
            again.run(self.server)
            differ += again.tokens != stream.tokens
        return len(chosen), differ


def scaled_trace(server: Server, source: Prompts, options: argparse.Namespace) -> list[tuple]:
    """(arrival, prompt length, output length) of as many requests as make up the load."""
    prefill, decode = (
        workload.run(server, workload.prompts(source, 1)[0], seed=0)
        for workload in (Workload("prefill", 1, 256, 1), Workload("decode", 2, 4, 32))
    )
    seconds, work, rows = 60 * options.minutes, 0.0, []
    with shared_file("data/AzureLLMInferenceTrace_conv.csv").open() as file:
        for row in csv.DictReader(file):
            arrival = datetime.fromisoformat(row["TIMESTAMP"][:26]).timestamp()
            prompt, output = (
                max(int(row[column]) // options.shrink, 2)
                for column in ("ContextTokens", "GeneratedTokens")
            )
            rows.append((arrival, prompt, output))
            work += prompt / prefill + output / decode
            if work >= options.load * seconds and len(rows) > 1:
                break
    first, stretch = rows[0][0], seconds / (rows[-1][0] - rows[0][0])
    return [((arrival - first) * stretch, *lengths) for arrival, *lengths in rows]


def plan(soak: Soak, source: Prompts, options: argparse.Namespace) -> list[Event]:
    chance, seconds = random.Random(options.seed), 60 * options.minutes
    trace, text = scaled_trace(soak.server, source, options), source.take(_TEXT_TOKENS)
    events: list[Event] = []
    for seed, (arrival, prompt, output) in enumerate(trace):
        start = chance.randrange(len(text) - prompt)
        leaves_at = chance.randrange(1, output) if chance.random() < _DISCONNECTS else None
        soak.streams.append(Stream(text[start : start + prompt], output, seed, leaves_at))
        events.append((arrival, partial(soak.streams[-1].run, soak.server)))
        if chance.random() < _BAD:
            events.append((arrival, partial(soak.send_bad, chance.choice(_BAD_BODIES))))
    kills = max(round(_KILLS_A_MINUTE * options.minutes), 1)
    # One at a random moment of each equal span. Samples fall between spans, on a loaded worker.
    span = seconds / kills
    kill = partial(soak.kill, 0.25 * span)
    events += [((at + chance.uniform(0.05, 0.6)) * span, kill) for at in range(kills)]
    moments = sorted({round(at * kills / _SAMPLES) * span for at in range(_SAMPLES + 1)})
    events += [(moment, partial(soak.sample, moment / 60)) for moment in moments]
    return sorted(events, key=lambda event: event[0])


def play(server: Server, events: list[Event]) -> list[str]:
    """Returns the errors of kills and samples. They fail the run, but must not cost its figures."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(events)) as pool:  # a thread is made only if none is free
        running = []
        for moment, action in events:
            time.sleep(max(began + moment - time.perf_counter(), 0))
            if server.process.poll() is not None:
                raise server.failure(f"exited in minute {moment / 60:.1f}")
            running.append(pool.submit(action))
    return [repr(error) for future in running if (error := future.exception())]


def summarize(soak: Soak, mishaps: list[str]) -> dict[str, Any]:
    replayed, differ = soak.replay_interrupted()
    restarts = soak.restarts()
    problems = [stream.problem for stream in soak.streams if stream.problem]
    unrefused = sum(status != 400 for status in soak.bad_statuses)
    leavers = sum(stream.hang_up_after is not None for stream in soak.streams)
    pauses = [p for kill in soak.kills for s in soak.streams if (p := s.pause_after(kill))]
    print(
        f"  valid requests  {len(soak.streams)}, {leavers} of which hung up; {len(problems)} lost"
    )
    print(f"  bad requests    {len(soak.bad_statuses)}; {unrefused} not answered with 400")
    print(f"  kills           {len(soak.kills)}, which interrupted {len(pauses)} streams")
    print(f"  restarts        {restarts}, by the server's count")
    if pauses:
        print(
            f"  pause           {median(pauses):.2f} s at the median, {max(pauses):.2f} s at most"
        )
    print(f"  same tokens     {replayed - differ} of {replayed} interrupted streams, run again")
    for problem in problems[:5]:
        print(f"  lost: {problem}")
    for mishap in mishaps[:5]:
        print(f"  the benchmark itself failed: {mishap}")
    kills_counted = bool(pauses) and restarts == len(soak.kills)
    return {
        "passed": kills_counted and not (problems or unrefused or differ or mishaps),
        "requests": len(soak.streams),
        "lost": len(problems),
        "kills": len(soak.kills),
        "restarts": restarts,
        "pauses": pauses,
        "samples": soak.samples,
    }


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--minutes", type=float, default=20, help="with 50 kills in every 20")
    parser.add_argument("--load", type=float, default=0.6, help="the share of capacity to offer")
    parser.add_argument("--shrink", type=int, default=8, help="divides the trace's lengths")
    parser.add_argument("--seed", type=int, default=0, help="of the kills and the disconnects")
    options = parser.parse_args()
    subject, results = Subject.named(options.model), []
    for precision in options.precision:
        print(f"{subject.name}, {precision}, {options.minutes:g} minutes", flush=True)
        with Server.selfright(subject.path, precision, options.threads) as server:
            server.wait()
            soak = Soak(server)
            mishaps = play(server, plan(soak, Prompts(subject.path), options))
            results.append({"precision": precision} | summarize(soak, mishaps))
    save({"model": subject.name, "threads": options.threads, "results": results}, options.json)
    sys.exit(not all(result["passed"] for result in results))


if __name__ == "__main__":
    main()
