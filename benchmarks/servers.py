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

COMPLETIONS = "/v1/completions"
# Kernels that take no time leave the engine's own in plain view.
TINY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
}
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
    def selfright(
        cls, model: Path, precision: str, threads: int, *flags: str, installed: Path | None = None
    ) -> Server:
        """`installed` is the environment of another version, which shares no weights with ours."""
        python, env = sys.executable, {"OMP_NUM_THREADS": str(threads)}
        if installed:
            python = str(installed / "bin/python")
            env |= {"SELFRIGHT_CACHE_DIR": str(installed / "weights"), "PYTHONPATH": ""}
        command = [python, "-m", "selfright", "serve", str(model), *flags]
        command += ["--served-model-name", _MODEL, "--enable-prompt-tokens-details"]
        if precision != "default":
            command += ["--quantization", precision]
        return cls("selfright", command, env)

    @classmethod
    def tiny(cls, model: Path, *flags: str) -> Server:
        """A tiny random model with this one's tokenizer, so that the front end has all the work."""
        shape = ("--load-format", "dummy", "--hf-overrides", json.dumps(TINY))
        return cls.selfright(model, "default", 1, *shape, *flags)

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
                if self.status("/health") == 200:
                    return
            except OSError:
                pass
            time.sleep(0.02)
        raise self.failure("did not start")

    def complete(self, prompt: list[int], tokens: int, seed: int = 0) -> dict[str, Any]:
        """Generates exactly `tokens` tokens, and returns the reply's usage.

        llama.cpp keeps its default top_k of 40, which can only make its sampling cheaper.
        """
        body = {"prompt": prompt, "max_tokens": tokens, "seed": seed}
        body |= {"temperature": 1.0, "top_p": 0.95, "ignore_eos": True}
        with self.post(body) as response:
            usage = json.load(response)["usage"]
        if (usage["prompt_tokens"], usage["completion_tokens"]) != (len(prompt), tokens):
            raise self.failure(f"was asked for {len(prompt)} + {tokens} tokens, and did {usage}")
        return usage

    def drafted(self) -> float:
        """How many draft tokens Selfright has accepted so far."""
        with self.send("/metrics") as response:
            lines = response.read().decode().splitlines()
        counter = "vllm:spec_decode_num_accepted_tokens_total{"
        return sum(float(line.split()[-1]) for line in lines if line.startswith(counter))

    def post(self, body: dict[str, Any]) -> http.client.HTTPResponse:
        """A completion that must be accepted."""
        response = self.send(COMPLETIONS, json.dumps({"model": _MODEL, **body}))
        if response.status != 200:
            with response:
                raise self.failure(f"answered HTTP {response.status}: {response.read(500)!r}")
        return response

    def status(
        self, path: str, body: str | bytes | None = None, seconds: float = _REQUEST_SECONDS
    ) -> int:
        with self.send(path, body, seconds) as response:
            response.read()
            return response.status

    def send(
        self, path: str, body: str | bytes | None = None, seconds: float = _REQUEST_SECONDS
    ) -> http.client.HTTPResponse:
        """A GET, or with a body a POST. Closing the response closes its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=seconds)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection.getresponse()

    def failure(self, what: str) -> RuntimeError:
        self._log.seek(0)
        log = self._log.read()[-3000:].decode(errors="replace")
        return RuntimeError(f"{self.name} {what}. Its last output:\n{log}")
