"""Each key of a generation_config.json is a default, harmless, or refused by name."""

import json
from copy import deepcopy

import pytest

from selfright import LLM, SamplingParams
from selfright.frontend.requests import generation_keys
from selfright.frontend.requests.generation_config import (
    GenerationConfig,
    check_options,
    with_defaults,
)
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import ConfigError
from selfright.protocol.messages import Ready, Settled
from tests.models.support import transformers_model
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.server import Server

PROMPT = [11, 12, 13, 14]


def with_settings(folder, settings, tokenizer=False):
    edited_copy(random_checkpoint("llama", tokenizer), folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def settle(stated, model_config=None, **options):
    settled = Settled(isa="", threads=1, max_model_len=64, pages=4, states=0)
    ready = Ready(settled, 512, [], model_config or {"eos_token_id": 2}, stated)
    return GenerationConfig.settle(EngineConfig(model="m", **options), ready, 5)


def test_every_key_of_transformers_is_classed_once():
    from transformers import GenerationConfig as Theirs

    classed = [*generation_keys.HONOURED, *generation_keys.REFUSED, *generation_keys.HARMLESS]
    assert len(classed) == len(set(classed))
    assert vars(Theirs()).keys() <= set(classed)
    idle = Theirs._get_default_generation_params()  # older releases wrote all of these
    assert settle(idle).defaults["temperature"] == 0
    assert settle(idle).max_length is None


def test_replies_are_those_of_transformers(tmp_path):
    import torch

    def theirs(folder):
        return transformers_model(folder).generate(torch.tensor([PROMPT]))[0, 4:].tolist()

    settings = {"do_sample": False, "temperature": 0.9, "max_new_tokens": 12}
    plain = theirs(with_settings(tmp_path / "plain", settings))
    settings |= {"suppress_tokens": [plain[0]]}
    suppressed = theirs(with_settings(tmp_path / "suppressed", settings))
    settings |= {"bad_words_ids": [suppressed[1:3]], "eos_token_id": suppressed[0]}
    folder = with_settings(tmp_path / "model", settings | {"min_new_tokens": 5})
    with LLM(folder, dtype="float32", skip_tokenizer_init=True) as llm:

        def ours(params=None):
            output = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
            return list(output[0].outputs[0].token_ids)

        assert ours() == theirs(folder)
        greedy = {"temperature": 0, "max_tokens": 3, "ignore_eos": True}
        banned = ours(SamplingParams(**greedy))
        assert banned[:2] == suppressed[:2]
        assert banned[2] != suppressed[2]
        assert ours(SamplingParams(**greedy, logit_bias={plain[0]: 1}))[0] == plain[0]


def test_they_are_each_requests_defaults(tmp_path):
    settings = {"do_sample": False, "stop_strings": ["the the"], "skip_special_tokens": False}
    folder = with_settings(tmp_path / "model", settings | {"max_length": 10}, tokenizer=True)
    with Server(folder) as server:

        def reply(token=None, **fields):
            fields = {"max_tokens": 4, "logit_bias": {token: 100} if token else None} | fields
            create = server.openai().completions.create
            return create(model=server.model, prompt=PROMPT, extra_body=fields).choices[0]

        assert reply().text == reply(temperature=0).text != reply(temperature=1, seed=1).text
        assert reply(260).finish_reason == "stop"
        assert reply(260, stop=[]).text == " the" * 4
        assert reply(max_tokens=9, guided_choice=["the the the"]).text == "the the the"
        assert reply(260, detokenize=False).finish_reason == "length"
        assert reply(260, stop=[], max_tokens=None).text == " the" * 6
        assert reply(1).text == "<|im_start|>" * 4
        assert reply(1, skip_special_tokens=True).text == ""

        words = {"properties": {"text": {"const": "the the the"}}, "required": ["text"]}
        forced = server.openai().chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": "Hi"}],
            tools=[{"type": "function", "function": {"name": "say", "parameters": words}}],
            tool_choice={"type": "function", "function": {"name": "say"}},
            max_tokens=200,
        )
        [call] = forced.choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"text": "the the the"}


def test_sampling_params_with_no_stop_take_the_stop_strings(tmp_path):
    folder = with_settings(tmp_path / "model", {"stop_strings": ["the the"]}, tokenizer=True)
    with LLM(folder) as llm:

        def text(params):
            return llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0].outputs[0]

        repeating = {"max_tokens": 4, "logit_bias": {260: 100}}
        params = SamplingParams(**repeating)
        assert text(params).stop_reason == text(deepcopy(params)).stop_reason == "the the"
        assert params.stop == []
        params.stop.append("never")
        assert text(params).text == " the" * 4
        for lifted in ({"stop": []}, {"ignore_eos": True}):
            assert text(SamplingParams(**repeating, **lifted)).text == " the" * 4
        assert llm.get_default_sampling_params().stop == ["the the"]


def test_the_end_tokens_are_the_generation_configs_and_the_tokenizers():
    assert settle({"eos_token_id": 258}).end_tokens == {258, 5}
    assert settle({"eos_token_id": None}).end_tokens == {2, 5}


def test_with_no_such_file_the_keys_in_config_json_count(tmp_path):
    older = {"do_sample": True, "temperature": 0.5, "suppress_tokens": [7]}
    folder = edited_copy(random_checkpoint("llama"), tmp_path / "m", lambda c: c.update(older))
    (folder / "generation_config.json").unlink()
    assert transformers_model(folder).generation_config.temperature == 0.5
    assert settle({}, older).defaults == {"temperature": 0.5}
    assert settle({}, older).banned == ((7,),)
    assert settle({"top_k": 3}, older).defaults == {"top_k": 3}
    with pytest.raises(ConfigError, match="num_beams"):
        settle({}, {"num_beams": 4})


def test_an_option_wins_over_do_sample():
    def temperature(**chosen):
        stated = {"do_sample": False, "temperature": 0.6}
        return settle(stated, override_generation_config=chosen).defaults["temperature"]

    assert (temperature(), temperature(temperature=0.3)) == (0, 0.3)
    assert temperature(do_sample=True) == 0.6


def test_a_default_gives_way_to_the_request():
    assert with_defaults({"min_tokens": 8}, {"max_tokens": 2})["min_tokens"] == 2
    assert with_defaults({"max_tokens": 2}, {"min_tokens": 8})["max_tokens"] == 8


@pytest.mark.parametrize("key", generation_keys.REFUSED)
def test_what_is_lacking_is_refused_with_a_way_on(key, tmp_path):
    stated = {key: 3, "do_sample": key != "penalty_alpha"}
    (tmp_path / "config.json").write_bytes(
        (random_checkpoint("llama") / "config.json").read_bytes()
    )
    (tmp_path / "generation_config.json").write_text(json.dumps(stated))
    with pytest.raises(ConfigError, match=f"sets {key}") as refusal:
        check_options(EngineConfig(model=str(tmp_path)))
    settle(stated, override_generation_config=json.loads(str(refusal.value).split("'")[1]))
    settle(stated, generation_config="vllm")
    check_options(EngineConfig(model=str(tmp_path), runner="pooling"))
