"""Runs Selfright and llama.cpp over HTTP in alternating rounds, and prints the medians."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import chart, llama_cpp
from benchmarks.in_process import RecordedModel
from benchmarks.options import common_parser, save
from benchmarks.roofline import Cost, Probe, Roofline
from benchmarks.servers import Server
from benchmarks.subjects import PEER_FORMATS, Subject
from benchmarks.workloads import WORKLOADS, Prompts, Workload
from benchmarks.workspace import CACHE, note

_TRIAL_ROUNDS = 2
_HEADER = "precision workload      ours llama.cpp  -fa   ratio     limit  share   GB/s"


class Peer:
    """llama.cpp on one file. Whether flash attention pays depends on the workload and the CPU.

    So both settings run for the first rounds, and the one with the best round goes on alone.
    That choice is kept on disk, and later runs start only the server that they need.
    """

    def __init__(self, gguf: Path, arguments: argparse.Namespace, stack: ExitStack) -> None:
        self._gguf, self._arguments, self._stack = gguf, arguments, stack
        self._servers: dict[str, Server] = {}
        scope = f"{gguf.stem} {arguments.build} {arguments.threads} {cpu_name()}"
        self._file = CACHE / "flash-attention" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', scope)}.json"
        self._chosen = json.loads(self._file.read_text()) if self._file.exists() else {}

    def servers(self, workload: Workload) -> dict[str, Server]:
        """Those still in the running, by their setting."""
        known = self._arguments.flash_attention or self._chosen.get(workload.name)
        settings = [known] if known else ["on", "off"]
        for setting in set(settings) - set(self._servers):
            threads, build = self._arguments.threads, self._arguments.build
            command = llama_cpp.server_command(self._gguf, threads, setting, build)
            server = self._stack.enter_context(Server(f"llama.cpp -fa {setting}", command))
            server.wait()
            self._servers[setting] = server
        return {setting: self._servers[setting] for setting in settings}

    def choose(self, workload: Workload, setting: str) -> None:
        self._chosen[workload.name] = setting
        self._file.parent.mkdir(exist_ok=True)
        self._file.write_text(json.dumps(self._chosen))


def race(
    workload: Workload,
    rounds: list[list[list[int]]],
    ours: Server,
    peer: Peer | None,
    probe: Probe,
    cost: Cost,
) -> dict[str, Any]:
    def running() -> dict[str, Server]:
        return {"ours": ours} | (peer.servers(workload) if peer else {})

    rates: dict[str, list[float]] = {name: [] for name in running()}
    if workload.cached:
        for server in running().values():
            server.complete(rounds[0][0], 1)
    samples, drafted = [probe.measure()], [ours.drafted()]
    for index, prompts in enumerate(rounds):
        order = list(running().items())
        for name, server in reversed(order) if index % 2 else order:
            rates[name].append(workload.run(server, prompts, seed=index))
        samples.append(probe.measure())
        drafted.append(ours.drafted())
        note(f"  {workload.name}: " + ", ".join(f"{s.name} {rates[n][-1]:.1f}" for n, s in order))
        if peer and len(order) > 2 and index + 1 == _TRIAL_ROUNDS:
            peer.choose(workload, max(("on", "off"), key=lambda name: max(rates[name])))
    finalists = [name for name in running() if name != "ours"]
    best = max(finalists, key=lambda name: median(rates[name]), default=None)
    roofline = Roofline.best(samples)
    limits = [workload.limit(cost, roofline, after - before) for before, after in pairwise(drafted)]
    return {
        "ours": median(rates["ours"]),
        "theirs": median(rates[best]) if best else None,
        "flash_attention": best,
        "rounds": rates,
        "roofline": asdict(roofline),
        "drafted": drafted[-1] - drafted[0],
        "limit": median(limits),
        "share": median(rate / limit for rate, limit in zip(rates["ours"], limits, strict=True)),
    }


def describe(row: dict[str, Any]) -> str:
    theirs = f"{'-':>9} {'-':>4} {'-':>7}"
    if row["theirs"]:
        ratio = row["ours"] / row["theirs"]
        theirs = f"{row['theirs']:9.1f} {row['flash_attention']:>4} {ratio:6.2f}x"
    start = f"{row['precision']:9} {row['workload']:8} {row['ours']:9.1f}"
    limit = f"{row['limit']:9.1f} {row['share']:6.0%} {row['roofline']['read']:6.1f}"
    return f"{start} {theirs} {limit}"


def cpu_name() -> str:
    with suppress(OSError):
        pattern = r"cpu family\s*: (\d+)\nmodel\s*: (\d+)\nmodel name\s*: (.*)"
        if found := re.search(pattern, Path("/proc/cpuinfo").read_text()):
            return f"{found[3]}, family {found[1]} model {found[2]}"
    return platform.processor() or platform.machine()


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__, ["default"])
    add = parser.add_argument
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="one or several")
    add("--rounds", type=int, default=5, help="of each workload, on each engine")
    add("--build", choices=llama_cpp.BUILDS, default="native", help="avx2 holds both to AVX2")
    add("--flash-attention", choices=("on", "off"), help="llama.cpp's -fa; by default its better")
    add("--no-peer", action="store_true", help="measure Selfright alone")
    add("--svg", type=Path, help="also draw a chart here")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.build == "avx2":
        os.environ["SELFRIGHT_ISA"] = "avx2"
    subject = Subject.named(arguments.model)
    ggufs = {}
    if not arguments.no_peer:
        llama_cpp.tool("llama-server", arguments.build)
        ggufs = {p: subject.gguf(PEER_FORMATS[p], arguments.build) for p in arguments.precision}
    source = Prompts(subject.path)
    workloads = [workload for name, workload in WORKLOADS.items() if name in arguments.workloads]
    prompts = {workload: workload.prompts(source, arguments.rounds) for workload in workloads}
    report = {"model": subject.name, "cpu": cpu_name(), "threads": arguments.threads}
    report |= {"peer_build": arguments.build, "results": []}

    for precision in arguments.precision:
        model = RecordedModel(subject.path, precision, arguments.threads)
        report["isa"], cost = model.isa, model.cost()
        probe = Probe(arguments.threads, cost.weight_bytes, arguments.build == "avx2")
        with ExitStack() as stack:
            ours = stack.enter_context(Server.selfright(subject.path, precision, arguments.threads))
            peer = Peer(ggufs[precision], arguments, stack) if ggufs else None
            ours.wait()
            for workload in workloads:
                row = {"precision": precision, "workload": workload.name}
                row |= race(workload, prompts[workload], ours, peer, probe, cost)
                row |= {"weight_bytes": cost.weight_bytes}
                report["results"].append(row)
                note(describe(row))
                save(report, arguments.json)

    print("\n{model}, {threads} threads of {cpu} ({isa})".format(**report))
    print(f"Tokens/s, median of {arguments.rounds}:\n{_HEADER}")
    print("\n".join(map(describe, report["results"])))
    if arguments.svg:
        arguments.svg.write_text(chart.draw([report]))


if __name__ == "__main__":
    main()
