"""The tokenizers of encoders, and the pairs that cross-encoders read, against transformers."""

import json
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from selfright.protocol.errors import CheckpointError, RequestError
from selfright.text.tokenization.tokenizer import Tokenizer
from tests.support.wide import fewer

WORDS = ["the", "cat", "Sat", "naïve", "on", "a", "mat", "日本", "[SEP]", "</s>", "."]
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=12).map(" ".join)
LETTERS = [*string.ascii_letters, "."]


def bert(folder):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "日", *LETTERS]
    (folder / "vocab.txt").write_text("\n".join([*pieces, *(f"##{c}" for c in LETTERS)]))


def roberta(folder):
    from tokenizers.pre_tokenizers import ByteLevel

    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "at", "<mask>"]
    (folder / "vocab.json").write_text(json.dumps({p: index for index, p in enumerate(pieces)}))
    (folder / "merges.txt").write_text("#version: 0.2\na t\n")


def xlm_roberta(folder):
    from transformers import XLMRobertaTokenizer

    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁the", "▁cat", "at", *LETTERS, "<mask>"]
    XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces]).save_pretrained(folder)


@pytest.fixture(scope="module", params=[bert, roberta, xlm_roberta])
def both(request, tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("encoder")
    request.param(folder)
    kind = request.param.__name__.replace("_", "-")
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


@settings(max_examples=fewer(40))
@given(first=TEXTS, second=TEXTS, length=st.none() | st.integers(6, 40))
def test_pairs_and_cuts_match_transformers(both, first, second, length):
    ours, theirs = both
    cut = {"truncation": length is not None, "max_length": length}
    expected = theirs(first, second, return_token_type_ids=True, **cut)
    assert ours.encode_pair(first, second, length) == (expected.input_ids, expected.token_type_ids)
    assert ours.encode_within(first, length or 1000) == theirs(first, **cut).input_ids


def test_huge_texts_are_cut_without_encoding_them_whole(both):
    ours, _ = both
    short, middling, huge = ("the cat sat. " * count for count in (10, 10_000, 5_000_000))
    assert ours.encode_within(huge, 8) == ours.encode_within(short, 8)
    for text in (middling, huge):
        assert ours.encode_pair(text, text, 8) == ours.encode_pair(short, short, 8)


def test_bad_texts_and_vocabularies_are_named(both, tmp_path):
    with pytest.raises(RequestError, match="documents is not valid Unicode"):
        both[0].encode_pair("a", "\ud800", param="documents")
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n")
    with pytest.raises(CheckpointError, match=r"vocab\.txt .* lacks the token \[SEP\]"):
        Tokenizer.load(tmp_path)
