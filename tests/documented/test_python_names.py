"""The Python names that the README, docs and examples have shown. Programs rely on them all."""

import asyncio
import importlib
import inspect

import pytest

import selfright
from tests.support.checkpoints import random_checkpoint

IMPORTS = {
    "selfright": "LLM AsyncLLM AsyncLLMEngine SamplingParams PoolingParams TextPrompt TokensPrompt "
    "EngineArgs AsyncEngineArgs RequestOutput CompletionOutput ModelRegistry",
    "selfright.sampling_params": "SamplingParams StructuredOutputsParams RequestOutputKind "
    "BeamSearchParams",
    "selfright.inputs": "TextPrompt TokensPrompt",
    "selfright.outputs": "RequestOutput CompletionOutput PoolingRequestOutput",
    "selfright.lora.request": "LoRARequest",
    "selfright.engine.arg_utils": "EngineArgs AsyncEngineArgs",
    "selfright.v1.engine.async_llm": "AsyncLLM",
    "selfright.v1.metrics.reader": "Metric Counter Gauge Histogram",
    "selfright.ops": "Ops Tensor",
    "selfright.models.llama": "Llama",
    "selfright.models.transformer": "Transformer",
    "selfright.text.parsers.reasoning": "ReasoningFormat",
    "selfright.text.parsers.registry": "register",
    "selfright.text.parsers.tool_format": "Call ToolFormat json_calls repeated",
}
# How each may be called: a name with "=" is passed as a keyword, and the others by position.
CALLS = {
    "LLM": "model max_model_len= enable_lora=",
    "LLM.generate": "self prompts sampling_params use_tqdm= lora_request=",
    "LLM.chat": "self messages sampling_params tools= chat_template_kwargs= lora_request=",
    "LLM.embed": "self prompts",
    "LLM.encode": "self prompts pooling_params",
    "LLM.classify": "self prompts",
    "LLM.score": "self queries documents",
    "LLM.beam_search": "self prompts params",
    "LLM.get_tokenizer": "self",
    "LLM.get_default_sampling_params": "self",
    "LLM.reset_prefix_cache": "self",
    "LLM.get_metrics": "self",
    "LLM.shutdown": "self",
    "AsyncLLM.from_engine_args": "engine_args",
    "AsyncLLM.generate": "self prompt sampling_params request_id lora_request= priority=",
    "AsyncLLM.encode": "self prompt pooling_params request_id",
    "AsyncLLM.abort": "self request_id",
    "AsyncLLM.get_tokenizer": "self",
    "AsyncLLM.add_lora": "self lora_request",
    "AsyncLLM.check_health": "self",
    "AsyncLLM.shutdown": "self",
    "ModelRegistry.register_model": "model_arch model_cls",
}
SAMPLING = {
    "n": 2,
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.01,
    "seed": 3,
    "presence_penalty": 0.25,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.5,
    "max_tokens": 4,
    "min_tokens": 2,
    "stop": ["\n\n"],
    "stop_token_ids": [7],
    "ignore_eos": True,
    "logprobs": 1,
    "prompt_logprobs": 1,
    "detokenize": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "include_stop_str_in_output": True,
    "truncate_prompt_tokens": 2,
    "logit_bias": {500: 1.0},
    "allowed_token_ids": [500, 501],
    "bad_words": ["reef"],
}
OPTIONS = {"max_model_len": "1K", "kv_cache_memory_bytes": "16M"}


@pytest.fixture(scope="module")
def llm():
    with selfright.LLM(str(random_checkpoint("llama", tokenizer=True)), **OPTIONS) as llm:
        yield llm


@pytest.mark.parametrize("module", IMPORTS)
def test_imports(module):
    home = importlib.import_module(module)
    for name in IMPORTS[module].split():
        assert getattr(home, name) is getattr(selfright, name, getattr(home, name))


@pytest.mark.parametrize("name", CALLS)
def test_signatures(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(selfright, owner), method) if method else getattr(selfright, owner)
    positional = [word for word in CALLS[name].split() if not word.endswith("=")]
    keywords = {word[:-1]: None for word in CALLS[name].split() if word.endswith("=")}
    bound = inspect.signature(function).bind(*positional, **keywords)
    assert [bound.arguments[word] for word in positional] == positional


def test_the_fields_of_requests():
    from selfright.lora.request import LoRARequest
    from selfright.sampling_params import StructuredOutputsParams

    params = selfright.SamplingParams(**SAMPLING)
    assert {name: getattr(params, name) for name in SAMPLING} == SAMPLING
    for name, value in {
        "json": {"type": "object"},
        "json_object": True,
        "regex": "a+",
        "choice": ["a"],
        "grammar": 'root ::= "a"',
        "structural_tag": '{"format": {"type": "const_string", "value": "a"}}',
    }.items():
        constraint = StructuredOutputsParams(**{name: value})
        assert getattr(constraint, name) == value
        assert selfright.SamplingParams(structured_outputs=constraint).structured_outputs
    assert StructuredOutputsParams(json={}, whitespace_pattern=" ?").whitespace_pattern == " ?"
    assert StructuredOutputsParams(json={}, disable_any_whitespace=True).disable_any_whitespace
    adapter = LoRARequest("sql", 1, "./sql")
    assert (adapter.lora_name, adapter.lora_int_id, adapter.lora_path) == ("sql", 1, "./sql")
    pooling = selfright.PoolingParams(dimensions=8, use_activation=False)
    assert (pooling.dimensions, pooling.use_activation) == (8, False)


def test_the_fields_of_outputs(llm):
    prompt = selfright.TextPrompt(prompt="The sea was")
    [output] = llm.generate(prompt, selfright.SamplingParams(**SAMPLING), use_tqdm=False)
    assert isinstance(output, selfright.RequestOutput) and output.finished and output.request_id
    assert len(output.prompt_token_ids) == len(output.prompt_logprobs) == 2
    assert output.prompt and output.metrics and output.num_cached_tokens == 0
    choice = output.outputs[1]
    assert isinstance(choice, selfright.CompletionOutput)
    assert (choice.index, choice.finish_reason, choice.stop_reason) == (1, "length", None)
    drawn = [step[token] for token, step in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert "".join(token.decoded_token for token in drawn) == choice.text
    assert sum(token.logprob for token in drawn) == pytest.approx(choice.cumulative_logprob)
    assert all(token.rank >= 1 for token in drawn)


def test_the_tokenizer(llm):
    tokenizer = llm.get_tokenizer()
    ids = tokenizer.encode("A lifeboat")
    assert tokenizer("A lifeboat")["input_ids"] == ids
    assert tokenizer.batch_decode([ids]) == [tokenizer.decode(ids)] == ["A lifeboat"]
    assert tokenizer.decode([tokenizer.eos_token_id]) == tokenizer.eos_token
    messages = [{"role": "user", "content": "Ahoy"}]
    assert "Ahoy" in tokenizer.apply_chat_template(messages, tokenize=False)


def test_metrics(llm):
    from selfright.v1.metrics.reader import Counter, Gauge, Histogram

    llm.generate(selfright.TokensPrompt(prompt_token_ids=[5, 6]), use_tqdm=False)
    metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert isinstance(metrics["vllm:num_requests_running"], Gauge)
    tokens, lengths = metrics["vllm:prompt_tokens"], metrics["vllm:request_prompt_tokens"]
    assert isinstance(tokens, Counter) and tokens.value >= 2 and tokens.labels["engine"] == "0"
    assert isinstance(lengths, Histogram) and lengths.count >= 1 and lengths.sum >= 2


def test_a_stream_from_asyncio(llm):
    from selfright.sampling_params import RequestOutputKind

    model = str(random_checkpoint("llama", tokenizer=True))
    params = selfright.SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA)

    async def streamed():
        engine = selfright.AsyncLLMEngine.from_engine_args(
            selfright.AsyncEngineArgs(model=model, **OPTIONS)
        )
        try:
            outputs = [output async for output in engine.generate("A", params, "request-1")]
            await engine.check_health()
        finally:
            engine.shutdown()
        return "".join(output.outputs[0].text for output in outputs)

    [whole] = llm.generate("A", selfright.SamplingParams(temperature=0), use_tqdm=False)
    assert asyncio.run(streamed()) == whole.outputs[0].text
