"""Each field of SamplingParams, by what it does to the output."""

import asyncio
import math
from collections import Counter

import pytest

from selfright import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from selfright.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    StructuredOutputsParams,
)

PROMPT = "The capital of France is"
END, START = 2, 1  # <|im_end|> and <|im_start|>


@pytest.fixture(scope="module")
def run(llm):
    def run(prompt=PROMPT, **options):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 8, **options})
        return llm.generate(prompt, params, use_tqdm=False)[0]

    return run


@pytest.fixture(scope="module")
def greedy(run):
    return run().outputs[0]


@pytest.fixture(scope="module")
def chances(run):
    """The first token's whole distribution, likeliest first."""
    [ranking] = run(max_tokens=1, logprobs=-1, detokenize=False).outputs[0].logprobs
    ranked = sorted(ranking.items(), key=lambda entry: entry[1].rank)
    return {token: math.exp(entry.logprob) for token, entry in ranked}


def first_tokens(run, n=200, **options):
    outputs = run(**{"n": n, "seed": 1, "temperature": 1, "max_tokens": 1, **options}).outputs
    assert [output.index for output in outputs] == list(range(n))
    return Counter(output.token_ids[0] for output in outputs)


def test_logprobs_are_a_distribution_led_by_the_greedy_token(run, chances, greedy):
    assert sum(chances.values()) == pytest.approx(1, abs=1e-3)
    output = run(logprobs=3).outputs[0]
    assert list(output.logprobs[0]) == list(chances)[:3]
    chosen = [ranking[t] for t, ranking in zip(output.token_ids, output.logprobs, strict=True)]
    assert {entry.rank for entry in chosen} == {1}
    assert output.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
    assert greedy.logprobs is None and greedy.token_ids == output.token_ids


def test_prompt_logprobs_equal_those_of_generating_the_same_tokens(run):
    first = run(logprobs=1)
    tokens = first.prompt_token_ids + first.outputs[0].token_ids
    scored = run(tokens, prompt_logprobs=1, max_tokens=1).prompt_logprobs
    assert scored[0] is None and len(scored) == len(tokens)
    assert scored[-8:] == first.outputs[0].logprobs


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_temperature_sharpens_or_flattens_the_draws(run, chances, temperature):
    best = next(iter(chances))
    other = next(token for token in chances if chances[token] < chances[best] / 3)
    drawn = first_tokens(run, 400, temperature=temperature, allowed_token_ids=[best, other])
    expected = 1 / (1 + (chances[other] / chances[best]) ** (1 / temperature))
    assert set(drawn) == {best, other}
    assert drawn[best] / 400 == pytest.approx(expected, abs=0.06)  # 1 would give 0.75


def test_top_k_top_p_and_min_p_keep_exactly_their_tokens(run, chances):
    tokens, odds = list(chances), list(chances.values())
    assert set(first_tokens(run, top_k=3)) == set(tokens[:3])
    assert set(first_tokens(run, top_p=sum(odds[:3]) + odds[3] / 2)) == set(tokens[:4])
    assert set(first_tokens(run, min_p=(odds[1] + odds[2]) / 2 / odds[0])) == set(tokens[:2])
    assert len(first_tokens(run, 50, top_k=5_000_000_000)) > 10


def test_a_seed_fixes_the_draws_and_its_absence_does_not(run):
    def tokens(seed):
        return run(temperature=1, seed=seed).outputs[0].token_ids

    assert tokens(5) == tokens(5) != tokens(6)
    assert tokens(None) != tokens(None)


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2), (-2, 0)])
def test_presence_and_frequency_penalties_follow_their_formula(run, chances, presence, frequency):
    allowed = list(chances)[:4]
    options = {"allowed_token_ids": allowed, "max_tokens": 12}
    penalties = {"presence_penalty": presence, "frequency_penalty": frequency}
    penalised = run(**options, **penalties)
    tokens = penalised.outputs[0].token_ids
    assert tokens != run(**options).outputs[0].token_ids
    for step, token in enumerate(tokens):
        seen, scores = Counter(tokens[:step]), {}
        for other in allowed:
            prefix = penalised.prompt_token_ids + tokens[:step]
            forced = run(prefix, allowed_token_ids=[other], max_tokens=1, logprobs=0).outputs[0]
            penalty = presence * (other in seen) + frequency * seen[other]
            scores[other] = forced.cumulative_logprob - penalty
        assert token == max(scores, key=scores.get)


def test_the_repetition_penalty_counts_the_prompt_and_the_output(run):
    prompt = run().prompt_token_ids
    seeking = run(repetition_penalty=0.01).outputs[0].token_ids
    shunning = run(repetition_penalty=100).outputs[0].token_ids
    assert set(seeking) <= {*prompt, seeking[0]} and len(set(seeking)) < 8
    assert len({*shunning, *prompt}) == 8 + len(set(prompt))


def test_logit_bias_moves_a_token_by_its_amount(run, chances):
    best, tenth = list(chances)[0:10:9]
    gap = math.log(chances[best] / chances[tenth])
    for bias, winner in ((gap - 0.01, best), (gap + 0.01, tenth)):
        assert run(max_tokens=1, logit_bias={tenth: bias}).outputs[0].token_ids == [winner]


def test_max_tokens_is_a_ceiling_within_the_context(run, greedy):
    assert (len(greedy.token_ids), greedy.finish_reason) == (8, "length")
    for ceiling in (None, 32000):
        assert len(run([5] * 509, max_tokens=ceiling).outputs[0].token_ids) == 3


def test_the_end_token_stops_unless_ignored_or_too_early(run):
    def ending(**options):
        output = run(logit_bias={END: 100}, **options).outputs[0]
        return len(output.token_ids), output.finish_reason, output.stop_reason

    assert ending() == (1, "stop", None)
    assert ending(min_tokens=3) == (4, "stop", None)
    assert ending(ignore_eos=True) == (8, "length", None)


def test_an_ignored_end_token_is_not_drawn_before_min_tokens(run):
    drawn = run(logit_bias={END: 100}, ignore_eos=True, min_tokens=3).outputs[0].token_ids
    assert END not in drawn[:3] and drawn[3:] == [END] * 5


def test_a_stop_token_ends_the_output(run, greedy):
    output = run(stop_token_ids=[greedy.token_ids[3]]).outputs[0]
    assert output.token_ids == greedy.token_ids[:4]
    assert (output.finish_reason, output.stop_reason) == ("stop", greedy.token_ids[3])


def test_a_stop_string_may_span_tokens_and_may_be_kept(llm, run, greedy):
    decode = llm.get_tokenizer().decode
    before, stop = decode(greedy.token_ids[:2]), decode(greedy.token_ids[2:5])
    output = run(stop=["never", stop]).outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (before, "stop", stop)
    assert run(stop=stop, include_stop_str_in_output=True).outputs[0].text == before + stop


def test_a_bad_word_cannot_be_completed(llm, run):
    tokenizer = llm.get_tokenizer()
    [word], [other] = (tokenizer.encode(text) for text in (" cat", " dog"))
    bias = {word: 100, other: 70}
    assert run(logit_bias=bias, max_tokens=3).outputs[0].text == " cat cat cat"
    assert run(logit_bias=bias, max_tokens=3, bad_words=["cat"]).outputs[0].text == " dog dog dog"
    assert (
        run(logit_bias=bias, max_tokens=3, bad_words=["cat cat"]).outputs[0].text == " cat dog cat"
    )


def test_special_tokens_and_detokenizing_can_be_switched(run, greedy):
    def text(**options):
        return run(allowed_token_ids=[START], max_tokens=2, **options).outputs[0].text

    assert text() == ""
    assert text(skip_special_tokens=False) == "<|im_start|>" * 2
    bare = run(detokenize=False).outputs[0]
    assert (bare.text, bare.token_ids) == ("", greedy.token_ids) and greedy.text


def test_truncation_keeps_the_end_of_the_prompt(run):
    whole = run().prompt_token_ids
    cut = run(truncate_prompt_tokens=2)
    assert cut.prompt_token_ids == whole[-2:]
    assert cut.outputs == run(whole[-2:]).outputs
    assert len(run("word " * 2000, truncate_prompt_tokens=-1).prompt_token_ids) == 512 - 8


def test_structured_outputs_constrain_the_text(run):
    wanted = StructuredOutputsParams(choice=["red", "green"])
    assert run(structured_outputs=wanted).outputs[0].text in ("red", "green")


def test_output_kind_chooses_what_a_stream_holds(tiny, greedy):
    async def streams():
        engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=tiny, dtype="float32"))
        found = {}
        try:
            for kind in RequestOutputKind:
                params = SamplingParams(temperature=0, max_tokens=200, output_kind=kind)
                outputs = [output async for output in engine.generate(PROMPT, params, kind.name)]
                assert {output.request_id for output in outputs} == {kind.name}
                assert [output for output in outputs if output.finished] == outputs[-1:]
                assert outputs[0].prompt_token_ids == engine.get_tokenizer().encode(PROMPT)
                found[kind] = [output.outputs[0].text for output in outputs]
        finally:
            engine.shutdown()
        return found

    found = asyncio.run(streams())
    [whole] = found[RequestOutputKind.FINAL_ONLY]
    deltas, totals = found[RequestOutputKind.DELTA], found[RequestOutputKind.CUMULATIVE]
    assert whole.startswith(greedy.text) and len(deltas) > 1 and len(totals) > 1
    assert "".join(deltas) == totals[-1] == whole
    assert all(whole.startswith(total) for total in totals)


def test_listed_ids_have_the_logprobs_and_ranks_of_the_whole_distribution(run):
    whole = run(max_tokens=2, logprobs=-1, detokenize=False).outputs[0]
    listed = run(max_tokens=2, logprob_token_ids=[900, 5], detokenize=False).outputs[0]
    for token, full, few in zip(whole.token_ids, whole.logprobs, listed.logprobs, strict=True):
        assert few == {id_: full[id_] for id_ in (token, 900, 5)}


@pytest.mark.parametrize(("side", "kept"), [("right", slice(3)), ("left", slice(-3, None))])
def test_truncation_side_cuts_ids_and_text_however_long(run, llm, side, kept):
    cut = {"truncate_prompt_tokens": 3, "truncation_side": side, "max_tokens": 1}
    assert run(list(range(8)), **cut).prompt_token_ids == list(range(8))[kept]
    expected = llm.get_tokenizer().encode("One two three, x four five six")[kept]
    for middle in (" x", " x" * 200_000):
        assert run(f"One two three,{middle} four five six", **cut).prompt_token_ids == expected


@pytest.mark.parametrize(
    ("limits", "options", "length"),
    [
        ((2, 0, 3), {}, 6),
        ((4, 3, 2), {}, 8),
        ((2**62, 0, 2), {"min_tokens": 7}, 7),
        ((1, 0, 2), {}, None),
        ((0, 0, 0), {}, None),
    ],
)
def test_a_repeated_pattern_ends_the_output(run, limits, options, length):
    alternating = {"structured_outputs": StructuredOutputsParams(regex="(12){20}")}
    detection = RepetitionDetectionParams(*limits)
    [output] = run(max_tokens=12, repetition_detection=detection, **alternating, **options).outputs
    ending = ("repetition", "repetition_detected") if length else ("length", None)
    assert (len(output.token_ids), output.finish_reason, output.stop_reason) == (
        length or 12,
        *ending,
    )


@pytest.mark.parametrize(
    ("prompt", "budget", "text"),
    [
        ("Why?<think>", 3, "777</think>77"),
        ("Why?<think>", 0, "</think>77777"),
        ("Why?<think>1234", 6, "77</think>777"),
        ("Why?<think>1</think>", 3, "7" * 8),
        ("What is <think>?<|im_end|>", 3, "7" * 8),
        ("Why?", 3, "7" * 8),
    ],
)
def test_a_thinking_budget_closes_the_thought_that_a_prompt_opens(run, llm, prompt, budget, text):
    only_sevens = {"allowed_token_ids": llm.get_tokenizer().encode("7"), "bad_words": ["think"]}
    assert run(prompt, thinking_token_budget=budget, **only_sevens).outputs[0].text == text


def test_a_grammar_that_spells_out_the_thought_outranks_its_budget(run):
    forced = StructuredOutputsParams(choice=["12345</think>6"])
    output = run("<think>", max_tokens=20, thinking_token_budget=1, structured_outputs=forced)
    assert output.outputs[0].text == "12345</think>6"
