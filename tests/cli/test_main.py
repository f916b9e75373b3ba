import subprocess
import sys

import pytest

from selfright import __version__
from selfright.cli.main import main


def test_it_lists_its_commands_and_its_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"{__version__}\n"
    assert main(["srve"]) == 2
    assert "serve" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["serve", "chat", "doctor", "map", "run-batch", "bench"])
@pytest.mark.wide(sample=2)
def test_each_command_has_help(command):
    words = [sys.executable, "-m", "selfright", command, "--help"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0 and f"selfright {command}" in done.stdout


def test_a_refusal_is_the_last_line_and_has_no_traceback():
    words = [sys.executable, "-m", "selfright", "serve", "model", "--nnodes", "8"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith("selfright: error: --nnodes 8 is not supported")
