"""The settings under which a command runs in one of our images."""

import re
import shlex
from pathlib import Path

from tests.faults.support import Faults
from tests.support.fake_host import GiB, fake_host

DEPLOY = Path(__file__).parents[2] / "deploy"


def image_variables(dockerfile="Dockerfile"):
    last_stage = (DEPLOY / dockerfile).read_text().rpartition("\nFROM ")[2]
    words = shlex.split(" ".join(re.findall(r"^ENV (.*)", last_stage, re.MULTILINE)))
    return dict(word.split("=", 1) for word in words)


def container(folder):
    """The CPU image's variables, a quota of 2 of 64 CPUs, 32 GiB, and a strict seccomp filter."""
    folder.mkdir()
    limits = fake_host(folder, memory=32 * GiB, quota=2)
    paths = {"HOME": str(folder), "PATH": "/usr/bin:/bin"}
    return image_variables() | paths | limits | Faults(folder).environment | {"FORBID_CALLS": "1"}
