"""Starts and stops the servers under measurement, and sends them completions."""

from __future__ import annotations

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_MODEL = "bench"
_START_SECONDS = 600
_REQUEST_SECONDS = 1800


class Server:
    """A process that listens on loopback. It starts at once; `wait` blocks until it is healthy."""

    def __init__(self, name: str, command: list[str], env: dict[str, str] | None = None) -> None:
        self.name = name
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.launched = time.perf_counter()
        self.process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(self.port)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
        )

    @classmethod
    def selfright(cls, model: Path, precision: str, threads: int, *flags: str) -> Server:
        command = [sys.executable, "-m", "selfright", "serve", str(model), *flags]
        command += ["--served-model-name", _MODEL, "--enable-prompt-tokens-details"]
        if precision != "default":
            command += ["--quantization", precision]
        return cls("selfright", command, {"OMP_NUM_THREADS": str(threads)})

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        self._log.close()

    def wait(self) -> None:
        while self.process.poll() is None and time.perf_counter() < self.launched + _START_SECONDS:
            try:
                if self._request("GET", "/health", None)[0] == 200:
                    return
            except OSError:
                pass
            time.sleep(0.02)
        raise self._failure("did not start")

    def complete(self, prompt: list[int], tokens: int, seed: int = 0) -> dict[str, Any]:
        """Generates exactly `tokens` tokens, and returns the reply's usage.

        llama.cpp keeps its default top_k of 40, which can only make its sampling cheaper.
        """
        body = {"model": _MODEL, "prompt": prompt, "max_tokens": tokens, "seed": seed}
        body |= {"temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
        status, reply = self._request("POST", "/v1/completions", json.dumps(body))
        if status != 200:
            raise self._failure(f"answered HTTP {status}: {reply[:500]!r}")
        usage = json.loads(reply)["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise self._failure(f"was asked for {len(prompt)} + {tokens} tokens, and did {usage}")
        return usage

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=_REQUEST_SECONDS)
        try:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def _failure(self, what: str) -> RuntimeError:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        return RuntimeError(f"{self.name} {what}. Its last output:\n{log}")
