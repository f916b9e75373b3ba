"""The longest wait for /health and /metrics while the server handles the largest requests.

The model is tiny and random, so that the front end has all of the work.
"""

from __future__ import annotations

import argparse
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.engine_overhead import TINY
from benchmarks.options import save
from benchmarks.servers import Server
from benchmarks.subjects import DEFAULT_MODEL, Subject

_COMPLETIONS = "/v1/completions"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def loads() -> dict[str, tuple[str, int, dict[str, Any]]]:
    """Each one's route, the status that it must get, and its fields."""
    tools = [{"type": "function", "function": {"name": f"tool{i}"}} for i in range(2048)]
    hello = [{"role": "user", "content": "Hello"}]
    values = [f"value {number}" for number in range(20_000)]
    return {
        "a 20 MB prompt": (_COMPLETIONS, 400, {"prompt": "Some ordinary words. " * 10**6}),
        "4 million token ids": (_COMPLETIONS, 400, {"prompt": [1234] * 4_000_000}),
        "32,768 messages": ("/tokenize", 200, {"prompt": None, "messages": hello * 32768}),
        "2,048 tools": ("/tokenize", 200, {"prompt": None, "messages": hello, "tools": tools}),
        "4,096 stop strings": (_COMPLETIONS, 200, {"stop": [f"<{i}>" for i in range(4096)]}),
        "2,048 prompts": (_COMPLETIONS, 200, {"prompt": [[5 + i] for i in range(2048)]}),
        "16,384 choices": (_COMPLETIONS, 200, {"n": 16384, "temperature": 0}),
        "an enum of 20,000 values": (_COMPLETIONS, 200, {"guided_json": {"enum": values}}),
    }


def status_of(server: Server, path: str, body: bytes | None = None) -> int:
    try:
        with _DIRECT.open(f"http://127.0.0.1:{server.port}{path}", body, timeout=600) as reply:
            reply.read()
            return reply.status
    except urllib.error.HTTPError as error:
        return error.code


def longest_wait(server: Server, path: str, status: int, fields: dict[str, Any]) -> float:
    body = json.dumps({"prompt": "a", "max_tokens": 1} | fields).encode()
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(status_of, server, path, body)
        while not (waits and load.done()):
            for probe in ("/health", "/metrics"):
                began = time.perf_counter()
                if status_of(server, probe) != 200:
                    raise RuntimeError(f"{probe} failed.")
                waits.append(time.perf_counter() - began)
            time.sleep(0.02)
    if load.result() != status:
        raise RuntimeError(f"{path} answered {load.result()}, and not {status}.")
    return max(waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="for its tokenizer")
    parser.add_argument("--json", type=Path, help="also write the results here")
    arguments = parser.parse_args()
    overrides = {name: value for name, value in TINY.items() if name != "vocab_size"}
    flags = ["--load-format", "dummy", "--hf-overrides", json.dumps(overrides)]
    results = {}
    with Server.selfright(Subject.named(arguments.model).path, "default", 1, *flags) as server:
        server.wait()
        for name, load in loads().items():
            results[name] = longest_wait(server, *load)
            print(f"{results[name] * 1000:5.0f} ms at most, under {name}")
    save(results, arguments.json)


if __name__ == "__main__":
    main()
