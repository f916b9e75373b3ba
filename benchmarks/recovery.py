"""How long streams pause when their worker is killed: with short contexts, and with long ones."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.disturbance import Stream, kill_worker
from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.subjects import Subject
from benchmarks.workloads import Prompts

_SHORT_PROMPT = 64
_LONGEST_OUTPUT = 4000  # never reached: the streams are closed once they have all resumed


def pauses(server: Server, source: Prompts, count: int, length: int) -> list[float]:
    """Each stream's pause, shortest first. They all stay open until the last has resumed."""
    streams = [Stream(source.take(length), _LONGEST_OUTPUT, seed) for seed in range(count)]
    with ThreadPoolExecutor(count) as pool:
        reading = [pool.submit(stream.run, server) for stream in streams]

        def wait_until_all(condition: Callable[[Stream], object]) -> None:
            while not all(map(condition, streams)):
                if any(future.done() for future in reading):
                    raise RuntimeError(f"A stream ended early: {[s.problem for s in streams]}")
                time.sleep(0.05)

        try:
            wait_until_all(lambda stream: len(stream.tokens) >= 8)
            kill = kill_worker(server)
            wait_until_all(lambda stream: stream.pause_after(kill))
        finally:
            for stream in streams:
                stream.hang_up.set()
    return sorted(stream.pause_after(kill) for stream in streams)


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--rounds", type=int, default=5, help="kills with short contexts")
    parser.add_argument("--streams", type=int, default=16, help="long streams; 0 skips them")
    parser.add_argument("--context", type=int, default=3000, help="their prompts' tokens")
    arguments = parser.parse_args()
    subject, results = Subject.named(arguments.model), []
    cases = [(1, _SHORT_PROMPT, arguments.rounds), (4, _SHORT_PROMPT, arguments.rounds)]
    cases += [(arguments.streams, arguments.context, 1)] if arguments.streams else []
    for precision in arguments.precision:
        print(f"{subject.name}, {precision}: seconds from SIGKILL to a stream's next token")
        print("  streams  prompt  kills   first  median    last   worst")
        source = Prompts(subject.path)
        with Server.selfright(subject.path, precision, arguments.threads) as server:
            server.wait()
            for count, length, rounds in cases:
                runs = [pauses(server, source, count, length) for _ in range(rounds)]
                figures = [median(map(pick, runs)) for pick in (min, median, max)]
                figures.append(max(map(max, runs)))
                print(f"  {count:7}{length:8}{rounds:7}" + "".join(f"{f:8.2f}" for f in figures))
                case = {"precision": precision, "streams": count, "prompt": length}
                results.append(case | {"pauses": runs})
    save({"model": subject.name, "threads": arguments.threads, "results": results}, arguments.json)


if __name__ == "__main__":
    main()
