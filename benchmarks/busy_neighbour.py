"""The share of its decode speed that the engine keeps beside one busy process on its cores."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.subjects import Subject
from benchmarks.workloads import WORKLOADS, Prompts

_DECODE = WORKLOADS["decode"]
# It ends by itself if this benchmark is killed.
_SPIN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(1_000_000))
"""


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _SPIN], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--rounds", type=int, default=5, help="each is quiet, then busy")
    parser.set_defaults(threads=2)
    arguments = parser.parse_args()
    # The server and the neighbour inherit the mask, so there is no spare core to escape to.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    subject, results = Subject.named(arguments.model), []
    for precision in arguments.precision:
        source, quiet, busy = Prompts(subject.path), [], []
        with Server.selfright(subject.path, precision, arguments.threads) as server:
            server.wait()
            for seed in range(arguments.rounds):
                quiet.append(_DECODE.run(server, [source.take(_DECODE.prompt)], seed))
                with busy_process():
                    busy.append(_DECODE.run(server, [source.take(_DECODE.prompt)], seed))
        kept = median(beside / alone for alone, beside in zip(quiet, busy, strict=True))
        print(
            f"{subject.name}, {precision}, {arguments.threads} cores: {median(quiet):.1f} tokens/s "
            f"alone, {median(busy):.1f} beside a busy process: {kept:.0%} kept"
        )
        results.append({"precision": precision, "quiet": quiet, "busy": busy, "kept": kept})
    save({"model": subject.name, "threads": arguments.threads, "results": results}, arguments.json)


if __name__ == "__main__":
    main()
