import pytest

from selfright.frontend.requests.pooling_inputs import InputEncoder, Purpose
from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.text.tokenization.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer.load(smollm)


def test_cutting_from_the_left_spares_the_models_prompt(tokenizer):
    encoder = InputEncoder(InputFormat(), tokenizer, raw_text=False)
    ids = encoder.encode(["123456789"], Purpose("Find:"), 5, True, "left").ids
    assert tokenizer.decode(ids) == "Find:789"


@pytest.mark.parametrize(("side", "kept"), [("right", "12"), ("left", "89")])
def test_a_cut_leaves_no_part_of_a_character(tokenizer, side, kept):
    assert len(tokenizer.encode("𓀀")) > 1
    for middle in ("𓀀", "𓀀" * 300_000):
        assert tokenizer.cut_text(f"12{middle}89", 3, side) == kept
