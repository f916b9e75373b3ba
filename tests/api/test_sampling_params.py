import numpy as np
import pytest

from selfright import SamplingParams
from selfright.protocol.errors import RequestError
from selfright.sampling_params import BeamSearchParams, StructuredOutputsParams


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("n", 0, "at least 1"),
        ("n", 1.5, "integer"),
        ("n", True, "integer"),
        ("seed", 10**23, "9223372036854775807"),
        pytest.param("seed", 10**5000, "9223372036854775807", id="seed-of-5000-digits"),
        ("repetition_penalty", 0, "above 0"),
        ("repetition_penalty", 1e300, "at most 1000000"),
        ("presence_penalty", 2.5, "between -2 and 2"),
        ("frequency_penalty", -3, "between -2 and 2"),
        ("temperature", -0.1, "between 0 and"),
        ("temperature", float("nan"), "between 0 and"),
        ("temperature", float("inf"), "between 0 and"),
        ("temperature", "0.5", "number"),
        ("top_p", 0, "above 0 and at most 1"),
        ("min_p", 1.1, "between 0 and 1"),
        ("top_k", -2, "at least -1"),
        ("max_tokens", 0, "at least 1"),
        ("min_tokens", 17, "max_tokens (16)"),
        ("logprobs", -2, "at least -1"),
        ("prompt_logprobs", "all", "integer"),
        ("truncate_prompt_tokens", 0, "at least 1"),
        ("stop", ["a", ""], "none of them empty"),
        ("stop", 5, "list of strings"),
        ("bad_words", [3], "list of strings"),
        ("stop_token_ids", ["a"], "token ids"),
        ("allowed_token_ids", [], "one or more"),
        ("logit_bias", {"x": 1}, "token ids to numbers"),
        ("logit_bias", {1: float("nan")}, "token ids to numbers"),
        ("ignore_eos", "no", "true or false"),
        ("truncation_side", "middle", "left or right"),
        ("thinking_token_budget", -2, "at least -1"),
        ("logprob_token_ids", range(257), "256"),
        ("extra_args", {"a": 1}, "not supported"),
        ("output_kind", "delta", "RequestOutputKind"),
        ("structured_outputs", {"regex": "a"}, "StructuredOutputsParams"),
    ],
)
def test_a_bad_value_is_refused_with_its_field_and_limit(field, value, limit):
    with pytest.raises(RequestError) as refusal:
        SamplingParams(**{field: value})
    assert refusal.value.param == field
    assert str(refusal.value).startswith(field) and limit in str(refusal.value)


@pytest.mark.parametrize(
    ("field", "given", "meant"),
    [
        ("top_k", 5_000_000_000, 0),
        ("top_k", -1, 0),
        ("seed", -1, None),
        ("temperature", 1e-30, 0.0),
        ("temperature", np.float32(0.5), 0.5),
        ("logprobs", True, 1),
        ("max_tokens", 1e3, 1000),
        ("stop", "x", ["x"]),
        ("stop_token_ids", np.array([1, 2]), [1, 2]),
        ("logit_bias", {"7": 500, 8: float("-inf")}, {7: 100.0, 8: -100.0}),
    ],
)
def test_other_spellings_come_to_one(field, given, meant):
    value = getattr(SamplingParams(**{field: given}), field)
    assert value == meant and type(value) is type(meant)


@pytest.mark.parametrize("token", [60000, 49152, -1])
@pytest.mark.parametrize("field", ["stop_token_ids", "allowed_token_ids", "logit_bias"])
def test_an_id_outside_the_vocabulary_is_refused_with_the_range(field, token):
    params = SamplingParams(**{field: {token: 1} if field == "logit_bias" else [0, 49151, token]})
    with pytest.raises(RequestError, match=f"{field} holds the token id {token},.* 0 to 49151"):
        params.check_for_model(49152, 20)


def test_logprobs_are_limited_by_the_flag():
    SamplingParams(logprobs=20).check_for_model(100, 20)
    SamplingParams(logprobs=-1).check_for_model(100, -1)
    for options in ({"logprobs": 21}, {"prompt_logprobs": -1}):
        with pytest.raises(RequestError, match=r"0 and 20 \(--max-logprobs\)"):
            SamplingParams(**options).check_for_model(100, 20)


def test_a_clone_is_independent_and_checked_afresh():
    params = SamplingParams(stop=["a"], logit_bias={1: 2})
    clone = params.clone()
    params.stop.append("b")
    params.logit_bias[3] = 1
    assert clone == SamplingParams(stop=["a"], logit_bias={1: 2})
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        params.clone()


def test_stop_strings_need_text():
    with pytest.raises(RequestError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)


@pytest.mark.parametrize(
    "options", [{}, {"json_object": False}, {"regex": "a", "choice": ["a"]}, {"choice": []}]
)
def test_structured_outputs_take_exactly_one_constraint(options):
    with pytest.raises(RequestError, match="structured_outputs"):
        StructuredOutputsParams(**options)


def test_beam_search_needs_a_beam():
    with pytest.raises(RequestError, match="beam_width"):
        BeamSearchParams(beam_width=0, max_tokens=4)


def test_from_optional_takes_none_for_the_default():
    params = SamplingParams.from_optional(n=None, top_k=3, max_tokens=None)
    assert params == SamplingParams(top_k=3, max_tokens=None)
