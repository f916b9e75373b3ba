"""`selfright run` and `as_vllm`, in real processes."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

import selfright
from selfright.cli.main import main

PROGRAM = """
    import importlib.metadata, multiprocessing, pickle, subprocess, sys

    def child(params):
        import vllm
        return type(params) is vllm.SamplingParams

    if __name__ == "__main__":
        import vllm.lora.request
        from vllm import SamplingParams
        from vllm.utils import random_uuid

        print(sys.argv[1:], SamplingParams.__module__, len(random_uuid()))
        print(vllm.__version__, importlib.metadata.version("vllm"), sys.hosts_own)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(child, [SamplingParams()]), flush=True)
        subprocess.run("vllm --version", shell=True)
        sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    """With another vLLM in it, and a sitecustomize of the host's own."""
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("SamplingParams = dict")
    (tmp_path / "vllm/attention.py").touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hosts_own = 'ran'")
    return tmp_path


def python(folder, *words):
    return subprocess.run(
        [sys.executable, *words],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(folder), "SELFRIGHT_CACHE_DIR": str(folder / "a b")},
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_a_script_and_its_children_get_selfright_and_the_status_is_the_scripts(folder):
    (folder / "program.py").write_text(textwrap.dedent(PROGRAM))
    done = python(folder, "-m", "selfright", "run", "program.py", "--help", "--api-key", "k")
    assert done.stdout.splitlines() == [
        "['--help', '--api-key', 'k'] selfright.sampling_params 16",
        "0.36.0 0.36.0 ran",
        "True",
        selfright.__version__,
    ], done.stderr
    assert done.returncode == 7


def test_vllms_modules_run_as_commands(folder):
    done = python(folder, "-m", "selfright", "run", "-m", "vllm.entrypoints.cli.main", "--version")
    assert done.stdout.strip() == selfright.__version__, done.stderr


def test_a_command_does_not_inherit_pythons_ignored_signals(folder):
    done = python(folder, "-m", "selfright", "run", "sh", "-c", "kill -PIPE $$")
    assert done.returncode == -signal.SIGPIPE


def test_as_vllm_is_opt_in_and_hides_all_of_another_vllm(folder):
    source = """
        import importlib.metadata, importlib.util, subprocess, sys, selfright
        import vllm
        try:
            selfright.as_vllm()
        except ValueError as error:
            print(error)
        del sys.modules["vllm"]
        selfright.as_vllm()
        import vllm
        selfright.as_vllm()
        print(vllm.outputs.RequestOutput is selfright.RequestOutput)
        print(importlib.util.find_spec("vllm.attention"), importlib.metadata.version("vllm"))
        print(subprocess.getoutput([f"{sys.executable} -c 'import vllm; print(vllm.TextPrompt)'"]))
    """
    done = python(folder, "-c", textwrap.dedent(source))
    refusal, *rest = done.stdout.splitlines()
    assert refusal.startswith("vLLM itself has already been imported."), done.stderr
    assert rest == ["True", "None 0.36.0", "<class 'selfright.inputs.TextPrompt'>"], done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the program"),
        (["absent.py"], "absent.py is not a file, a command on PATH or a module"),
        (["--port", "1"], "There is no option --port"),
    ],
)
def test_a_wrong_command_line_names_its_fault(words, message, capsys):
    assert main(["run", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SELFRIGHT_CACHE_DIR", str(tmp_path / "file"))
    assert main(["run", "absent.py"]) == 1
    assert "Set SELFRIGHT_CACHE_DIR" in capsys.readouterr().err
