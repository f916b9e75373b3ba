"""A program that serves on loopback, for as long as a `with` block lasts."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager

from scripts.vllm_check.workspace import SOURCE, environment

_START_SECONDS = 180


@contextmanager
def serving(command, variables=None, announcement="Serving "):
    """Its own log says that it is up: an answer on the port could be another program's."""
    with tempfile.NamedTemporaryFile("w+", errors="replace") as log:
        with open(log.name, "a") as output:
            process = subprocess.Popen(
                [*map(os.fspath, command), "--host", "127.0.0.1"],
                cwd=SOURCE,
                env=environment() | (variables or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline, text = time.monotonic() + _START_SECONDS, ""
            while announcement not in (text := text + log.read()):
                if process.poll() is not None or time.monotonic() > deadline:
                    last = (text + log.read()).strip().splitlines()[-1:]
                    raise RuntimeError(f"The server did not start: {''.join(last)}")
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
            try:
                process.wait(40)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
