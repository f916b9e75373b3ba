"""The longest wait for /health and /metrics while the server handles the largest requests.

The model is tiny and random, so that the front end has all of the work.
"""

from __future__ import annotations

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.options import save
from benchmarks.servers import COMPLETIONS, Server
from benchmarks.subjects import DEFAULT_MODEL, Subject


def loads() -> dict[str, tuple[str, int, dict[str, Any]]]:
    """Each one's route, the status that it must get, and its fields."""
    tools = [{"type": "function", "function": {"name": f"tool{i}"}} for i in range(2048)]
    hello = [{"role": "user", "content": "Hello"}]
    values = [f"value {number}" for number in range(20_000)]
    return {
        "a 20 MB prompt": (COMPLETIONS, 400, {"prompt": "Some ordinary words. " * 10**6}),
        "4 million token ids": (COMPLETIONS, 400, {"prompt": [1234] * 4_000_000}),
        "32,768 messages": ("/tokenize", 200, {"prompt": None, "messages": hello * 32768}),
        "2,048 tools": ("/tokenize", 200, {"prompt": None, "messages": hello, "tools": tools}),
        "4,096 stop strings": (COMPLETIONS, 200, {"stop": [f"<{i}>" for i in range(4096)]}),
        "2,048 prompts": (COMPLETIONS, 200, {"prompt": [[5 + i] for i in range(2048)]}),
        "16,384 choices": (COMPLETIONS, 200, {"n": 16384, "temperature": 0}),
        "an enum of 20,000 values": (COMPLETIONS, 200, {"guided_json": {"enum": values}}),
    }


def longest_wait(server: Server, path: str, status: int, fields: dict[str, Any]) -> float:
    body = json.dumps({"prompt": "a", "max_tokens": 1} | fields).encode()
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        load = pool.submit(server.status, path, body)
        while not (waits and load.done()):
            for probe in ("/health", "/metrics"):
                began = time.perf_counter()
                if server.status(probe) != 200:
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
    results = {}
    with Server.tiny(Subject.named(arguments.model).path) as server:
        server.wait()
        for name, load in loads().items():
            results[name] = longest_wait(server, *load)
            print(f"{results[name] * 1000:5.0f} ms at most, under {name}")
    save(results, arguments.json)


if __name__ == "__main__":
    main()
