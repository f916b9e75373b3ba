import pytest

from tests.support.checkpoints import random_checkpoint


@pytest.fixture(scope="session")
def tiny():
    """A random Llama with SmolLM2's tokenizer and chat template."""
    return random_checkpoint("llama", tokenizer=True)


@pytest.fixture(scope="module")
def llm(tiny):
    from selfright import LLM

    with LLM(tiny, dtype="float32", max_model_len=512, max_logprobs=-1) as engine:
        yield engine
