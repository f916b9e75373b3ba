import logging

import pytest

from tests.faults.support import Faults


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path)


@pytest.fixture
def engine_log():
    """The messages that engines in this process log, as they come."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("selfright.frontend")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)
