import pytest
from hypothesis import given
from hypothesis import strategies as st

from selfright.sampling_params import SamplingParams, StructuredOutputsParams
from selfright.text.detokenizer import Detokenizer


def stream(tokenizer, ids, **options):
    detokenizer = Detokenizer(tokenizer, SamplingParams(max_tokens=None, **options))
    return [*map(detokenizer.add, ids), detokenizer.finish()], detokenizer.stop


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49151)), skip=st.booleans())
def test_any_ids_decode_as_the_library_decodes_them(tokenizer, ids, skip):
    released, _ = stream(tokenizer, ids, skip_special_tokens=skip)
    assert "".join(released) == tokenizer.decode(ids, skip)


def test_a_character_is_released_only_when_it_is_whole(pieces):
    ids = pieces.encode("the🙂", add_special_tokens=False)
    assert stream(pieces, ids)[0] == [" the", "", "", "", "🙂", ""]
    assert stream(pieces, ids[:-1])[0][-1] == "\ufffd"


@given(
    text=st.text("abé ", max_size=40),
    stops=st.lists(st.text("abé ", min_size=1, max_size=6), min_size=1, max_size=5),
    include=st.booleans(),
    min_tokens=st.integers(0, 4),
)
def test_stop_strings_agree_with_a_plain_search(pieces, text, stops, include, min_tokens):
    ids = pieces.encode(text, add_special_tokens=False)
    texts = [pieces.token_text(i) for i in ids]
    whole, protected = "".join(texts), len("".join(texts[:min_tokens]))
    expected, expected_stop = whole, None
    for end in range(protected + 1, len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected_stop = ending[0]
            expected = whole[: end if include else end - len(expected_stop)]
            break
    released, stop = stream(
        pieces, ids, stop=stops, include_stop_str_in_output=include, min_tokens=min_tokens
    )
    assert ("".join(released), stop) == (expected, expected_stop)


@pytest.mark.parametrize(("stops", "text"), [(["\n", ".\n"], "Yes."), ([".\n", "\n"], "Yes")])
def test_of_stops_that_end_together_the_first_listed_wins(tokenizer, stops, text):
    released, stop = stream(tokenizer, tokenizer.encode("Yes.\nNo"), stop=stops)
    assert ("".join(released), stop) == (text, stops[0])


def test_only_a_possible_stop_string_is_held_back(tokenizer):
    ids = tokenizer.encode("one two three one two")
    released, stop = stream(tokenizer, ids, stop=" two four")
    assert (released, stop) == (["one", "", " two three", " one", "", " two"], None)


def test_thousands_of_long_stop_strings(tokenizer):
    stops = [f"{'ab' * 2000}{number}." for number in range(4096)]
    released, stop = stream(tokenizer, tokenizer.encode("ab" * 5000 + "4095. more"), stop=stops)
    assert ("".join(released), stop) == ("ab" * 3000, stops[-1])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "a"),
        ({"skip_special_tokens": False}, "<s>[TOOL_CALLS]a"),
        (
            {"skip_special_tokens": False, "spaces_between_special_tokens": False},
            "<s>[TOOL_CALLS]a",
        ),
        ({"keep_special_tokens": ("[TOOL_CALLS]",)}, "[TOOL_CALLS]a"),
        ({"structured_outputs": StructuredOutputsParams(regex=".*")}, "[TOOL_CALLS]a"),
    ],
)
def test_special_tokens(pieces, options, text):
    ids = pieces.convert_tokens_to_ids(["<s>", "[TOOL_CALLS]", "a"])
    assert "".join(stream(pieces, ids, **options)[0]) == text


@pytest.mark.parametrize(
    ("stop", "options", "expected"),
    [
        ("<|im_start|>", {}, ("one", True)),
        ("<|im_start|>", {"include_stop_str_in_output": True}, ("one<|im_start|>", True)),
        ("<|im_start|>", {"skip_special_tokens": False}, ("one", True)),
        ("<|im_start|>", {"min_tokens": 2}, ("oneuser two", False)),
        ("ne<|im_start|>", {}, ("o", True)),
        ("<|im_start|>user", {}, ("one", True)),
        ("<|im_start|>system", {}, ("oneuser two", False)),
        ("<|im_start|>user two three", {}, ("oneuser two", False)),
        ("im_start", {}, ("oneuser two", False)),
    ],
)
def test_a_stop_string_matches_a_special_token_that_it_spells(tokenizer, stop, options, expected):
    ids = tokenizer.encode("one<|im_start|>user two")
    released, found = stream(tokenizer, ids, stop=stop, **options)
    assert ("".join(released), found == stop) == expected
