"""mmproj files that llama.cpp's converter made, against the checkpoints that they came from."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import llama_cpp
from selfright import LLM
from selfright.models.registry import read_checkpoint
from selfright.protocol.errors import CheckpointError
from selfright.weights.gguf.file import read_gguf
from tests.models.support import build
from tests.models.test_towers import PICTURES, PLACEHOLDERS, attached, our_logprobs
from tests.support.checkpoints import random_checkpoint
from tests.support.wide import WIDE
from tests.weights.gguf_files import write_gguf

_GEMMA4 = {"max_pixels": 70 * 12**2, "vision_config": {"rms_norm_eps": 0.1}}
# Each recipe, and those of its settings that no published model has and so GGUF cannot hold.
CONVERTED = {
    "idefics3": {},
    "gemma3_vision": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_vision": _GEMMA4,
    "gemma4_moe_vision": _GEMMA4,
    "mistral3_vision": {},
    "qwen2_5_vl": {"min_pixels": 56**2, "max_pixels": 224**2},
    "qwen3_vl": {"min_pixels": 64**2, "max_pixels": 256**2},
    "qwen3_vl_moe": {"min_pixels": 64**2, "max_pixels": 256**2},
}


def test_a_file_that_does_not_fit_is_named(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", {})
    sizes = ("image_size", "patch_size", "embedding_length", "block_count", "attention.head_count")
    tower = {f"clip.vision.{key}": 4 for key in sizes}
    tower |= {f"clip.vision.image_{key}": [0.5] * 3 for key in ("mean", "std")}
    tensors = {"v.blk.0.ffn_up.weight": np.zeros((8, 4), np.float32)}
    gemma, unknown = (
        write_gguf(
            tmp_path / f"{kind}.gguf", tensors, "clip", {"clip.projector_type": kind, **tower}
        )
        for kind in ("gemma3", "resampler")
    )
    for path, projector, message in [
        (model, gemma, "is not the projector of .*no <start_of_image>"),
        (model, model, "holds no projector"),
        (model, unknown, "'resampler', and --mmproj takes gemma3"),
        (random_checkpoint("llama"), gemma, "goes with a GGUF file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            read_checkpoint(path, hf_overrides={"mmproj": str(projector)})


if WIDE:

    @pytest.fixture(scope="module")
    def converted(tmp_path_factory):
        output = tmp_path_factory.mktemp("converted")
        script = Path(__file__).with_name("convert_with_projector.py")
        command = [sys.executable, script, llama_cpp.source()]
        subprocess.run([*command, output, *map(random_checkpoint, CONVERTED)], check=True)
        return output

    @pytest.mark.parametrize("family", CONVERTED)
    def test_images_give_the_same_logprobs(family, converted):
        folder, file = random_checkpoint(family), converted / f"{family}.gguf"
        overrides = {"mmproj": str(converted / f"mmproj-{family}.gguf"), **CONVERTED[family]}
        geometry = build(file, hf_overrides=overrides).vision.geometry
        text = f"See {PLACEHOLDERS[family]} and say what it is."
        _, expected = our_logprobs(folder, *attached(folder, text, PICTURES[1:]), dtype="float32")
        prompt, images = attached(folder, text, PICTURES[1:], geometry=geometry)
        _, actual = our_logprobs(file, prompt, images, dtype="float32", hf_overrides=overrides)
        # Gemma's image stands on another token here, and its projection is rounded to float16.
        is_text = np.array(prompt[1:]) != geometry.token
        assert np.abs(actual - expected)[: len(is_text)][is_text].max() < 0.005
        assert build(file).vision is None

    def test_a_file_whose_mlp_has_its_two_names_swapped(converted, monkeypatch):
        """As Gemma 3's first ones have."""
        file, path = converted / "idefics3.gguf", converted / "mmproj-idefics3.gguf"
        prompt = attached(random_checkpoint("idefics3"), "<image>", PICTURES[:1])
        _, expected = our_logprobs(file, *prompt, hf_overrides={"mmproj": str(path)})
        whole, other = read_gguf(path), {"up": "down", "down": "up"}
        table = [
            (re.sub("up|down", lambda m: other[m[0]], name), *rest) for name, *rest in whole.table
        ]
        files = {path: replace(whole, table=table), file: read_gguf(file)}
        monkeypatch.setattr("selfright.weights.gguf.projector.read_gguf", files.get)
        _, actual = our_logprobs(file, *prompt, hf_overrides={"mmproj": str(path)})
        np.testing.assert_array_equal(actual, expected)

    def test_the_option_reaches_the_worker(converted):
        folder, projector = random_checkpoint("idefics3"), converted / "mmproj-idefics3.gguf"
        request = {"prompt": "<image>", "multi_modal_data": {"image": PICTURES[0]}}
        with LLM(converted / "idefics3.gguf", mmproj=str(projector), tokenizer=str(folder)) as llm:
            [output] = llm.generate(request, use_tqdm=False)
        assert output.prompt_token_ids == attached(folder, "<image>", PICTURES[:1])[0]
