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
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.support.step_loop import Client, adapter_in, sequence, start_loop

pytestmark = pytest.mark.filterwarnings("ignore")

Q, TARGETS = "q_proj", ["q_proj", "v_proj", "down_proj"]
SERVED = {
    "r": {"r": 8, "lora_alpha": 20, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {Q: 3}, "use_rslora": True},
    "all-linear": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]},
    "layers": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "head": {"target_modules": [Q, "lm_head"]},
    "embeddings": {"target_modules": [Q, "embed_tokens"]},
    "both tables": {"target_modules": ["embed_tokens", "lm_head"], "use_rslora": True},
    "no biases to train": {"bias": "all", "fan_in_fan_out": True},
    "nothing to tie": {"ensure_weight_tying": True},
    "labels": {"revision": "v1", "qalora_group_size": 4, "inference_mode": True},
}
MAY_BE_REFUSED = {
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


def test_saved_embeddings_that_were_changed_are_refused(llm, tmp_path):
    def change_a_row(model):
        model.base_model.model.model.embed_tokens.base_layer.weight[300] *= 1.05

    with pytest.raises(RequestError, match=r"embed_tokens\.base_layer\.weight differs"):
        serve(llm, train(tmp_path, SERVED["embeddings"], change_a_row))


def test_adapted_embeddings_are_scaled_and_give_the_same_bits_in_any_batch(tmp_path):
    """Gemma scales its embeddings, and ties its head to them."""
    folder = edited_copy(random_checkpoint("gemma3"), tmp_path / "model")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens"], init_lora_weights=False)
    model = peft.get_peft_model(transformers_model(folder), config)
    with torch.no_grad():
        model.get_input_embeddings().lora_embedding_A["default"].normal_(0, 0.05)
    model.save_pretrained(tmp_path / "adapter")
    prompt, adapted = reference("gemma3")[0][:20].tolist(), adapter_in(tmp_path / "adapter")

    def request(id, adapter):
        return sequence(id, prompt, spec={"adapter": adapter}, temperature=0, logprobs=0)

    options = {"dtype": "float32", "enable_lora": True, "enable_prefix_caching": False}
    client = Client(start_loop(folder, max_num_batched_tokens=16, **options))
    [plain], [alone] = client.run(request(0, None)), client.run(request(1, adapted))
    assert client.run(request(2, None), request(3, adapted)) == [plain, alone]
    tokens = prompt + alone.tokens
    theirs = of_next_tokens(transformers_logprobs(model, tokens), tokens)[-len(alone.tokens) :]
    np.testing.assert_allclose([each.logprob for each in alone.logprobs], theirs, atol=0.001)
    assert alone.tokens != plain.tokens

    (folder / "model.safetensors").unlink()
    unharmed, failed = client.run(request(4, None), request(5, adapted))
    assert unharmed == plain
    assert "have changed" in failed.fault.message
