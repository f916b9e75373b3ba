"""`selfright map` labels passages of WikiText from a CSV.

resume: it is killed at three random rows, and must end with an undisturbed run's bytes.
memory: the peak of each of its processes, for a table and for one ten times as long.
speed: against a script that uses `LLM.chat`, as whole processes in alternating rounds.
"""

from __future__ import annotations

import argparse
import csv
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.options import save
from benchmarks.workspace import note, run, wikitext

PROMPT, CHOICES = "History or sport? {text}", ["history", "sport"]
SYSTEM = "Label the text."
WORDS = 8  # in each row
SCRIPT = f"""
import csv, sys
from selfright import LLM, SamplingParams
from selfright.sampling_params import StructuredOutputsParams

model, source, target = sys.argv[1:]
rows = list(csv.DictReader(open(source)))
system = dict(role="system", content={SYSTEM!r})
chats = [[system, dict(role="user", content={PROMPT!r}.format(**row))] for row in rows]
labels = StructuredOutputsParams(choice={CHOICES!r})
outputs = LLM(model).chat(chats, SamplingParams(temperature=0, structured_outputs=labels))
with open(target, "w") as file:
    writer = csv.writer(file, lineterminator="\\n")
    writer.writerow(["id", "text", "result", "error"])
    writer.writerows([*row.values(), o.outputs[0].text, ""] for row, o in zip(rows, outputs))
"""


def write_table(path: Path, rows: int) -> Path:
    words, draw = wikitext().replace("<unk>", "it").split(), random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        for row in range(rows):
            start = draw.randrange(len(words) - WORDS)
            writer.writerow([f"{row:07}", " ".join(words[start : start + WORDS])])
    return path


def command(options: argparse.Namespace, source: Path, target: Path) -> list[str]:
    task = ["--system", SYSTEM, "--prompt", PROMPT, "--choice", *CHOICES]
    files = ["-i", str(source), "-o", str(target)]
    return [sys.executable, "-m", "selfright", "map", options.model, *files, *task, *options.flags]


def resume(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    source = write_table(folder / "in.csv", options.rows)
    calm, killed = folder / "calm.csv", folder / "killed.csv"
    progress, kills = Path(f"{killed}.progress"), []
    run(*command(options, source, calm))

    def saved() -> int:
        return progress.read_bytes().count(b"\n") if progress.exists() else 0

    # Rows finish many at a time, so a kill nearer the end could come too late.
    for point in sorted(random.Random(options.seed).sample(range(1, options.rows * 3 // 4), 3)):
        point, deadline = max(point, saved() + 1), time.monotonic() + 3600
        with subprocess.Popen(command(options, source, killed), stderr=subprocess.DEVNULL) as job:
            while saved() < point and job.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            job.kill()
        if not point <= saved() < options.rows:
            sys.exit(f"The job was to be killed at row {point}, but has {saved()}.")
        kills.append(saved())
        note(f"Killed with {saved()} rows saved")
    run(*command(options, source, killed))
    if killed.read_bytes() != calm.read_bytes():
        sys.exit(f"Killed at rows {kills}, the job ended with another table.")
    labels = [row["result"] for row in csv.DictReader(calm.read_text().splitlines())]
    return {"killed_at": kills, "labels": {label: labels.count(label) for label in CHOICES}}


def peaks(words: list[str]) -> dict[str, float]:
    """In MiB: the command's own process, and the sum with all of its children."""
    highest: dict[int, int] = {}
    with subprocess.Popen(words, stderr=subprocess.DEVNULL) as job:
        parent, deadline = psutil.Process(job.pid), time.monotonic() + 3600
        while job.poll() is None and time.monotonic() < deadline:
            with suppress(psutil.Error, OSError):
                for process in (parent, *parent.children(recursive=True)):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    for size in re.findall(r"VmHWM:\s*(\d+) kB", status):
                        highest[process.pid] = int(size)
            time.sleep(0.1)
        job.kill()
    if job.returncode:
        sys.exit(f"{' '.join(words)} exited with {job.returncode}.")
    return {"own_mib": highest[job.pid] / 1024, "all_mib": sum(highest.values()) / 1024}


def memory(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    found = {}
    for rows in (options.rows, 10 * options.rows):
        source = write_table(folder / f"{rows}.csv", rows)
        found[rows] = peaks(command(options, source, folder / f"{rows}.out.{options.format}"))
    small, large = found.values()
    return {"rows": found, "ratio": {name: large[name] / small[name] for name in small}}


def speed(options: argparse.Namespace, folder: Path) -> dict[str, Any]:
    source = write_table(folder / "in.csv", options.rows)
    ours, theirs = folder / "map.csv", folder / "chat.csv"

    def seconds(*words: object) -> float:
        started = time.perf_counter()
        run(*words)
        return time.perf_counter() - started

    run(*command(options, write_table(folder / "one.csv", 1), ours))  # fills the disk's caches
    times = [
        (
            seconds(*command(options, source, ours), "--overwrite"),
            seconds(sys.executable, "-c", SCRIPT, options.model, source, theirs),
        )
        for _ in range(options.rounds)
    ]
    if ours.read_bytes() != theirs.read_bytes():
        sys.exit("map and LLM.chat gave different tables.")
    return {"seconds": times, "ratio": statistics.median(chat / own for own, chat in times)}


def main() -> None:
    checks = {check.__name__: check for check in (resume, memory, speed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=2, help="for speed")
    parser.add_argument("--seed", type=int, default=0, help="for resume: where it is killed")
    parser.add_argument("--format", default="parquet", help="for memory: the output's")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options, options_of_map = parser.parse_known_args()
    if options_of_map and options.check == "speed":
        parser.error("speed takes none of map's own options, since the script would lack them")
    options.flags = options_of_map
    with tempfile.TemporaryDirectory() as folder:
        results = checks[options.check](options, Path(folder))
    save(results, options.json)
    print(results)


if __name__ == "__main__":
    main()
