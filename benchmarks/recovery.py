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


def pauses(server: Server, source: Prompts, count: int, length: int) -> tuple[list[float], int]:
    """Each stream's pause, shortest first, and the least of a prompt that is cached afterwards.

    They all stay open until the last has resumed, and must then come out the same with no kill.
    """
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
    usages = [server.complete(stream.prompt, 1) for stream in streams]
    again = [Stream(stream.prompt, len(stream.tokens), stream.seed) for stream in streams]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda stream: stream.run(server), again))
    if [stream.tokens for stream in again] != [stream.tokens for stream in streams]:
        raise RuntimeError(f"A kill changed a token: {[stream.problem for stream in again]}")
    cached = min(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return sorted(stream.pause_after(kill) for stream in streams), cached


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument(
        "--rounds", type=int, default=5, help="kills with short contexts; 0 skips them"
    )
    parser.add_argument("--streams", type=int, default=16, help="long streams; 0 skips them")
    parser.add_argument("--context", type=int, default=3000, help="their prompts' tokens")
    parser.add_argument("--ranks", type=int, default=1, help="the stages of a pipeline")
    arguments = parser.parse_args()
    subject, results = Subject.named(arguments.model), []
    cases = [(1, _SHORT_PROMPT, arguments.rounds), (4, _SHORT_PROMPT, arguments.rounds)]
    cases += [(arguments.streams, arguments.context, 1)]
    flags = "--pipeline-parallel-size", str(arguments.ranks)
    threads = max(arguments.threads // arguments.ranks, 1)
    for precision in arguments.precision:
        print(f"{subject.name}, {precision}: seconds from SIGKILL to a stream's next token")
        print("  streams  prompt  kills   first  median    last   worst  cached")
        source = Prompts(subject.path)
        for count, length, rounds in filter(all, cases):
            runs, cached = [], length
            for _ in range(rounds):  # a second kill within a minute would start cold
                with Server.selfright(subject.path, precision, threads, *flags) as server:
                    server.wait()
                    run, found = pauses(server, source, count, length)
                runs.append(run)
                cached = min(cached, found)
            figures = [median(map(pick, runs)) for pick in (min, median, max)]
            shown = "".join(f"{figure:8.2f}" for figure in (*figures, max(map(max, runs))))
            print(f"  {count:7}{length:8}{rounds:7}{shown}{cached:8}")
            case = {"precision": precision, "streams": count, "prompt": length, "cached": cached}
            results.append(case | {"pauses": runs})
    save({"model": subject.name, "threads": arguments.threads, "results": results}, arguments.json)


if __name__ == "__main__":
    main()
