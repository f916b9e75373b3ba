"""The step-by-step engine."""

import time

import pytest

from selfright import EngineArgs, LLMEngine, PoolingParams, SamplingParams
from selfright.protocol.errors import ConfigError, RequestError, UnavailableError
from selfright.sampling_params import RequestOutputKind


def params(tokens, **options):
    return SamplingParams(seed=3, max_tokens=tokens, ignore_eos=True, logprobs=1, **options)


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


def test_steps_give_the_bits_of_generate_in_every_output_kind(llm):
    engine = llm.llm_engine
    [whole] = llm.generate("A lifeboat", params(12), use_tqdm=False)
    for kind in RequestOutputKind:
        assert engine.add_request(kind.name, "A lifeboat", params(12, output_kind=kind))
    assert engine.get_num_unfinished_requests() == 3
    outputs = drain(engine)
    by_kind = {
        kind.name: [output.outputs[0] for output in outputs if output.request_id == kind.name]
        for kind in RequestOutputKind
    }
    assert by_kind["FINAL_ONLY"] == by_kind["CUMULATIVE"][-1:] == whole.outputs
    assert [t for delta in by_kind["DELTA"] for t in delta.token_ids] == whole.outputs[0].token_ids
    assert sum(output.finished for output in outputs) == 3
    assert engine.step() == []


def test_an_aborted_request_gives_no_more_and_a_bad_one_never_starts(llm):
    engine = llm.llm_engine
    engine.add_request("long", "A", params(500))
    cut = {"truncate_prompt_tokens": 2}
    engine.add_request("short", "B C D", params(3), time.time() - 9, None, cut)
    with pytest.raises(RequestError, match="context"):
        engine.add_request("bad", [1] * 600, params(1))
    engine.abort_request(["long", "unknown"])
    outputs = drain(engine)
    assert {output.request_id for output in outputs} == {"short"}
    assert len(outputs[-1].prompt_token_ids) == 2
    assert outputs[-1].metrics.first_token_latency >= 9


def test_scripts_can_read_the_settings(llm, tiny):
    config = llm.llm_engine.model_config
    assert (config.model, config.max_model_len, config.runner_type) == (str(tiny), 512, "generate")
    assert config.hf_config.model_type == "llama"
    assert llm.llm_engine.vllm_config.cache_config.block_size == 16


def test_what_needs_the_model_as_an_object_is_refused_by_name(llm):
    with pytest.raises(ConfigError, match=r"^LLM\.apply_model is not supported\. The model"):
        llm.apply_model(print)


def test_it_pools_and_a_stop_ends_the_loop_with_its_cause(tiny):
    engine = LLMEngine.from_engine_args(EngineArgs(tiny, runner="pooling", max_model_len=512))
    engine.add_request("0", "A lifeboat", PoolingParams(task="embed"))
    [output] = engine.step()
    assert output.outputs.data.shape == (engine.model_config.get_hidden_size(),)
    for number in range(200):
        engine.add_request(str(number), [number] * 500, PoolingParams(task="embed"))
    engine.shutdown()
    with pytest.raises(UnavailableError):
        drain(engine)
