"""The suite itself: nothing drops out of it in silence."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from selfright.backends.cpu.native import supported_isas
from tests.support import no_silent_skips
from tests.support.cpu import runnable_isas

PASSING = "def test(): pass"
# Each file, its text, and how it ends on a contributor's machine and in CI.
SUITE = {
    "test_passing.py": (PASSING, "PASSED", "PASSED"),
    "test_gpu.py": ("def test(): pytest.skip('NCCL needs a GPU')", "SKIPPED", "SKIPPED"),
    "test_data.py": ("def test(): pytest.skip('This machine lacks data')", "SKIPPED", "FAILED"),
    "test_skip.py": ("def test(): pytest.skip('later')", "FAILED", "FAILED"),
    "test_mark.py": (f"@pytest.mark.skip\n{PASSING}", "ERROR", "ERROR"),
    "test_xfail.py": ("@pytest.mark.xfail\ndef test(): assert False", "FAILED", "FAILED"),
    "test_no_cases.py": ("@pytest.mark.parametrize('x', [])\ndef test(x): pass", "ERROR", "ERROR"),
    "test_import.py": (f"pytest.importorskip('not_installed')\n{PASSING}", "ERROR", "ERROR"),
    "test_misnamed.py": ("def check(): pass", "ERROR", "ERROR"),
    "test_class.py": ("class Test:\n def __init__(s): pass\n def test(s): pass", "ERROR", "ERROR"),
    "ignoring/conftest.py": ("collect_ignore = ['test_ignored.py']", "ERROR", "ERROR"),
    "ignoring/test_ignored.py": (PASSING, "ERROR", "ERROR"),
    "area/build/test_in_a_folder_that_pytest_avoids.py": (PASSING, "ERROR", "ERROR"),
}


def test_every_instruction_set_of_this_cpu_is_built():
    """The kernels' tests run on each set that is built, so they would not miss one."""
    assert supported_isas() == runnable_isas()


@pytest.mark.parametrize("in_ci", [False, True])
def test_a_test_that_does_not_run_fails(in_ci, tmp_path):
    for name, (text, *_) in SUITE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"import pytest\n{text}\n")
    (tmp_path / "support").mkdir()
    shutil.copy(no_silent_skips.__file__, tmp_path / "support")
    options = "-p support.no_silent_skips -rA --continue-on-collection-errors"
    output = subprocess.run(
        [sys.executable, "-m", "pytest", *options.split()],
        cwd=tmp_path,
        env=os.environ | {"CI": "true" * in_ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    ).stdout
    found = re.findall(r"^(PASSED|SKIPPED|FAILED|ERROR) (?:\[1\] )?([\w.]+)", output, re.M)
    expected = {(endings[in_ci], name.split("/")[0]) for name, (_, *endings) in SUITE.items()}
    assert set(found) == expected, output
