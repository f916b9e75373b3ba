import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    os.environ["SELFRIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("weight-cache"))


@pytest.fixture(scope="session")
def shared_data():
    """The folder of public test data, which lies beside the checkout."""
    if not SHARED_DATA.is_dir():
        reason = f"the public test data is not at {SHARED_DATA}"
        if os.environ.get("CI"):
            pytest.fail(reason)
        pytest.skip(reason)
    return SHARED_DATA


@pytest.fixture(scope="session")
def smollm():
    """The folder of the real SmolLM2-135M-Instruct."""
    from selfright.weights.hub.resolution import resolve

    return resolve("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def logged(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("selfright"), "propagate", True)
    caplog.set_level(logging.INFO, "selfright")
    return caplog
