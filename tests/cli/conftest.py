import pytest

from tests.support.checkpoints import random_checkpoint


@pytest.fixture(scope="session")
def tiny():
    """A random Llama with SmolLM2's tokenizer and chat template."""
    return random_checkpoint("llama", tokenizer=True)
