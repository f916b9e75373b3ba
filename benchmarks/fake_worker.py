"""A server whose worker computes nothing, and makes a step only when it is told to.

`python -m benchmarks.fake_worker serve PIPE MODEL ...` is `selfright serve MODEL ...` with this
module as its worker, and both on one core. Each `order` written to the pipe makes one step.
"""

from __future__ import annotations

import json
import os
import socket
import struct
import sys
from pathlib import Path

from selfright.protocol.framing import FramedSocket
from selfright.protocol.messages import Ready, Settled, Start, Stats, Step, Submit, ToWorker, Update
from selfright.protocol.progress import ProgressPage

_ORDER = struct.Struct("<II")
_CONTEXT = 8192


def order(token: int, sequences: int) -> bytes:
    """Once the worker has that many sequences, it gives each of them this token."""
    return _ORDER.pack(token, sequences)


def work(pipe: str, socket_fd: int, progress_fd: int) -> None:
    link = FramedSocket[ToWorker](socket.socket(fileno=socket_fd), ToWorker, blocking=True)
    progress = ProgressPage(progress_fd)
    start = link.read()[0]
    assert isinstance(start, Start)
    config = json.loads((Path(start.config.model) / "config.json").read_text())
    settled = Settled(isa="portable", threads=1, max_model_len=_CONTEXT, pages=1 << 20, states=0)
    link.send(Ready(settled, config["vocab_size"], model_config=config))
    running: dict[int, tuple[int, int]] = {}  # the tokens that each has, and that it wants
    with open(pipe, "rb") as orders:
        while given := orders.read(_ORDER.size):
            token, sequences = _ORDER.unpack(given)
            while len(running) < sequences and link.open:
                for message in link.read():
                    if isinstance(message, Submit):
                        running |= {s.id: (0, s.sampling.max_tokens) for s in message.sequences}
            updates = [
                Update(id_, has, [token], finish="length" if has + 1 == wants else None)
                for id_, (has, wants) in running.items()
            ]
            running = {
                i: (has + 1, wants) for i, (has, wants) in running.items() if has + 1 < wants
            }
            progress.advance()
            stats = Stats(running=len(running), tokens=len(updates), step_seconds=0.01)
            link.send(Step(updates, stats))
    while link.read():
        pass


def serve(pipe: str, *arguments: str) -> None:
    from selfright.cli.main import main
    from selfright.frontend.processes import local
    from selfright.system.children import module_command

    def command(_: str, *fds: object) -> list[str]:
        return module_command("benchmarks.fake_worker", "work", pipe, *fds[:2])

    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    vars(local)["module_command"] = command
    sys.argv = ["selfright", "serve", *arguments]
    sys.exit(main())


if __name__ == "__main__":
    role, pipe, *rest = sys.argv[1:]
    if role == "serve":
        serve(pipe, *rest)
    else:
        work(pipe, *map(int, rest))
