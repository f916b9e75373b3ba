"""Folders and files as trainers and converters leave them: they load rightly, or say why not."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from selfright import LLM, SamplingParams
from selfright.models.registry import read_checkpoint
from selfright.protocol.errors import CheckpointError
from selfright.weights.checkpoint import Checkpoint
from selfright.weights.folder import read_tensors
from tests.models.support import (
    build,
    edit_tensors,
    logprobs,
    transformers_logprobs,
    transformers_model,
)
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.weights.gguf_files import write_gguf
from tests.weights.support import decode_in_pieces, write_folder

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INDEX = "model.safetensors.index.json"
ONES = np.ones(4, np.float32)


def tied_copy(tmp_path, change=None):
    folder = edited_copy(random_checkpoint("qwen3"), tmp_path / "model")
    file = folder / "model.safetensors"  # widened, since NumPy has no bfloat16
    save_file({each.name: each.floats().reshape(each.shape) for each in read_tensors(file)}, file)
    if change:
        edit_tensors(folder, change)
    return folder


def assert_unchanged(folder):
    tokens = reference("qwen3")[0][:16]
    expected = logprobs(build(random_checkpoint("qwen3")), tokens)
    np.testing.assert_allclose(logprobs(build(folder), tokens), expected, atol=1e-4)


def shard(folder, tensors, count):
    names = [f"model-{part + 1:05}-of-{count:05}.safetensors" for part in range(count)]
    for part, name in enumerate(names):
        save_file(dict(list(tensors.items())[part::count]), folder / name)
    return names


def write_index(folder, names):
    (folder / INDEX).write_text(json.dumps({"weight_map": {name: name for name in names}}))


def test_a_tied_head_that_differs_in_two_rows_is_used_as_in_transformers(tmp_path):
    def train_two_rows(tensors):
        tensors[HEAD] = tensors[TABLE].copy()
        tensors[HEAD][[301, 510]] *= -2

    folder, tokens = tied_copy(tmp_path, train_two_rows), reference("qwen3")[0][:16]
    ours = logprobs(build(folder), tokens)
    assert np.abs(ours - transformers_logprobs(transformers_model(folder), tokens)).max() < 1e-3
    assert np.abs(ours - logprobs(build(random_checkpoint("qwen3")), tokens)).max() > 1


def test_of_two_tied_tensors_only_the_head_may_be_stored(tmp_path):
    folder = tied_copy(tmp_path, lambda tensors: tensors.update({HEAD: tensors.pop(TABLE)}))
    assert_unchanged(folder)
    with pytest.raises(CheckpointError, match=f"{TABLE} is missing"):
        build(folder, hf_overrides={"tie_word_embeddings": False})


def test_an_earlier_save_is_passed_over(tmp_path):
    folder = tied_copy(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    older = shard(folder, {name: -values for name, values in tensors.items()}, 3)
    write_index(folder, older)
    assert_unchanged(folder)

    for name in older:
        (folder / name).unlink()
    assert_unchanged(folder)

    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=f"{older[0]} is missing"):
        build(folder)
    newer = shard(folder, tensors, 2)
    assert_unchanged(folder)

    (folder / INDEX).unlink()
    save_file({"state": ONES}, folder / "consolidated.safetensors")
    assert_unchanged(folder)
    (folder / newer[1]).unlink()
    with pytest.raises(CheckpointError, match=f"{newer[1]} is missing"):
        build(folder)
    shard(folder, tensors, 3)
    with pytest.raises(CheckpointError, match="several saves"):
        build(folder)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."),
        lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."),
        lambda name: f"pretrained_model.{name}",
    ],
)
def test_wrappers_names_and_training_state_are_passed_over(wrap, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            tensors[wrap(name)] = tensors.pop(name)
        tensors.update({"v_head.summary.bias": ONES, "model.norm._extra_state": ONES})

    assert_unchanged(tied_copy(tmp_path, rename))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"model.layers.0.mlp.up_proj.lora_A.default.weight": ONES}, "merge_and_unload"),
        ({"model._fsdp_wrapped_module._flat_param": ONES}, "FULL_STATE_DICT"),
        ({TABLE: ONES[:0]}, "empty.*ZeRO-3"),
        ({TABLE: np.ones((515, 128), np.float32)}, r"\[515, 128\].*vocab_size.*515"),
    ],
)
def test_a_save_that_is_no_whole_model_says_why(tensors, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        build(tied_copy(tmp_path, lambda stored: stored.update(tensors)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["checkpoint-900/config.json", "checkpoint-1000/config.json"], "checkpoint-1000"),
        (["config.json", "global_step5/mp_rank_00_model_states.pt"], "zero_to_fp32"),
        (["pytorch_model_fsdp_0/__0_0.distcp"], "merge-weights"),
        (["config.json", "model_world_size_2_rank_0.pt"], "model_merger"),
        (["params.json", "consolidated.safetensors"], "Mistral's own format"),
    ],
)
def test_a_trainers_folder_says_where_the_model_is(files, cause, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match=cause):
        Checkpoint(tmp_path).check_files()


def test_a_merged_qlora_model_loads_as_its_refusal_says(tmp_path):
    left = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    folder = edited_copy(random_checkpoint("qwen3"), tmp_path / "m", lambda c: c.update(left))
    with pytest.raises(CheckpointError, match="QLoRA") as refusal:
        build(folder)
    assert build(folder, hf_overrides=json.loads(str(refusal.value).split("'")[-2])).layers


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_a_symmetric_gptq_layer_is_centred_whatever_zeros_it_stores(bits, version, tmp_path):
    middle, shifts = 1 << bits - 1, np.arange(0, 32, bits, dtype=np.uint32)
    values = np.random.default_rng(0).integers(0, 1 << bits, (64, 32), np.uint32)
    words = (values.reshape(-1, len(shifts), 32) << shifts[:, None]).sum(1, np.uint32)

    def decoded(stored, **settings):
        tensors = {"x.qweight": words.view(np.int32), "x.scales": np.ones((2, 32), np.float16)}
        if stored is not None:
            word = (np.uint32(stored) << shifts).sum(dtype=np.uint32)
            tensors["x.qzeros"] = np.full((2, bits), word).view(np.int32)
        config = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": False}
        config |= {"checkpoint_format": version, **settings}
        checkpoint = Checkpoint(write_folder(tmp_path, tensors, quantization_config=config))
        return decode_in_pieces(checkpoint.matrix("x.weight", 32, 64))

    centred = values.T.astype(np.float32) - middle
    for stored in (middle, middle - 1, 0, None):
        np.testing.assert_array_equal(decoded(stored, sym=True), centred)
    np.testing.assert_array_equal(decoded(middle), centred)
    np.testing.assert_array_equal(decoded(middle, sym=False), centred - (version == "gptq"))


def test_compressed_tensors_zero_points_follow_the_scheme(tmp_path):
    tensors = {
        "x.weight_packed": np.full((8, 4), 0x19191919, np.int32),
        "x.weight_shape": np.array([8, 32]),
        "x.weight_scale": np.ones((8, 1), np.float32),
    }

    def decoded(symmetric, **more):
        groups = {"a": {"weights": {"num_bits": 4, "symmetric": symmetric}}}
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
        config["config_groups"] = groups
        folder = write_folder(tmp_path, tensors | more, quantization_config=config)
        return Checkpoint(folder).matrix("x.weight", 8, 32).decode()

    assert decoded(True, **{"x.weight_zero_point": np.zeros((8, 1), np.int8)})[0, 1] == -7
    with pytest.raises(CheckpointError, match="weight_zero_point is missing"):
        decoded(False)


def test_yarn_with_keys_that_transformers_ignores_gives_its_logprobs(tmp_path):
    def as_deepseek_wrote_it(config):
        config["rope_parameters"] |= {"attn_factor": 0.8782488562869419, "extrapolation_factor": 1}

    folder = edited_copy(random_checkpoint("qwen2_yarn"), tmp_path / "m", as_deepseek_wrote_it)
    tokens = reference("qwen2_yarn")[0][:32]
    theirs = transformers_logprobs(transformers_model(folder), tokens)
    assert np.abs(logprobs(build(folder), tokens) - theirs).max() < 1e-3


@pytest.mark.parametrize(("stored", "read"), [(1 / (1 + 0.1 * math.log(4)), None), (1.25, 1.25)])
def test_gguf_tells_attn_factor_from_attention_factor(stored, read, tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "yarn_attn_factor": stored}
    metadata = {f"{{}}.rope.scaling.{key}": value for key, value in scaling.items()}
    config = read_checkpoint(write_gguf(tmp_path / "a.gguf", {}, metadata=metadata)).config
    assert config["rope_scaling"].get("attention_factor") == read


def test_a_gguf_reply_stops_at_the_user_defined_token_that_ends_a_turn(tmp_path):
    markers = ["<|im_end|>", "<|over|>", "<|turn|>"]
    tokens = ["<unk>", "<s>", "</s>", *markers, *(f"<0x{byte:02X}>" for byte in range(256))]
    metadata = {
        "{}.block_count": 1,
        "{}.feed_forward_length": 64,
        "{}.context_length": 256,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3, 4, 4, 4] + [6] * 256,
        "tokenizer.ggml.scores": [0.0] * len(tokens),
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{% for m in messages %}<|turn|>{{ m.content }}\n<|over|>"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>{% endif %}",
    }
    square = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {f"blk.0.{name}": (64, 64) for name in square} | {"token_embd": (len(tokens), 64)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), 64)
    tensors = {f"{name}.weight": np.full(shape, 0.1, np.float32) for name, shape in shapes.items()}

    def forced(marker):
        params = SamplingParams(max_tokens=2, logit_bias={tokens.index(marker): 100})
        [output] = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
        return output.outputs[0].text, output.outputs[0].finish_reason

    with LLM(write_gguf(tmp_path / "a.gguf", tensors, metadata=metadata)) as llm:
        assert forced("<|im_end|>") == forced("<|over|>") == ("", "stop")
        assert forced("<|turn|>")[1] == "length"
