"""Families' own forward passes on the CUDA back end, against transformers."""

import numpy as np
import pytest

from tests.models.support import build, logprobs
from tests.support.checkpoints import SIMILAR_FAMILIES, random_checkpoint, reference

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LENGTH = 4  # the interpreter is slow


@pytest.mark.parametrize("family", [*SIMILAR_FAMILIES, "gpt_oss"])
def test_a_short_prompt_matches(family, monkeypatch):
    monkeypatch.setattr("tests.models.support.BACKEND", "cuda")
    tokens, expected = reference(family)
    model = build(random_checkpoint(family), dtype="float32")
    assert np.abs(logprobs(model, tokens[:LENGTH]) - expected[:LENGTH]).max() < 0.001
