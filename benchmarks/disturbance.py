"""Streams that note when each token comes, and kills that interrupt them."""

from __future__ import annotations

import http.client
import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psutil

from benchmarks.servers import COMPLETIONS, Server

READ_SECONDS = 60  # a waiting stream gets a comment every 5 s
# A token that comes this soon after a kill was made before it: no worker starts so fast. With less,
# one that a busy machine delivers late would pass for a resumption.
_IN_FLIGHT_SECONDS = 0.25


@dataclass
class Stream:
    prompt: list[int]
    length: int
    seed: int = 0
    hang_up_after: int | None = None  # tokens
    hang_up: threading.Event = field(default_factory=threading.Event)
    tokens: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    problem: str | None = None

    @property
    def under_way(self) -> bool:
        """It has begun, and has more to come than could already be in flight."""
        return not self.problem and 0 < len(self.tokens) < (self.hang_up_after or self.length) - 2

    def run(self, server: Server) -> None:
        try:
            self._read(server)
        except (OSError, LookupError, ValueError, http.client.HTTPException) as error:
            self.problem = f"{type(error).__name__}: {error}"

    def pause_after(self, kill: float) -> float | None:
        """From a kill to the next token. None unless the stream had tokens on both sides of it."""
        later = [at for at in self.arrivals if at > kill + _IN_FLIGHT_SECONDS]
        return later[0] - kill if later and self.arrivals[0] < kill else None

    def _read(self, server: Server) -> None:
        body = {"prompt": self.prompt, "max_tokens": self.length, "seed": self.seed, "top_p": 0.95}
        body |= {"temperature": 1.0, "ignore_eos": True, "stream": True, "return_token_ids": True}
        with server.send(COMPLETIONS, json.dumps(body), READ_SECONDS) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {response.read(300)!r}")
            for line in response:
                if line.startswith(b"data: [DONE]"):
                    break
                if line.startswith(b"data: "):
                    self._note(json.loads(line[6:]))
                if self.hang_up.is_set():
                    return
        if len(self.tokens) != self.length:
            raise ValueError(f"it ended after {len(self.tokens)} of {self.length} tokens")

    def _note(self, event: dict[str, Any]) -> None:
        if "error" in event:
            raise ValueError(event["error"]["message"])
        if tokens := event["choices"][0].get("token_ids"):
            self.tokens += tokens
            self.arrivals.append(time.perf_counter())
        if self.hang_up_after is not None and len(self.tokens) >= self.hang_up_after:
            self.hang_up.set()


def worker_of(server: Server) -> psutil.Process:
    """Waits out a back-off, if there is one."""
    deadline = time.perf_counter() + READ_SECONDS
    while server.process.poll() is None and time.perf_counter() < deadline:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(server.process.pid).children():
                if "selfright.worker.main" in child.cmdline():
                    return child
        time.sleep(0.02)
    raise RuntimeError(f"The server has no worker. Its exit status is {server.process.poll()}.")


def kill_worker(server: Server) -> float:
    """Returns when it was done."""
    worker_of(server).kill()
    return time.perf_counter()
