"""Installs this checkout into the running Python's environment, and shows how far it has come.

pip hides a build's output, or with --verbose buries it. This shows its steps, and all on a failure.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
# What a line of pip's or Ninja's output means.
STEPS = {
    r"^Collecting ": "Fetching the packages",
    r"^\s*\*\*\* Configuring CMake": "Configuring the build",
    r"^\s*-- Instruction sets: (\S+)": "Compiling the kernels ({})",
    r"^\s*\[([1-9]\d*)/(\d+)\] ": "Compiling the kernels: {} of {} steps are done",
    r"^Installing collected packages": "Installing the packages",
}
REPEAT_SECONDS = 5


def step_in(output: str) -> str:
    for line in reversed(output.splitlines()):
        for pattern, step in STEPS.items():
            if found := re.match(pattern, line):
                return step.format(*found.groups())
    return "Fetching the build tools"


def pip_install(*arguments: str) -> None:
    # Python compiles a module when it is first imported, and most of these never are.
    command = [sys.executable, "-m", "pip", "install", "--verbose", "--no-compile", *arguments]
    started = shown_at = time.monotonic()
    shown = ""
    with tempfile.NamedTemporaryFile() as log:
        pip = subprocess.Popen(command, cwd=CHECKOUT, stdout=log, stderr=log)
        while pip.poll() is None:
            step, now = step_in(Path(log.name).read_text(errors="replace")), time.monotonic()
            if step != shown or now > shown_at + REPEAT_SECONDS:
                print(f"{now - started:4.0f} s  {step}", flush=True)
                shown, shown_at = step, now
            time.sleep(0.5)
        if pip.returncode:
            sys.exit(Path(log.name).read_text(errors="replace"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isas", choices=("best", "all"), required=True)
    parser.add_argument("--test", action="store_true", help="with the tests' packages, and -Werror")
    options = parser.parse_args()
    settings = [f"cmake.define.SELFRIGHT_ISAS={options.isas}"]
    if options.isas == "best":  # or CMake would remember the choice for a later `pip install .`
        settings.append("build-dir=build/best")
    if options.test:
        settings.append("cmake.define.SELFRIGHT_WERROR=ON")
    project = ".[test]" if options.test else "."
    pip_install("--editable", project, *(f"--config-settings={each}" for each in settings))


if __name__ == "__main__":
    main()
