"""The most tokens and requests a second that one front end can serve, however many replicas.

The front end is one Python process, so it has at most one core. Each figure is the work done over
the CPU time that it used, with a real tokenizer.

For `chat` and `completions`, a fake worker makes a step only when every client has had the last, so
each token has an event and a write of its own. For `paced` it keeps to `--rate`, and a front end
that falls behind puts several tokens in an event. A tiny random model feeds the other parts.
"""

from __future__ import annotations

import argparse
import json
import os
import selectors
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, BinaryIO

import psutil

from benchmarks.fake_worker import order
from benchmarks.options import save
from benchmarks.servers import COMPLETIONS, Server
from benchmarks.subjects import DEFAULT_MODEL, Subject
from benchmarks.workspace import wikitext

_STREAMS: dict[str, tuple[str, dict[str, Any]]] = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}]}),
    "completions": (COMPLETIONS, {"prompt": "Hello"}),
}
_WITH_FAKE_WORKER = [*_STREAMS, "paced"]
_PARTS = [*_WITH_FAKE_WORKER, "whole", "prompts"]
_STREAMED = "Streamed {kind}: {tokens:,.0f} tokens/s, and {with_requests:,.0f} with their requests"
_PACED = (
    "Offered {rate:,.0f} tokens/s: {tokens:,.0f} by the clock and {cpu_tokens:,.0f} by CPU time, "
    "at {tokens_an_event:.1f} to an event. The streams ended {lag:.2f} s after the last step"
)
_REPLY = " The quick brown fox jumps over the lazy dog, and then it sleeps."
_PROMPT_CHARACTERS = 4000  # about a thousand tokens
_LEAST_SECONDS = 0.05  # the system counts CPU time in ticks of 0.01 s
_WAIT_SECONDS = 60
_LAST_CHUNK = b"\r\n0\r\n\r\n"


class CpuClock:
    def __init__(self, server: Server) -> None:
        self._process = psutil.Process(server.process.pid)
        self._began = sum(self._process.cpu_times()[:2])

    def seconds(self) -> float:
        seconds = sum(self._process.cpu_times()[:2]) - self._began
        if seconds < _LEAST_SECONDS:
            sys.exit(f"{seconds:.2f} s of CPU time is too little. Raise --clients or --tokens.")
        return float(seconds)


@contextmanager
def with_fake_worker(model: Path, clients: int) -> Iterator[tuple[Server, BinaryIO]]:
    """And the pipe that takes the worker's orders."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := f"{folder}/orders")
        command = [sys.executable, "-m", "benchmarks.fake_worker", "serve", pipe, str(model)]
        with (
            open(pipe, "r+b", buffering=0) as orders,
            Server("selfright", [*command, "--max-num-seqs", str(clients)]) as server,
        ):
            server.wait()
            yield server, orders


def read_to(client: socket.socket, ending: bytes, received: bytes = b"") -> bytes:
    while not received.endswith(ending):
        if not (more := client.recv(1 << 16)):
            sys.exit(f"A stream broke off after {received[-500:]!r}.")
        received += more
    return received


@contextmanager
def open_streams(
    server: Server, kind: str, clients: int, tokens: int
) -> Iterator[list[socket.socket]]:
    """The last first: a reader that woke for each write would keep taking the server's core."""
    path, prompt = _STREAMS[kind]
    options = {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps(prompt | options)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    with ExitStack() as closing:
        sockets = []
        for _ in range(clients):
            client = socket.create_connection(("127.0.0.1", server.port), _WAIT_SECONDS)
            sockets.append(closing.enter_context(client))
            client.sendall((head + body).encode())
        for client in sockets:
            if not (answered := client.recv(1 << 16)).startswith(b"HTTP/1.1 200"):
                raise server.failure(f"answered {answered[:500]!r}")
        yield sockets[::-1]


def reply_tokens(server: Server, count: int) -> list[int]:
    with server.send("/tokenize", json.dumps({"prompt": _REPLY})) as response:
        return list(islice(cycle(json.load(response)["tokens"]), count))


def read_ending(client: socket.socket, tokens: int, earlier: bytes = b"") -> bytes:
    if b'"completion_tokens":%d,' % tokens not in (whole := read_to(client, _LAST_CHUNK, earlier)):
        sys.exit(f"A stream of {tokens} tokens ended with {whole[-500:]!r}.")
    return whole


def stream(
    server: Server, orders: BinaryIO, kind: str, clients: int, tokens: int
) -> dict[str, float]:
    """Tokens a second of CPU time: while the streams run, and with taking their requests in."""
    *reply, last = reply_tokens(server, tokens)
    overall = CpuClock(server)
    with open_streams(server, kind, clients, tokens) as sockets:
        streaming = CpuClock(server)
        for token in reply:
            orders.write(order(token, clients))
            for client in sockets:
                while b"data: " not in read_to(client, b"\n\n\r\n"):  # a comment
                    pass
        orders.write(order(last, clients))
        for client in sockets:
            read_ending(client, tokens)
        count = clients * tokens
        return {"tokens": count / streaming.seconds(), "with_requests": count / overall.seconds()}


def keep_pace(
    server: Server, orders: BinaryIO, rate: float, clients: int, tokens: int
) -> dict[str, float]:
    """Chats from a worker that waits for nobody, by the wall clock."""
    reply = reply_tokens(server, tokens)
    with open_streams(server, "chat", clients, tokens) as sockets:
        received = {client: bytearray() for client in sockets}
        clock, began = CpuClock(server), time.perf_counter()
        with selectors.DefaultSelector() as selector:
            for client in sockets:
                selector.register(client, selectors.EVENT_READ, client)
            for step, token in enumerate(reply):
                for key, _ in selector.select(0):
                    received[key.data] += key.data.recv(1 << 16)
                time.sleep(max(began + step * clients / rate - time.perf_counter(), 0))
                orders.write(order(token, clients))
        last_step = time.perf_counter()
        replies = [read_ending(client, tokens, bytes(received[client])) for client in sockets]
        ended, count = time.perf_counter(), clients * tokens
        return {
            "tokens": count / (ended - began),
            "cpu_tokens": count / clock.seconds(),
            "lag": ended - last_step,
            "tokens_an_event": count / sum(each.count(b'"delta":{"content"') for each in replies),
        }


def answer(server: Server, bodies: list[dict[str, Any]], clients: int) -> dict[str, float]:
    def ask(body: dict[str, Any]) -> int:
        with server.post(body | {"ignore_eos": True}) as response:
            return int(json.load(response)["usage"]["completion_tokens"])

    clock = CpuClock(server)
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(ask, bodies))
    seconds = clock.seconds()
    return {"tokens": tokens / seconds, "requests": len(bodies) / seconds}


def measure_streams(model: Path, kinds: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    results, size = {}, (arguments.clients, arguments.tokens)
    with with_fake_worker(model, arguments.clients) as (server, orders):
        for kind in kinds:
            rounds = [
                keep_pace(server, orders, arguments.rate, *size)
                if kind == "paced"
                else stream(server, orders, kind, *size)
                for _ in range(arguments.rounds)
            ]
            results[kind] = {name: median(each[name] for each in rounds) for name in rounds[0]}
            line = _PACED if kind == "paced" else _STREAMED
            print(line.format(kind=kind, rate=arguments.rate, **results[kind]))
    return results


def measure_replies(model: Path, kinds: list[str], arguments: argparse.Namespace) -> dict[str, Any]:
    results, clients = {}, arguments.clients
    with Server.tiny(model, "--speculative-config", "off") as server:
        server.wait()
        server.complete([1], 2)
        if "whole" in kinds:
            reply = {"prompt": "Hello", "max_tokens": arguments.tokens}
            results["whole"] = answer(server, [reply] * clients, clients)
            print(f"Not streamed: {results['whole']['tokens']:,.0f} tokens/s")
        if "prompts" in kinds:
            text = wikitext()
            prompts = [
                {"prompt": text[index * 100 :][:_PROMPT_CHARACTERS], "max_tokens": 1}
                for index in range(clients)
            ]
            results["prompts"] = answer(server, prompts, clients)
            requests = results["prompts"]["requests"]
            print(f"Prompts of {_PROMPT_CHARACTERS} characters: {requests:,.0f} requests/s")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer and template")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--clients", type=int, default=256, help="at once")
    parser.add_argument("--tokens", type=int, default=400, help="in each long reply")
    parser.add_argument("--rounds", type=int, default=3, help="of each kind of stream")
    parser.add_argument("--rate", type=float, default=25_000, help="tokens/s, for `paced`")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    model, results = Subject.named(arguments.model).path, {}
    if streams := [part for part in arguments.parts if part in _WITH_FAKE_WORKER]:
        results |= measure_streams(model, streams, arguments)
    if others := [part for part in arguments.parts if part not in _WITH_FAKE_WORKER]:
        results |= measure_replies(model, others, arguments)
    save(results, arguments.json)


if __name__ == "__main__":
    main()
