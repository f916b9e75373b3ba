"""A pytest plug-in that fails a test which does not run, unless the reason is an expected one."""

import os
import re
from pathlib import Path

import pytest

# A GPU's absence, or its presence; and outside CI, something that the machine's owner must bring.
EXPECTED = r"\bGPUs?\b" if os.environ.get("CI") else r"\bGPUs?\b|^Skipped: This machine lacks "
RUN_APART = Path(__file__).resolve().parents[1] / "clients"  # by `make test-clients`


def fail(report, cause):
    report.outcome, report.longrepr = "failed", cause


def fail_if_unexpected(report):
    if hasattr(report, "wasxfail"):
        del report.wasxfail
        fail(report, "An expected failure hides a fault as a skip does.")
    elif report.skipped and not re.search(EXPECTED, reason := report.longrepr[2]):
        fail(report, f"This skip is not an expected one. {reason}")
    return report


def left_out(folder, collected):
    """The test files under a folder that none of its collected children leads to."""
    config = folder.config
    reached = [RUN_APART, *(child.path for child in collected)]
    reached += [config.invocation_params.dir / path for path in config.getoption("ignore") or ()]
    files = folder.path.rglob("test_*.py")
    return [file for file in files if not any(map(file.is_relative_to, reached))]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = fail_if_unexpected((yield))
    if not report.passed or collector.config.getoption("lf", False):  # which drops what passed
        return report
    if isinstance(collector, pytest.Module | pytest.Class) and not report.result:
        fail(report, "No test was collected from it.")
    elif isinstance(collector, pytest.Dir) and collector.path.is_relative_to(RUN_APART.parent):
        for file in left_out(collector, report.result):
            fail(report, f"{file} was left out of the collection.")
    return report
