"""Each family's images, from the picture and the text to logprobs, against transformers."""

import numpy as np
import PIL.Image
import pytest

from selfright import LLM, SamplingParams
from selfright.media.image_request import read_videos
from selfright.media.images import ImageInputs
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RequestError
from selfright.protocol.image_geometry import AreaGeometry, VideoGeometry
from selfright.text.tokenization.tokenizer import Tokenizer
from tests.models.support import (
    EXACT,
    build,
    logprobs,
    of_next_tokens,
    reported,
    transformers_logprobs,
    transformers_model,
)
from tests.support.checkpoint_recipes import IMAGE_TOKEN
from tests.support.checkpoints import edited_copy, random_checkpoint, reference
from tests.support.pictures import picture
from tests.support.step_loop import Client, sequence, start_loop
from tests.support.wide import wide_only

IN_INT8 = 0.3  # the mean error. Narrow random weights suffer far more than real ones
PICTURES = [picture(30, 70), picture(200, 115)]
VIDEO_TOKEN = 6
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
PLACEHOLDERS = {
    "idefics3": "<image>",
    "qwen3_vl": QWEN_IMAGE,
    "qwen2_5_vl": QWEN_IMAGE,
    "gemma3_vision": "<start_of_image>",
    "mistral3_vision": "[IMG]",
    "gemma4_vision": "<|image|>",
    **dict(wide_only(("qwen3_vl_moe", QWEN_IMAGE), ("gemma4_moe_vision", "<|image|>"))),
}


def attached(folder, text, sources, max_pixels=None, geometry=None):
    tokenizer, geometry = Tokenizer.load(folder), geometry or build(folder).vision.geometry
    inputs = ImageInputs(EngineConfig(model=str(folder)), geometry, tokenizer)
    return inputs.attach(tokenizer.encode(text), sources, 256, max_pixels)


def our_logprobs(folder, tokens, images, **options):
    """Of the prompt's tokens and four more. Steps of 20 tokens cut through the images."""
    client = Client(start_loop(folder, max_num_batched_tokens=20, max_num_seqs=2, **options))
    spec = sequence(1, tokens, 4, {"images": images}, prompt_logprobs=0, logprobs=0, vocab_limit=3)
    [reply] = client.run(spec)
    assert reply.fault is None, reply.fault.traceback
    scored = reply.prompt_logprobs + reply.logprobs
    return tokens + reply.tokens, np.array([entry.logprob for entry in scored])


def their_logprobs(folder, tokens, **inputs):
    import torch

    model = transformers_model(folder)
    ids = torch.tensor([tokens])
    kinds = (ids == IMAGE_TOKEN).int()
    if model.config.model_type.startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = kinds + 2 * (ids == VIDEO_TOKEN)
    elif model.config.model_type == "gemma3":
        inputs["token_type_ids"] = kinds
    return of_next_tokens(transformers_logprobs(model, tokens, **inputs), tokens)


def their_processor(family):
    import transformers

    folder = random_checkpoint(family)
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    names |= {"image_token": "<image_soft_token>"}
    if family.startswith("gemma4"):
        names = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        names |= {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")}
    tokenizer = transformers.TokenizersBackend.from_pretrained(
        folder, pad_token="<pad>", extra_special_tokens=names if family.startswith("gemma") else {}
    )
    kind, images, options = {
        "idefics3": ("Idefics3", "Idefics3", {"image_seq_len": 4}),
        "gemma3": ("Gemma3", "Gemma3", {"image_seq_length": 36}),
        "gemma4": ("Gemma4", "Gemma4", {"video_processor": None, "feature_extractor": None}),
        "qwen3": ("Qwen3VL", "Qwen2VL", {}),
        "qwen2": ("Qwen2_5_VL", "Qwen2VL", {}),
    }[family.partition("_")[0]]

    class Processor(getattr(transformers, f"{kind}Processor")):
        def check_argument_for_proper_class(self, *_):  # its video processor needs torchvision
            pass

    if kind.startswith("Qwen"):
        options["video_processor"] = None
    images = getattr(transformers, f"{images}ImageProcessorPil").from_pretrained(folder)
    return Processor(image_processor=images, tokenizer=tokenizer, **options)


def processed_for_mistral(folder, text, pictures):
    """Its whole processor needs torchvision. The one for images alone does not."""
    import transformers

    processor = transformers.PixtralImageProcessorPil.from_pretrained(folder)
    inputs = processor(images=pictures, patch_size=8, return_tensors="pt")
    first, *pieces = text.split("[IMG]")
    for (height, width), piece in zip(inputs["image_sizes"].tolist(), pieces, strict=True):
        first += "[IMG_BREAK]".join(["[IMG]" * (width // 8)] * (height // 8)) + "[IMG_END]" + piece
    return transformers.TokenizersBackend.from_pretrained(folder)(first).input_ids, inputs


def processed(family, text, pictures, **options):
    if family.startswith("mistral"):
        return processed_for_mistral(random_checkpoint(family), text, pictures)
    inputs = dict(
        their_processor(family)(images=[pictures], text=[text], return_tensors="pt", **options)
    )
    tokens = inputs.pop("input_ids")[0].tolist()
    return tokens, {
        key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))
    }


@pytest.mark.parametrize("family", PLACEHOLDERS)
def test_images_match(family):
    folder, image = random_checkpoint(family), PLACEHOLDERS[family]
    text = f"user\n{image}{image}\nAre they alike?"
    prompt, images = attached(folder, text, PICTURES)
    their_prompt, inputs = processed(family, text, PICTURES)
    assert prompt == their_prompt
    tokens, actual = our_logprobs(folder, prompt, images, dtype="float32")
    expected = their_logprobs(folder, tokens, **inputs)
    assert np.abs(actual - expected).max() < EXACT

    known = len(prompt) - 1
    _, in_int8 = our_logprobs(folder, prompt, images, quantization="int8")
    assert np.abs(in_int8 - expected)[:known].mean() < IN_INT8
    _, turned = attached(folder, text, [PICTURES[0], PICTURES[1].rotate(180)])
    _, other = our_logprobs(folder, prompt, turned, dtype="float32")
    assert np.abs(other - expected)[:known].max() > 0.5


@pytest.mark.parametrize("size", [(1, 1), (33, 32), (9, 500), (500, 251), (64, 64)])
@pytest.mark.parametrize("family", ["idefics3", "mistral3_vision", "gemma4_vision"])
def test_any_shape_is_laid_out_alike(family, size):
    folder, text = random_checkpoint(family), f"a{PLACEHOLDERS[family]}b"
    assert (
        attached(folder, text, [picture(*size)])[0] == processed(family, text, [picture(*size)])[0]
    )


def test_experts_that_are_stored_transposed(tmp_path):
    """As Qwen3-VL's were first published."""
    from safetensors.torch import load_file, save_file

    folder = edited_copy(random_checkpoint("qwen3_moe_stacked"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    turned = {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}
    save_file(tensors | turned, folder / "model.safetensors")
    tokens, expected = reference("qwen3_moe_stacked")
    assert turned and np.abs(logprobs(build(folder), tokens) - expected).max() < EXACT


@pytest.mark.parametrize("family", ["gemma3_vision", *wide_only("qwen3_vl")])
@pytest.mark.parametrize("ranks", ["pipeline_parallel_size", *wide_only("tensor_parallel_size")])
def test_split_over_ranks(family, ranks):
    folder, text = random_checkpoint(family), f"See {PLACEHOLDERS[family]} here."
    _, expected = our_logprobs(folder, *attached(folder, text, PICTURES[1:]), dtype="float32")
    request = {"prompt": text, "multi_modal_data": {"image": PICTURES[1]}}
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, logprobs=0)
    options = {"max_num_batched_tokens": 20, "max_num_seqs": 2, ranks: 2}
    with LLM(folder, dtype="float32", **options) as llm:
        _, actual = reported(llm.generate(request, params, use_tqdm=False)[0])
    assert np.abs(actual[:-1] - expected[:-4]).max() < EXACT


def test_a_request_for_few_pixels_gets_one_tile():
    prompt, images = attached(random_checkpoint("idefics3"), "<image>", PICTURES[1:], 40 * 40)
    theirs, inputs = processed("idefics3", "<image>", PICTURES[1:], size={"longest_edge": 32})
    assert prompt == theirs and len(images) == inputs["pixel_values"].shape[1] == 1


@pytest.mark.parametrize(("family", "size"), [("qwen3_vl", (64, 96)), ("qwen2_5_vl", (56, 84))])
def test_video_matches(family, size):
    """transformers cannot read a video without torchvision, so its frames go in as images."""
    import torch

    folder, processor = random_checkpoint(family), their_processor(family)
    frames = [picture(100 + at, 150).crop((0, 0, 150, 100)) for at in range(5)]
    text = f"<|vision_start|><|video_pad|><|vision_end|>and{QWEN_IMAGE}What moves?"
    [video] = read_videos((frames, {"fps": 4, "frames_indices": [0, 2, 4, 6, 8]}))
    prompt, images = attached(folder, text, [PICTURES[0], video])

    small = [frame.resize(size[::-1], PIL.Image.BICUBIC) for frame in [*frames, frames[-1]]]
    stills = processor.image_processor(images=small, return_tensors="pt")
    _, rows, columns = stills["image_grid_thw"][0].tolist()
    # From [frame, patch, channel, its two equal frames, pixel] to pairs of frames.
    pixels = stills["pixel_values"].view(3, 2, rows * columns, 3, 2, -1)[:, :, :, :, 0]
    inputs = {
        "pixel_values_videos": pixels.permute(0, 2, 3, 1, 4).reshape(3 * rows * columns, -1),
        "video_grid_thw": torch.tensor([[3, rows, columns]]),
        **processor.image_processor(images=PICTURES[:1], return_tensors="pt"),
    }
    tile = "<|video_pad|>" * (rows * columns // 4)
    if family == "qwen3_vl":
        times = processor._calculate_timestamps([0, 2, 4, 6, 8], 4, 2)
        spelled = "".join(f"<{t:.1f} seconds><|vision_start|>{tile}<|vision_end|>" for t in times)
    else:
        spelled, inputs["second_per_grid_ts"] = tile * 3, [1.0]
    still = processor.replace_image_token(inputs, 0)
    texts, _ = processor.get_text_with_replacements([text], [still], [spelled])
    assert [prompt] == processor.tokenizer(texts).input_ids
    tokens, actual = our_logprobs(folder, prompt, images, dtype="float32")
    assert np.abs(actual - their_logprobs(folder, tokens, **inputs)).max() < EXACT


@pytest.mark.parametrize("size", [(10, 700), (90, 20), (100, 150), (1080, 1920)])
def test_frames_are_sized_as_in_transformers(size):
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize

    areas = {"min_pixels": 4096, "max_pixels": 25165824}
    video = VideoGeometry(placeholder=1, frames=2, marks=(2, 3), **areas)
    geometry = AreaGeometry(placeholder=0, token=0, patch=16, merge=2, resample=3, **areas)
    assert geometry.fit_frames(video, 25, *size) == smart_resize(25, *size, factor=32, **areas)


@pytest.mark.parametrize(
    ("family", "given", "message"),
    [
        ("qwen3_vl", 7, "a video file's URL or bytes, or its frames"),
        ("qwen3_vl", np.zeros((0, 8, 8, 3), np.uint8), "from 1 to 768 frames"),
        ("qwen3_vl", (PICTURES, {"fps": 0}), "video.fps"),
        ("qwen3_vl", (PICTURES, {"frames_indices": [1, 1]}), "video.frames_indices"),
        ("qwen3_vl", [PICTURES[0], b"text"], "Video 1: in frame 2, it is not a PNG"),
        ("qwen3_vl", [PICTURES] * 2, "2 video.*1 video placeholder"),
        ("qwen3_vl", [PICTURES] * 5, "5 videos, and the limit is 4"),
        ("qwen2_5_vl", PICTURES[1:] * 400, "brings the prompt to .*context is 256"),
        ("idefics3", PICTURES, "takes no video"),
    ],
)
def test_a_bad_video_is_named(family, given, message):
    with pytest.raises(RequestError, match=message):
        attached(random_checkpoint(family), "<|video_pad|>", read_videos(given))
