"""The folder of public test data, which lies beside the checkout."""

import pytest

from benchmarks.workspace import SHARED

DATA = SHARED / "data"


def public_data():
    if not DATA.is_dir():
        pytest.skip(f"This machine lacks the public data in {DATA}: see CONTRIBUTING.md")
    return DATA
