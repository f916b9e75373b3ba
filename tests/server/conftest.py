import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(smollm):
    """SmolLM2-135M-Instruct, named "smol", with a context of 4,096 tokens and default limits."""
    flags = [
        *("--served-model-name", "smol", "team/smol"),
        *("--max-model-len", 4096, "--kv-cache-memory-bytes", "512M"),
        *("--reasoning-parser", "qwen3", "--enable-tokenizer-info-endpoint"),
    ]
    with Server(smollm, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    """The official OpenAI client."""
    with server.openai() as client:
        yield client
