"""The completion script, in a real bash."""

import os
import sys
from pathlib import Path

import pexpect


def test_bash_completes_commands_options_and_stored_models(tmp_path):
    (tmp_path / "models--team--stored").mkdir()
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HF_HUB_CACHE": str(tmp_path),
        "HISTFILE": os.devnull,
        "TERM": "dumb",
    }
    with pexpect.spawn("bash", ["--norc"], 60, cwd=tmp_path, env=environment) as shell:
        shell.sendline('eval "$(selfright completion bash)"')
        shell.send("selfright ch\t")
        shell.expect_exact("selfright chat ")
        shell.send("te\t")
        shell.expect_exact("team/stored ")
        shell.send("--tempe\t")
        shell.expect_exact("--temperature ")
