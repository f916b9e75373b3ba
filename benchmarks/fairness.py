"""A short chat's wait behind each kind of flood, over HTTP, and what it costs the flood.

Each flood runs alone for a while and is dropped. It then does as much work again, with one chat
sent on the way. Work is the tokens that the engine reads and writes, less the chat's.
"""

from __future__ import annotations

import http.client
import json
import math
import random
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from typing import Any

from benchmarks.options import common_parser, save
from benchmarks.servers import COMPLETIONS, Server
from benchmarks.subjects import Subject

_LONGEST_WAIT = 2.0
_GREATEST_LOSS = 0.05
_DEADLINE_SECONDS = 120
_POLL_SECONDS = 0.1
_WORK = "vllm:iteration_tokens_total_sum"
_LOAD = ("vllm:num_requests_running", "vllm:num_requests_waiting")


def floods() -> dict[str, dict[str, Any]]:
    rng = random.Random(0)

    def prompt(length: int) -> list[int]:
        return rng.choices(range(20, 250), k=length)

    return {
        "n 512": {"prompt": prompt(4), "n": 512, "max_tokens": 200},
        "n 5,000": {"prompt": prompt(4), "n": 5000, "max_tokens": 16},
        "6,000 tokens, n 2": {"prompt": prompt(6000), "n": 2, "max_tokens": 16},
        "2,048 prompts": {"prompt": [prompt(32) for _ in range(2048)], "max_tokens": 16},
    }


def metric(server: Server, *names: str) -> float:
    with server.send("/metrics") as response:
        lines = response.read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.partition("{")[0] in names)


def chat(server: Server, tokens: int, delay: float) -> tuple[float, int]:
    """The seconds until its whole reply, and its work."""
    time.sleep(delay)
    body = {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": tokens}
    body |= {"ignore_eos": True, "cache_salt": str(time.time())}
    began = time.perf_counter()
    with server.send("/v1/chat/completions", json.dumps(body), _DEADLINE_SECONDS) as response:
        reply = json.load(response)
    if response.status != 200:
        raise server.failure(f"refused the chat: {reply}")
    return time.perf_counter() - began, reply["usage"]["total_tokens"]


def run_flood(
    server: Server, body: dict[str, Any], seconds: float, work: float = math.inf
) -> list[tuple[float, float]]:
    """(time, work done) after each step, until it has run for `seconds`, done `work` or ended."""
    body = body | {"ignore_eos": True, "seed": 0, "cache_salt": str(time.time())}
    progress, before = [(0.0, 0.0)], metric(server, _WORK)
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        began, has_ended = time.perf_counter(), False
        connection.request("POST", COMPLETIONS, json.dumps(body))
        while not has_ended and time.perf_counter() < began + seconds and progress[-1][1] < work:
            has_ended = bool(select.select([connection.sock], [], [], _POLL_SECONDS)[0])
            if (done := metric(server, _WORK) - before) > progress[-1][1]:
                progress.append((time.perf_counter() - began, done))
        if has_ended and (response := connection.getresponse()).status != 200:
            raise server.failure(f"refused the flood: {response.read(500)!r}")
    return progress


def wait_until_idle(server: Server) -> None:
    """The step that was under way when a flood was dropped is counted once it ends."""
    chat(server, 1, _POLL_SECONDS)
    deadline = time.perf_counter() + _DEADLINE_SECONDS
    while metric(server, *_LOAD):
        if time.perf_counter() > deadline:
            raise server.failure("went on with a flood that had been dropped")
        time.sleep(_POLL_SECONDS)


def time_at(progress: list[tuple[float, float]], work: float) -> float:
    for (start, done), (end, more) in pairwise(progress):
        if work <= more:
            return start + (end - start) * (work - done) / (more - done)
    raise RuntimeError(f"The flood did {progress[-1][1]:.0f} of {work:.0f} tokens in its time.")


def measure(server: Server, body: dict[str, Any], seconds: float, tokens: int) -> dict[str, float]:
    _, chat_work = chat(server, tokens, 0)
    alone_seconds, work = run_flood(server, body, seconds)[-1]
    wait_until_idle(server)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(chat, server, tokens, alone_seconds / 2)
        progress = run_flood(server, body, _DEADLINE_SECONDS, work + chat_work)
        wait, _ = answer.result()
    wait_until_idle(server)
    loss = 1 - alone_seconds / time_at(progress, work + chat_work)
    return {"wait": wait, "loss": loss, "tokens": work, "seconds": alone_seconds}


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=14, help="for each flood alone")
    parser.add_argument("--tokens", type=int, default=4, help="in the chat's reply")
    arguments = parser.parse_args()
    model, results = Subject.named(arguments.model).path, []
    for precision in arguments.precision:
        with Server.selfright(model, precision, arguments.threads) as server:
            server.wait()
            for name, body in floods().items():
                result = measure(server, body, arguments.seconds, arguments.tokens)
                print(
                    "{name}: the chat took {wait:.2f} s, and the flood lost {loss:.1%} of its "
                    "speed ({tokens:.0f} tokens in {seconds:.1f} s alone)".format(
                        name=name, **result
                    ),
                    flush=True,
                )
                results.append({"precision": precision, "flood": name, **result})
    save({"results": results}, arguments.json)
    if any(each["wait"] > _LONGEST_WAIT or each["loss"] >= _GREATEST_LOSS for each in results):
        raise SystemExit(f"The targets are {_LONGEST_WAIT:g} s and under {_GREATEST_LOSS:.0%}.")


if __name__ == "__main__":
    main()
