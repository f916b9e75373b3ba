"""Requests with images, from preprocessing to logprobs, against transformers."""

import numpy as np
import openai
import PIL.Image
import PIL.ImageDraw
import pytest

from selfright import LLM, SamplingParams
from selfright.weights.hub.resolution import resolve
from tests.models.support import (
    EXACT,
    ROUNDED,
    of_next_tokens,
    reported,
    transformers_logprobs,
    transformers_model,
)
from tests.support.checkpoint_recipes import IMAGE_TOKEN
from tests.support.checkpoints import edited_copy, random_checkpoint
from tests.support.pictures import data_url, encoded, picture
from tests.support.server import Server, wait_until
from tests.support.traffic import connect, head
from tests.support.wide import WIDE

# One is enlarged, and one reduced to more patches a side than the tower has learned places for.
PICTURES = [picture(30, 70), picture(400, 230)]
PARAMS = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, prompt_logprobs=0, logprobs=0)


def expected_logprobs(folder, tokens, pictures):
    import torch
    from transformers import AutoModelForImageTextToText, Qwen2VLImageProcessorPil

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(images=pictures, return_tensors="pt")
    kinds = (torch.tensor([tokens]) == IMAGE_TOKEN).int()
    everything = transformers_logprobs(model, tokens, mm_token_type_ids=kinds, **inputs)
    return of_next_tokens(everything, tokens)


@pytest.fixture(scope="module")
def chat_model(shared_data, tmp_path_factory):
    """With Qwen3.5's own template, and its image markers in the place of three spare tokens."""
    folder = tmp_path_factory.mktemp("vision") / "model"
    edited_copy(random_checkpoint("qwen3_5", tokenizer=True), folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (folder / name).read_text()
        text = text.replace("<repo_name>", "<|vision_start|>").replace(
            "<file_sep>", "<|image_pad|>"
        )
        (folder / name).write_text(
            text.replace("<reponame>", "<|vision_end|>").replace("<filename>", "<|video_pad|>")
        )
    template = shared_data / "templates" / "Qwen3.5-4B.jinja"
    (folder / "chat_template.jinja").symlink_to(template)
    return folder


def generate(llm, pictures):
    prompt = [9, 3, IMAGE_TOKEN, 4, 70, 80, 3, IMAGE_TOKEN, 4, *range(100, 120)]
    request = {"prompt_token_ids": prompt, "multi_modal_data": {"image": pictures}}
    return reported(llm.generate(request, PARAMS, use_tqdm=False)[0])


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.wide(sample=1)
def test_multi_modal_data(family):
    folder = random_checkpoint(family)
    # Steps of 20 tokens cut through the larger image.
    options = {"max_num_batched_tokens": 20, "max_num_seqs": 2, "skip_tokenizer_init": True}
    with LLM(folder, dtype="float32", **options) as llm:
        tokens, actual = generate(llm, PICTURES)
        _, other = generate(llm, [PICTURES[0], PICTURES[1].rotate(180)])
    expected = expected_logprobs(folder, tokens, PICTURES)
    assert np.abs(actual - expected).max() < EXACT
    assert np.abs(other - expected).mean() > 0.1


def test_the_default_precision():
    folder = random_checkpoint("qwen3_5")
    with LLM(folder, skip_tokenizer_init=True) as llm:
        tokens, actual = generate(llm, PICTURES)
    assert np.abs(actual - expected_logprobs(folder, tokens, PICTURES)).mean() < 0.15


def test_chat_through_the_server(chat_model):
    from transformers import AutoTokenizer

    def messages(*urls):
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return [{"role": "user", "content": [*images, {"type": "text", "text": "Compare them."}]}]

    urls = [data_url(encoded(image)) for image in PICTURES]
    with Server(chat_model, "--dtype", "float32", "--max-bytes-in-flight", "200K") as server:

        def ask(*urls):
            return server.openai().chat.completions.create(
                model=server.model,
                messages=messages(*urls),
                max_tokens=8,
                temperature=0,
                logprobs=True,
                extra_body={"return_token_ids": True, "ignore_eos": True},
            )

        reply = ask(*urls)
        with pytest.raises(openai.BadRequestError, match=r"Image 2: .*not a PNG"):
            ask(urls[0], data_url(b"not an image"))
        with pytest.raises(openai.BadRequestError, match="--allowed-media-domains"):
            ask(f"{server.url}/health")
        # The same tokens over other pixels must not come from the prefix cache.
        turned = ask(urls[0], data_url(encoded(PICTURES[1].rotate(180))))
        again = ask(*urls)
        with connect(server) as other:  # with it, a small file's pixels pass the bytes in flight
            other.sendall(head("/v1/completions", 60_000) + bytes(50_000))
            blank = data_url(encoded(PIL.Image.new("RGB", (256, 256))))
            body = {"messages": messages(blank), "max_tokens": 1}
            wait_until(
                lambda: server.http.post("/v1/chat/completions", json=body).status_code == 503
            )
        frames = ",".join(url.partition(",")[2] for url in urls[:1] * 3)
        video = {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}
        clips = [
            server.openai().chat.completions.create(
                model=server.model,
                messages=[{"role": "user", "content": [part]}],
                max_tokens=1,
                extra_body={"return_token_ids": True},
            )
            for part in (video, {"type": "video", "video": urls[:1] * 3, "fps": 0.5})
        ]

    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    text = tokenizer.apply_chat_template(
        messages(*urls), add_generation_prompt=True, tokenize=False
    )
    before, between, after = text.split("<|image_pad|>")
    text = before + "<|image_pad|>" * 8 + between + "<|image_pad|>" * 60 + after
    assert reply.prompt_token_ids == tokenizer(text).input_ids

    for clip, seconds in zip(clips, ("1.0", "4.0"), strict=True):
        assert f"<{seconds} seconds><|vision_start|><|video_pad|>" in tokenizer.decode(
            clip.prompt_token_ids
        )

    def logprobs(reply):
        return [entry.logprob for entry in reply.choices[0].logprobs.content]

    tokens = reply.prompt_token_ids + reply.choices[0].token_ids
    expected = expected_logprobs(chat_model, tokens, PICTURES)[-8:]
    assert np.abs(logprobs(reply) - expected).max() < EXACT
    assert logprobs(again) == logprobs(reply) != logprobs(turned)


if WIDE:

    @pytest.mark.parametrize("dtype", ["float32", "auto"])
    def test_smolvlm_reads_a_word(dtype):
        import transformers

        folder = resolve("HuggingFaceTB/SmolVLM-256M-Instruct")
        sign = PIL.Image.new("RGB", (480, 240), "white")
        PIL.ImageDraw.Draw(sign).text((240, 120), "HARBOUR", "black", anchor="mm", font_size=80)
        question = {"type": "text", "text": "What word is written in the image?"}
        chat = [{"role": "user", "content": [{"image_pil": sign, "detail": "low"}, question]}]
        params = SamplingParams(max_tokens=12, temperature=0, prompt_logprobs=0, logprobs=0)
        with LLM(folder, max_model_len=256, dtype=dtype) as llm:
            [output] = llm.chat(chat, params, use_tqdm=False)
        assert "HARBOUR" in output.outputs[0].text.upper()

        processor = transformers.AutoProcessor.from_pretrained(folder)
        chat[0]["content"][0] = {"type": "image"}
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(
            text=text, images=[sign], size={"longest_edge": 512}, return_tensors="pt"
        )
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        tokens, actual = reported(output)
        theirs = transformers_logprobs(
            transformers_model(folder), tokens, pixel_values=inputs["pixel_values"]
        )
        errors = np.abs(actual - of_next_tokens(theirs, tokens))
        print(
            f"{output.outputs[0].text!r}: mean error {errors.mean():.5f}, most {errors.max():.5f}"
        )
        assert errors.max() < EXACT if dtype == "float32" else errors.mean() < ROUNDED
