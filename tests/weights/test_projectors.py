"""mmproj files that llama.cpp's converter made, against the checkpoints that they came from."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import llama_cpp
from selfright import LLM
from selfright.models.registry import read_checkpoint
from selfright.protocol.errors import CheckpointError
from tests.models.support import build
from tests.models.test_towers import PICTURES, PLACEHOLDERS, attached, our_logprobs
from tests.support.checkpoints import random_checkpoint
from tests.support.wide import wide_only
from tests.weights.gguf_files import write_gguf

# Each recipe, and those of its settings that no published model has and so GGUF cannot hold.
CONVERTED = {
    "idefics3": {},
    "gemma3_vision": {"layer_types": ["sliding_attention", "full_attention"]},
    "mistral3_vision": {},
    "qwen2_5_vl": {"min_pixels": 56**2, "max_pixels": 224**2},
    "qwen3_vl": {"min_pixels": 64**2, "max_pixels": 256**2},
    **dict(wide_only(("qwen3_vl_moe", {"min_pixels": 64**2, "max_pixels": 256**2}))),
}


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


def test_a_file_that_does_not_fit_is_named(converted, tmp_path):
    model, other = converted / "idefics3.gguf", write_gguf(tmp_path / "a.gguf", {})
    unknown = write_gguf(tmp_path / "b.gguf", {}, "clip", {"clip.projector_type": "resampler"})
    for path, projector, message in [
        (model, converted / "mmproj-qwen3_vl.gguf", "is not the projector of .*vision_start"),
        (model, other, "holds no projector"),
        (model, unknown, "'resampler', and --mmproj takes gemma3"),
        (random_checkpoint("llama"), other, "goes with a GGUF file"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            read_checkpoint(path, hf_overrides={"mmproj": str(projector)})


def test_the_option_reaches_the_worker(converted):
    folder, projector = random_checkpoint("idefics3"), converted / "mmproj-idefics3.gguf"
    request = {"prompt": "<image>", "multi_modal_data": {"image": PICTURES[0]}}
    with LLM(converted / "idefics3.gguf", mmproj=str(projector), tokenizer=str(folder)) as llm:
        [output] = llm.generate(request, use_tqdm=False)
    assert output.prompt_token_ids == attached(folder, "<image>", PICTURES[:1])[0]
