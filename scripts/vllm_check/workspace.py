"""The cache outside the checkout: vLLM's examples and tests, their libraries, and results."""

import json
import os
import shutil
import site
import subprocess
import tarfile
import venv
from pathlib import Path

from benchmarks.workspace import note, run
from selfright.compat import VLLM_VERSION

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "selfright-vllm-check"
SOURCE = CACHE / f"vllm-{VLLM_VERSION}"
PYTHON = CACHE / "venv/bin/python"
SELFRIGHT_RUN = (str(PYTHON), "-m", "selfright", "run")


def prepare():
    _prepare_libraries()
    if not SOURCE.exists():
        _download_source()


def _prepare_libraries():
    """In an environment that lies over the project's, so that their pins cannot touch it."""
    if not PYTHON.exists():
        venv.create(CACHE / "venv", symlinks=True)
    [packages] = (CACHE / "venv").glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]
    (packages / "project.pth").write_text("\n".join([*lines, str(CHECKOUT)]))
    wanted, installed = Path(__file__).with_name("requirements.txt"), CACHE / "venv/installed.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        note(f"Installing {wanted} in {CACHE / 'venv'}")
        run(PYTHON, "-m", "pip", "install", "--no-compile", "-r", wanted)
        shutil.copy(wanted, installed)


def _download_source():
    run(PYTHON, "-m", "unearth", "--no-binary", f"vllm=={VLLM_VERSION}", "--download", CACHE)
    archive = CACHE / f"{SOURCE.name}.tar.gz"
    with tarfile.open(archive) as package:
        wanted = tuple(f"{SOURCE.name}/{folder}/" for folder in ("examples", "tests"))
        members = (member for member in package if member.name.startswith(wanted))
        package.extractall(CACHE / "unpacking", members, filter="data")
    (CACHE / "unpacking" / SOURCE.name).rename(SOURCE)
    archive.unlink()


def environment():
    """Offline: whatever has no stand-in fails at once, and nothing reports its use."""
    quiet = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK")
    given = {k: v for k, v in os.environ.items() if k not in ("VLLM_API_KEY", "SELFRIGHT_HOST")}
    given.pop("PYTHONDONTWRITEBYTECODE", None)
    return given | dict.fromkeys(quiet, "1") | {"RAY_USAGE_STATS_ENABLED": "0"}


def run_as_vllm(*words, seconds=600):
    """Its status, and its output, under `selfright run`, in the folder that has the stand-ins."""
    try:
        done = subprocess.run(
            [*SELFRIGHT_RUN, *map(str, words)],
            cwd=SOURCE,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return 1, f"It had not ended after {seconds} s."
    return done.returncode, done.stdout


class Results:
    """Each check's latest outcome, saved as it comes, so that an interrupted run carries on."""

    def __init__(self, name):
        self.file = CACHE / f"{name}-{VLLM_VERSION}.jsonl"

    def read(self):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return {entry["name"]: entry for entry in map(json.loads, lines)}

    def add(self, name, outcome, message=""):
        with self.file.open("a") as file:
            print(json.dumps({"name": name, "outcome": outcome, "message": message}), file=file)

    def start(self, options):
        """Earlier results may be those of other code, so they count only on request."""
        if not (options.resume or options.failed):
            self.file.unlink(missing_ok=True)
        for name, entry in self.read().items():
            if options.failed and entry["outcome"] == "failed" and options.k in name:
                self.add(name, "not run")

    def settled(self):
        return {name for name, entry in self.read().items() if entry["outcome"] != "not run"}
