import pytest

from selfright.frontend.requests import bulk_tokenizing
from selfright.frontend.requests.pooling_inputs import InputEncoder, Purpose
from selfright.models.pooling.sentence_inputs import InputFormat
from selfright.protocol.errors import RequestError
from selfright.system.host import Limit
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


@pytest.fixture
def encoder(tokenizer, monkeypatch):
    monkeypatch.setattr(bulk_tokenizing, "cpu_budget", lambda: Limit(3, "this test"))
    return InputEncoder(InputFormat(), tokenizer, raw_text=False)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize(("expected", "used"), [("", ""), ("Find: ", "Find: "), ("Find: ", "Be: ")])
def test_a_list_that_is_tokenized_ahead_gives_the_same_tokens(encoder, side, expected, used):
    texts = [f"{n} 𓀀 " + "word " * (n % 9) for n in range(150)] + ["long " * 4000]
    *ahead, ids = encoder.ahead([*texts, [1, 2]], Purpose(expected))
    assert (ahead, ids) == (texts, [1, 2])
    assert [type(text) for text in ahead] == [bulk_tokenizing.TokenizedText] * 150 + [str]
    quick, plain = (
        [encoder.encode([text], Purpose(used), 12, True, side) for text in each]
        for each in (ahead, texts)
    )
    assert quick == plain


def test_a_bad_text_among_those_tokenized_ahead_fails_alone(encoder):
    ahead = list(encoder.ahead(["fine"] * 40 + ["\ud83d", "fine"], Purpose()))
    with pytest.raises(RequestError, match="lone surrogate"):
        encoder.encode([ahead.pop(40)], Purpose(), 12, True)
    assert len({tuple(encoder.encode([text], Purpose(), 12, True).ids) for text in ahead}) == 1


def test_a_thread_that_outlives_the_main_one_still_gets_its_texts(encoder, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    texts = [str(n) for n in range(200)]
    assert list(encoder.ahead(texts, Purpose())) == texts
