"""An adapter that peft saves with any of its options matches peft's own reload, or is refused."""

import dataclasses
import json
import typing

import numpy as np
import peft
import pytest
import torch

from selfright import LLM, SamplingParams
from selfright.lora.request import LoRARequest
from selfright.protocol.errors import RequestError
from selfright.weights.lora import keys
from tests.models.support import of_next_tokens, reported, transformers_logprobs, transformers_model
from tests.support.checkpoints import random_checkpoint, reference

pytestmark = pytest.mark.filterwarnings("ignore")

Q, TARGETS = "q_proj", ["q_proj", "v_proj", "down_proj"]
SERVED = {
    "r": {"r": 8, "lora_alpha": 20, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {Q: 3}, "use_rslora": True},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "head": {"target_modules": [Q, "lm_head"]},
    "no biases to train": {"bias": "all", "fan_in_fan_out": True},
    "nothing to tie": {"ensure_weight_tying": True},
    "labels": {"revision": "v1", "qalora_group_size": 4, "inference_mode": True},
}
MAY_BE_REFUSED = {
    "embeddings": {"target_modules": [Q, "embed_tokens"]},
    "tied head": {"target_modules": [Q, "lm_head"], "ensure_weight_tying": True},
    "modules_to_save": {"modules_to_save": ["norm"]},
    "dora": {"use_dora": True},
    "lora_bias": {"lora_bias": True},
    "tokens": {"trainable_token_indices": [9, 10]},
    "parameters": {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    "alora": {"alora_invocation_tokens": [9], "task_type": "CAUSAL_LM"},
    "replication": {"layer_replication": [[0, 2], [1, 2]]},
    "bdlora": {"use_bdlora": {"target_modules_bd_a": TARGETS, "nblocks": 2}},
    "kasa": {"kasa_config": {"beta": 0.1}},
    "velora": {"velora_config": {"num_groups": 4}},
    "monteclora": {"monteclora_config": {"num_samples": 2}},
}
# Training with these takes calibration data, a GPU, other adapters or another package.
WRITTEN_IN = {"use_qalora": True, "arrow_config": {"top_k": 1}}
CALIBRATED_STARTS = ("corda", "astra", "loftq", "lora_ga")
NO_PART_IN_INFERENCE = {
    *("megatron_config", "megatron_core", "runtime_config", "auto_mapping", "peft_version"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("base_model_name_or_path", "peft_type", "init_lora_weights"),
}
FIELDS = {field.name for field in dataclasses.fields(peft.LoraConfig)}


def starts():
    _, literal = typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])
    names = [name.replace("[number of iters]", "2") for name in typing.get_args(literal)]
    return [True, False, "OLoRA", *(name for name in names if name not in CALIBRATED_STARTS)]


@pytest.fixture(scope="module")
def llm():
    options = {"dtype": "float32", "skip_tokenizer_init": True, "enable_lora": True}
    with LLM(random_checkpoint("llama"), **options) as running:
        yield running


def base():
    return transformers_model(random_checkpoint("llama"))


def train(folder, options, change=None):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "target_modules": TARGETS} | options)
    model = peft.get_peft_model(base(), config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.requires_grad or "lora_" in name:
                weight += 0.05 * torch.randn_like(weight)
        if change:
            change(model)
    model.save_pretrained(folder)
    return folder


def rewrite(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder


def serve(llm, folder):
    prompt = {"prompt_token_ids": reference("llama")[0][:24].tolist()}
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    adapter = LoRARequest(folder.name, 1, str(folder))
    [output] = llm.generate(prompt, params, lora_request=adapter, use_tqdm=False)
    if output.outputs[0].finish_reason == "error":
        raise RequestError(output.outputs[0].stop_reason)
    return reported(output)


def assert_matches_peft(llm, folder):
    tokens, ours = serve(llm, folder)
    reloaded = peft.PeftModel.from_pretrained(base(), folder)
    theirs = of_next_tokens(transformers_logprobs(reloaded, tokens), tokens)
    np.testing.assert_allclose(ours, theirs, atol=0.001)
    assert (
        np.abs(theirs - of_next_tokens(transformers_logprobs(base(), tokens), tokens)).max() > 0.1
    )


def test_every_option_of_peft_is_classed_and_tried():
    assert sorted([*keys.HONOURED, *keys.REFUSED, *keys.HARMLESS]) == sorted(FIELDS)
    tried = {key for options in (SERVED | MAY_BE_REFUSED).values() for key in options}
    assert tried | WRITTEN_IN.keys() | NO_PART_IN_INFERENCE == FIELDS


@pytest.mark.parametrize("name", SERVED)
def test_common_options_match(llm, name, tmp_path):
    assert_matches_peft(llm, train(tmp_path, SERVED[name]))


@pytest.mark.parametrize("name", MAY_BE_REFUSED)
def test_other_options_match_or_are_refused(llm, name, tmp_path):
    try:
        assert_matches_peft(llm, train(tmp_path, MAY_BE_REFUSED[name]))
    except RequestError as error:
        assert "Merge it into its base" in str(error)


@pytest.mark.parametrize("start", starts())
def test_a_start_is_refused_only_if_it_alters_the_base(llm, start, tmp_path):
    altered = []

    def note(model):
        kept = model.base_model.model.model.layers[0].self_attn.q_proj.base_layer.weight
        altered.append(not torch.equal(kept, base().model.layers[0].self_attn.q_proj.weight))

    folder = train(tmp_path, {"init_lora_weights": start}, note)
    if altered == [True]:
        with pytest.raises(RequestError, match="needs an altered base"):
            serve(llm, folder)
    else:
        assert_matches_peft(llm, folder)


@pytest.mark.parametrize(
    "settings",
    [
        *({"init_lora_weights": start} for start in (*CALIBRATED_STARTS, "not yet invented")),
        *({key: value} for key, value in WRITTEN_IN.items()),
        {"use_next_variant": True, "peft_version": "9.0.0"},
    ],
)
def test_what_is_not_known_to_be_harmless_is_refused_by_name(llm, settings, tmp_path):
    with pytest.raises(RequestError, match=next(iter(settings))):
        serve(llm, rewrite(train(tmp_path, {}), **settings))


def test_a_key_that_peft_ignores_is_harmless(llm, tmp_path):
    assert_matches_peft(llm, rewrite(train(tmp_path, {}), lorap_emb_lr=1e-6))


def test_a_saved_head_that_was_changed_is_refused(llm, tmp_path):
    def change_a_row(model):
        model.base_model.model.lm_head.base_layer.weight[300] *= 1.05

    with pytest.raises(RequestError, match=r"lm_head\.base_layer\.weight differs"):
        serve(llm, train(tmp_path, SERVED["head"], change_a_row))
