"""Installs the committed project as a user would, and has each installation serve a chat.

Once from a built wheel and once from a git+file:// URL, each into a clean environment outside the
checkout. Both compile the kernels, so this takes a few minutes.
"""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_MEGABYTES = 250
START_SECONDS = 600  # it may have to download the model


def run(*command: object, cwd: Path) -> None:
    subprocess.run([str(word) for word in command], cwd=cwd, check=True, timeout=1800)


def chat(environment: Path) -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    question = {"role": "user", "content": "What is the capital of France?"}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions",
        json.dumps({"model": MODEL, "messages": [question], "temperature": 0}).encode(),
        {"Content-Type": "application/json"},
    )
    command = [environment / "bin/selfright", "serve", MODEL, "--host", "127.0.0.1"]
    server = subprocess.Popen([*command, "--port", str(port)], cwd=environment)
    try:
        deadline = time.monotonic() + START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                with urllib.request.urlopen(request, timeout=60) as reply:
                    return str(json.load(reply)["choices"][0]["message"]["content"])
            except OSError:
                time.sleep(0.2)
        sys.exit("The installed server did not answer.")
    finally:
        server.terminate()
        server.wait(60)


def check(label: str, requirement: object, folder: Path) -> None:
    environment = folder / label
    run(sys.executable, "-m", "venv", environment, cwd=folder)
    run(environment / "bin/pip", "install", "--quiet", requirement, cwd=folder)
    files = (path for path in environment.rglob("*") if path.is_file() and not path.is_symlink())
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    answer = chat(environment)
    print(f"{label}: {megabytes:.0f} MB installed; it says {answer!r}")
    if "Paris" not in answer or megabytes >= MOST_MEGABYTES:
        sys.exit(f"Wanted Paris, in under {MOST_MEGABYTES} MB.")
    if list(environment.glob("lib/*/site-packages/torch")):
        sys.exit("The core install brought torch.")


def main() -> None:
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", "--quiet", CHECKOUT, "source", cwd=folder)
        # This makes the wheel from the source archive, and so checks that too.
        run(sys.executable, "-m", "build", "--outdir", "dist", "source", cwd=folder)
        check("wheel", next(folder.glob("dist/*.whl")), folder)
        check("git", f"git+{CHECKOUT.as_uri()}", folder)


if __name__ == "__main__":
    main()
