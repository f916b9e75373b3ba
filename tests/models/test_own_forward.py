"""A family that overrides `forward`, against transformers' Llama changed in the same way."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from selfright import LLM, ModelRegistry, SamplingParams
from selfright.ops import record
from selfright.protocol.errors import ConfigError
from tests.models.own_forward import Shortcuts, wave
from tests.models.support import (
    build,
    log_softmax,
    of_next_tokens,
    reported,
    run,
    transformers_model,
)
from tests.support.checkpoints import random_checkpoint, reference
from tests.support.thread_ranks import shards, thread_groups

FORMS = {
    "one rank": {},
    "tensor": {"tensor": 2},
    "pipeline": {"pipeline": 2},
    "both": {"tensor": 2, "pipeline": 2},
}


def as_family(name, shard):
    classes = {"LlamaForCausalLM": f"tests.models.own_forward:{name}"}
    return build(random_checkpoint("llama"), shard=shard, dtype="float32", model_classes=classes)


def in_transformers(tokens):
    """The logprobs, and the first layer's result."""
    import torch

    model, seen = transformers_model(random_checkpoint("llama")), []
    ids = torch.tensor([list(tokens)])
    waves = torch.tensor(wave(np.array(tokens), np.arange(len(tokens)), model.config.hidden_size))
    with torch.no_grad():
        added = model.model.embed_tokens(ids) + waves
        for layer in model.model.layers:
            layer.register_forward_pre_hook(lambda _, args: (args[0] + added, *args[1:]))
            layer.register_forward_hook(lambda _, args, result: seen.append(result))
        model.model.norm.register_forward_pre_hook(lambda _, args: args[0] + seen[0])
        return model(ids).logits[0].log_softmax(-1).numpy(), seen[0][0].numpy()


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_named_output_is_right(form):
    tokens, plain = reference("llama")
    expected, first_layer = in_transformers(tokens)
    assert np.abs(expected - plain).mean() > 1, "Llama's own forward pass must not pass"
    inputs = {"wave": wave(tokens, np.arange(len(tokens)), first_layer.shape[1])}

    def outputs(shard, group):
        program = run(as_family("Shortcuts", shard), tokens, group, inputs)
        return shard.leads and (program.result(), program.result("first_layer"))

    ranks = shards(**form)
    with ThreadPoolExecutor(len(ranks)) as pool:
        [(logits, hidden)] = filter(None, pool.map(outputs, ranks, thread_groups(ranks)))
    assert np.abs(log_softmax(logits) - expected).max() < 0.001
    assert np.abs(hidden - first_layer).max() < 0.001


@pytest.mark.parametrize("option", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_two_processes_in_chunks_and_in_decode(option, monkeypatch):
    monkeypatch.setattr(ModelRegistry, "_registered", {})
    ModelRegistry.register_model("LlamaForCausalLM", Shortcuts)
    prompts = [{"prompt_token_ids": reference("llama")[0][:size].tolist()} for size in (45, 9)]
    params = SamplingParams(
        max_tokens=5, prompt_logprobs=0, logprobs=0, detokenize=False, ignore_eos=True
    )
    options = {"skip_tokenizer_init": True, "dtype": "float32", "max_num_batched_tokens": 20}
    with LLM(random_checkpoint("llama"), **options, **{option: 2}) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False)
    for tokens, actual in map(reported, outputs):
        assert np.abs(actual - of_next_tokens(in_transformers(tokens)[0], tokens)).max() < 0.001


def test_only_what_a_later_stage_needs_is_sent():
    def sent(model):
        return [call.name for call in record(model.forward).calls].count("send")

    first, _ = shards(pipeline=2)
    assert sent(build(random_checkpoint("llama"), shard=first)) == 1
    assert sent(as_family("Shortcuts", first)) == 2  # the stream, and the first layer's result


def test_a_pass_with_no_place_to_cut_is_refused():
    with pytest.raises(ConfigError, match="does not call the mix method of each layer"):
        record(as_family("SkipsALayer", shards(pipeline=2)[0]).forward)
