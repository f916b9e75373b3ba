"""Each family's checkpoint, through llama.cpp's converter, against transformers."""

import gguf
import numpy as np
import pytest

from selfright.models.blocks.shard import Shard
from selfright.models.registry import read_checkpoint
from selfright.ops.matrices import NVFP4, Coded, Dense
from selfright.protocol.errors import CheckpointError
from tests.models.support import build, logprobs
from tests.support.checkpoint_recipes import RECIPES
from tests.support.checkpoints import random_checkpoint, reference
from tests.weights.converted_families import CONVERTED, convert, overrides
from tests.weights.gguf_files import write_gguf

TESTED = [recipe for recipe in CONVERTED if recipe in RECIPES]
FLOAT32 = Dense("float32")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    output = tmp_path_factory.mktemp("converted")
    convert(output, map(random_checkpoint, TESTED))
    return output


@pytest.mark.parametrize("recipe", TESTED)
def test_what_llama_cpp_converts_matches_transformers(recipe, converted):
    error = converted / f"{recipe}.error"
    assert not error.exists(), error.read_text()
    tokens, expected = reference(recipe)
    found = logprobs(build(converted / f"{recipe}.gguf", hf_overrides=overrides(recipe)), tokens)
    assert np.abs(found - expected).max() < 1e-3


def rewritten(source, path, edit):
    """`edit` changes the tensors and the metadata, in place."""
    reader = gguf.GGUFReader(source)
    tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
    family = reader.fields["general.architecture"].contents()
    own = (field for name, field in reader.fields.items() if name.startswith(f"{family}."))
    metadata = {field.name: field.contents() for field in own}
    edit(tensors, metadata)
    stated = {key.replace(family, "{}", 1): value for key, value in metadata.items()}
    return write_gguf(path, tensors, family, stated)


def matrices_in(value, seen):
    if id(value) not in seen:
        seen[id(value)] = value
        inside = (
            value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        )
        for each in () if hasattr(value, "decode") else inside:
            matrices_in(each, seen)
    return [each for each in seen.values() if hasattr(each, "min_bits")]


@pytest.mark.parametrize("recipe", ["qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_what_is_put_back_together_keeps_each_parts_codes(recipe, converted, tmp_path):
    """Neighbours get different types, as in the files whose types are chosen tensor by tensor."""
    floats = {}

    def quantize(tensors, metadata):
        for index, (name, values) in enumerate(sorted(tensors.items())):
            if values.ndim > 1 and values.shape[-1] % 32 == 0:
                kind = gguf.GGMLQuantizationType[("Q4_0", "Q5_0", "MXFP4")[index % 3]]
                tensors[name] = (gguf.quantize(values, kind), kind.name)
                floats[name] = gguf.dequantize(tensors[name][0], kind)
                if "attn_k_b" in name:  # it is transposed, so it cannot stay as codes
                    floats[name] = floats[name].astype(np.float16)

    source, tokens = converted / f"{recipe}.gguf", reference(recipe)[0][:40]
    coded = build(rewritten(source, tmp_path / "coded.gguf", quantize))
    plain = build(rewritten(source, tmp_path / "plain.gguf", lambda t, _: t.update(floats)))
    np.testing.assert_allclose(logprobs(coded, tokens), logprobs(plain, tokens), atol=1e-4)
    wide = [each for each in matrices_in(coded.layers, {}) if not isinstance(each.format, Coded)]
    assert [each.name for each in wide if each.inputs % 32 == 0 and ".T" not in each.name] == []
    second_rank = [part.share(Shard(1, 2)) for at in coded.layers for part in (at.mixer, at.mlp)]
    widened = [each.name for each in matrices_in(second_rank, {}) if each.format == FLOAT32]
    assert widened == [each.name for each in wide if each.format == FLOAT32]


def test_layers_for_drafting_are_left_out(converted, tmp_path):
    def add_layer(tensors, metadata):
        metadata |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
        tensors["blk.3.nextn.enorm.weight"] = np.ones(128, np.float32)

    tokens, expected = reference("qwen3_5")
    model = build(rewritten(converted / "qwen3_5.gguf", tmp_path / "a.gguf", add_layer))
    assert np.abs(logprobs(model, tokens) - expected).max() < 1e-3


@pytest.mark.parametrize(
    ("recipe", "key", "value", "message"),
    [
        ("qwen3_5", "qwen35.ssm.group_count", 3, "linear_num_key_heads|do not make"),
        ("qwen3_5", "qwen35.ssm.time_step_rank", 8, "do not make .*linear_attn"),
        ("qwen3_5", "qwen35.ssm.inner_size", 0, "settings are not those of qwen35"),
        ("deepseek_v3", "deepseek2.expert_gating_func", 1, "scoring_func is 'softmax'"),
        ("deepseek_v3", "deepseek2.attention.temperature_scale", 0.1, "llama_4_scaling_beta"),
        ("mixtral", "llama.expert_count", 5, r"ffn_gate_inp.* has shape \[6, 128\]"),
        ("llama", "llama.attention.causal", False, "is_causal"),
    ],
)
def test_settings_that_do_not_fit_are_named(recipe, key, value, message, converted, tmp_path):
    def edit(tensors, metadata):
        metadata[key] = value

    with pytest.raises(CheckpointError, match=message):
        build(rewritten(converted / f"{recipe}.gguf", tmp_path / "a.gguf", edit))


def test_each_expert_in_nvfp4_has_its_own_second_scale(tmp_path):
    blocks = np.random.default_rng(0).integers(0, 256, (3, 8, 36), np.uint8)
    second = np.array([0.5, 0.25, 4], np.float32)
    tensors = {"blk.0.ffn_up_exps.weight": (blocks, "NVFP4"), "blk.0.ffn_up_exps.scale": second}
    tensors["blk.0.ffn_up_exps.input_scale"] = second
    path = write_gguf(tmp_path / "a.gguf", tensors, "qwen3moe", {"{}.expert_count": 3})
    checkpoint, plain = (
        read_checkpoint(path),
        gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4),
    )
    for expert in range(3):
        matrix = checkpoint.matrix(f"model.layers.0.mlp.experts.{expert}.up_proj.weight", 8, 64)
        assert matrix.format == NVFP4
        np.testing.assert_array_equal(matrix.decode(), plain[expert] * second[expert])
    checkpoint.check_all_used(ignore=["token_embd.weight"])
