"""How soon `selfright chat` starts a reply, and a live chat's first token during a stored batch.

The batch goes through OpenAI's SDK, and its server is killed with SIGKILL on the way.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import openai
import psutil

from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.subjects import Subject
from benchmarks.workspace import wikitext

_CHAT = "/v1/chat/completions"
_DEADLINE_SECONDS = 1800


def chat_start(model: str, precision: str, threads: int) -> dict[str, float]:
    """From the launch to the reply's first byte; and how many of its processes outlive it."""
    command = [sys.executable, "-m", "selfright", "chat", model, "-q", "Hi", "--max-tokens", "8"]
    command += ["--threads", str(threads)]
    command += [] if precision == "default" else ["--quantization", precision]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    launched = time.perf_counter()
    with psutil.Popen(command, **pipes) as chat:
        first = chat.stdout.read(1)
        seconds = time.perf_counter() - launched
        children = chat.children(recursive=True)
        chat.stdout.read()
        if chat.wait(_DEADLINE_SECONDS) or not first:
            raise RuntimeError(f"selfright chat failed:\n{chat.stderr.read().decode()}")
        return {"seconds": seconds, "left_behind": sum(map(_is_alive, children))}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Texts:
    """Consecutive runs of words, so that no prompt is in the cache."""

    def __init__(self) -> None:
        self._words = (word for word in wikitext().split() if word.isalpha())

    def chat(self, words: int) -> list[Any]:
        return [{"role": "user", "content": " ".join(next(self._words) for _ in range(words))}]


def first_token_seconds(client: openai.OpenAI, messages: list[Any]) -> float:
    began = time.perf_counter()
    with client.chat.completions.create(
        model="", messages=messages, max_tokens=1, stream=True
    ) as stream:
        next(iter(stream))
        return time.perf_counter() - began


def batch_through_a_kill(
    model: Path, precision: str, arguments: argparse.Namespace, folder: str
) -> dict[str, Any]:
    def launch() -> Server:
        return Server.selfright(model, precision, arguments.threads, "--batch-dir", folder)

    def connect(server: Server) -> openai.OpenAI:
        server.wait()
        url = f"http://127.0.0.1:{server.port}/v1"
        return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

    def chat_until(client: openai.OpenAI, answered: int) -> Any:
        """Live chats arrive at random moments, about one a second."""
        while time.monotonic() < deadline:
            time.sleep(rng.uniform(0.5, 1.5))
            now = client.batches.retrieve(batch.id)
            done = now.request_counts and now.request_counts.completed >= answered
            if done or now.status not in ("validating", "in_progress"):
                return now
            busy.append(first_token_seconds(client, texts.chat(12)))
        raise RuntimeError("The batch did not end in time.")

    texts, rng, count = Texts(), random.Random(0), arguments.requests
    deadline = time.monotonic() + _DEADLINE_SECONDS
    busy: list[float] = []
    lines = [
        {"custom_id": str(n), "method": "POST", "url": _CHAT}
        | {"body": {"messages": texts.chat(arguments.words), "max_tokens": arguments.output}}
        for n in range(count)
    ]
    with launch() as server, connect(server) as client:
        idle = [first_token_seconds(client, texts.chat(12)) for _ in range(10)][1:]
        data = "".join(json.dumps(line) + "\n" for line in lines).encode()
        file = client.files.create(file=("requests.jsonl", data), purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
        )
        at_the_kill = chat_until(client, count // 3)
        server.process.kill()
    with launch() as server, connect(server) as client:
        ended = chat_until(client, count + 1)
        rows = client.files.content(ended.output_file_id).content.splitlines()
    if at_the_kill.status != "in_progress":
        raise RuntimeError("The batch ended before the kill. Give it more --requests.")
    return {
        "answered_at_the_kill": at_the_kill.request_counts.completed,
        "each_once": [json.loads(row)["custom_id"] for row in rows] == [*map(str, range(count))],
        "idle": median(idle),
        "busy_median": median(busy),
        "busy_longest": max(busy),
        "live_chats": len(busy),
    }


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument(
        "--starts", type=int, default=5, help="of chat, after one that is not timed"
    )
    parser.add_argument("--requests", type=int, default=500, help="in the batch; 0 skips it")
    parser.add_argument("--words", type=int, default=6, help="in each of its prompts")
    parser.add_argument("--output", type=int, default=4, help="tokens in each of its replies")
    arguments = parser.parse_args()
    model, results = Subject.named(arguments.model).path, []
    for precision in arguments.precision:
        result: dict[str, Any] = {"precision": precision}
        if arguments.starts:
            runs = range(arguments.starts + 1)
            starts = [chat_start(str(model), precision, arguments.threads) for _ in runs][1:]
            seconds = [start["seconds"] for start in starts]
            left = sum(start["left_behind"] for start in starts)
            result["chat"] = {"seconds": seconds, "left_behind": left}
            print(
                f"{precision}: chat starts its reply in {median(seconds):.2f} s at the median "
                f"({min(seconds):.2f} to {max(seconds):.2f}), and leaves {left} processes behind",
                flush=True,
            )
        if arguments.requests:
            with tempfile.TemporaryDirectory() as folder:
                result["batch"] = batch_through_a_kill(model, precision, arguments, folder)
            print(
                "{precision}: killed at {answered_at_the_kill} of {requests} answers; each "
                "custom_id appears once: {each_once}. The first token of {live_chats} live chats "
                "took {busy_median:.2f} s at the median and {busy_longest:.2f} s at most, against "
                "{idle:.2f} s when idle".format(
                    precision=precision, requests=arguments.requests, **result["batch"]
                )
            )
        results.append(result)
    save({"results": results}, arguments.json)


if __name__ == "__main__":
    main()
