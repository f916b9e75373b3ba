"""Real checkpoints against transformers in float32."""

import numpy as np
import pytest

from selfright import LLM, SamplingParams
from selfright.backends.cpu.native import supported_isas
from selfright.weights.hub.resolution import resolve
from tests.models.support import of_next_tokens, reported, transformers_logprobs
from tests.support.wide import wide_only

MEAN_ERROR = 0.02  # nats
PARAMS = SamplingParams(max_tokens=16, seed=1, ignore_eos=True, prompt_logprobs=0, logprobs=0)


@pytest.fixture(scope="module")
def text(shared_data):
    return (shared_data / "wikitext2_test.txt").read_text()[2000:2800]


def load_reference(folder):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def smollm_reference(smollm):
    return load_reference(smollm)


def assert_matches(folder, theirs, text):
    with LLM(folder, max_model_len=512) as llm:
        [output] = llm.generate(text, PARAMS, use_tqdm=False)
    tokens, actual = reported(output)
    errors = np.abs(actual - of_next_tokens(transformers_logprobs(theirs, tokens), tokens))
    prefill, decode = errors[: -PARAMS.max_tokens], errors[-PARAMS.max_tokens :]
    print(f"mean error {prefill.mean():.5f} over {len(prefill)} tokens; {decode.mean():.5f} after")
    assert len(prefill) > 128
    assert prefill.mean() < MEAN_ERROR
    assert decode.mean() < MEAN_ERROR


@pytest.mark.parametrize("isa", supported_isas())
@pytest.mark.wide(sample=2)
def test_smollm(smollm, smollm_reference, text, isa, monkeypatch):
    monkeypatch.setenv("SELFRIGHT_ISA", isa)
    assert_matches(smollm, smollm_reference, text)


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", *wide_only("allenai/OLMo-2-0425-1B-Instruct")]
)
@pytest.mark.wide
def test_other_families(name, text):
    folder = resolve(name)
    assert_matches(folder, load_reference(folder), text)
