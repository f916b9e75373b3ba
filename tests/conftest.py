import gc
import logging
import os
import signal

import pytest
from hypothesis import settings

from tests.support.public_data import public_data
from tests.support.wide import fewer

pytest_plugins = ["tests.support.no_silent_skips", "tests.support.wide_marker"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=fewer(150)
)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# The references' matrices are small, and their idle threads would spin on the other tests' cores.
os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
gc.set_threshold(20_000)  # the references' imports alone leave a million objects to walk

# A shell's background job ignores SIGINT, and so would every process that the tests stop with it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    os.environ["SELFRIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("weight-cache"))


@pytest.fixture
def children_heed_sighup():
    """Under nohup they would inherit that it is ignored. A handler is not inherited."""
    usual = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, usual)


@pytest.fixture(scope="session")
def shared_data():
    return public_data()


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
