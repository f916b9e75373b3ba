"""How soon a long prompt reaches its first token after a full restart, from the tier on disk."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.options import common_parser, save
from benchmarks.servers import Server
from benchmarks.subjects import Subject
from benchmarks.workloads import Prompts


def first_token(server: Server, prompt: list[int]) -> tuple[float, int]:
    """Seconds, and the tokens that were cached."""
    began = time.perf_counter()
    usage = server.complete(prompt, 1)
    return time.perf_counter() - began, usage["prompt_tokens_details"]["cached_tokens"]


def drop_from_memory(folder: Path) -> None:
    """So that the next start reads the disk itself."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = common_parser(__doc__, ["default"])
    parser.add_argument("--rounds", type=int, default=3, help="prompts")
    parser.add_argument("--context", type=int, default=3000, help="their tokens")
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    arguments = parser.parse_args()
    subject, results = Subject.named(arguments.model), []
    source = Prompts(subject.path)
    print(f"{subject.name}: seconds to the first token of a {arguments.context}-token prompt")
    print("  weights     cold  on disk  cached   sooner")
    for precision in arguments.precision:
        prompts, runs = [source.take(arguments.context) for _ in range(arguments.rounds)], []
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            flags = "--kv-offloading-size", "16", "--kv-offloading-dir", folder
            for _ in range(2):
                drop_from_memory(Path(folder))
                with Server.selfright(subject.path, precision, arguments.threads, *flags) as server:
                    server.wait()
                    runs.append([first_token(server, prompt) for prompt in prompts])
        cold, warm = (median(seconds for seconds, _ in run) for run in runs)
        cached = min(tokens for _, tokens in runs[1])
        print(f"  {precision:8}{cold:8.2f}{warm:9.2f}{cached:8}{cold / warm:8.1f}x")
        results.append({"precision": precision, "cold": runs[0], "on_disk": runs[1]})
    save({"model": subject.name, "threads": arguments.threads, "results": results}, arguments.json)


if __name__ == "__main__":
    main()
