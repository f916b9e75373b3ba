"""The most tokens and requests a second that one front end can serve, however many replicas.

The front end is one Python process, so it has at most one core. A tiny random model with a real
tokenizer feeds it over HTTP, and each figure is the work done over the CPU time that it used.
"""

from __future__ import annotations

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.options import save
from benchmarks.servers import Server
from benchmarks.subjects import DEFAULT_MODEL, Subject
from benchmarks.workspace import wikitext

_PROMPT_CHARACTERS = 4000  # about a thousand tokens
_LEAST_SECONDS = 0.05  # the system counts CPU time in ticks of 0.01 s


def measure(server: Server, bodies: list[dict[str, Any]], clients: int) -> dict[str, float]:
    def ask(body: dict[str, Any]) -> tuple[int, int]:
        with server.post(body | {"ignore_eos": True}) as response:
            reply = response.read()
        events = [line[6:] for line in reply.splitlines() if line.startswith(b"data: {")]
        usage = json.loads(events[-1] if events else reply)["usage"]
        return usage["completion_tokens"], max(len(events) - 1, 1)

    front_end = psutil.Process(server.process.pid)
    before = sum(front_end.cpu_times()[:2])
    with ThreadPoolExecutor(clients) as pool:
        tokens, events = map(sum, zip(*pool.map(ask, bodies), strict=True))
    seconds = sum(front_end.cpu_times()[:2]) - before
    if seconds < _LEAST_SECONDS:
        sys.exit(f"{seconds:.2f} s of CPU time is too little. Raise --clients or --tokens.")
    return {
        "tokens": tokens / seconds,
        "requests": len(bodies) / seconds,
        "tokens_an_event": tokens / events,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer")
    parser.add_argument("--clients", type=int, default=64, help="at once")
    parser.add_argument("--tokens", type=int, default=400, help="in each long reply")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    clients, text = arguments.clients, wikitext()

    reply = {"prompt": "Hello", "max_tokens": arguments.tokens}
    stream = reply | {"stream": True, "stream_options": {"include_usage": True}}
    prompts = [
        {"prompt": text[index * 100 :][:_PROMPT_CHARACTERS], "max_tokens": 1}
        for index in range(4 * clients)
    ]
    with Server.tiny(Subject.named(arguments.model).path, "--speculative-config", "off") as server:
        server.wait()
        server.complete([1], 2)
        results = {
            "streamed": measure(server, [stream] * clients, clients),
            "whole": measure(server, [reply] * clients, clients),
            "prompts": measure(server, prompts, clients),
        }
    print(
        "Streamed: {tokens:,.0f} tokens/s, at {tokens_an_event:.1f} to an event".format(
            **results["streamed"]
        )
    )
    print(f"Not streamed: {results['whole']['tokens']:,.0f} tokens/s")
    requests = results["prompts"]["requests"]
    print(f"Prompts of {_PROMPT_CHARACTERS} characters: {requests:,.0f} requests/s")
    save(results, arguments.json)


if __name__ == "__main__":
    main()
