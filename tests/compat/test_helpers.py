"""The helpers behind vLLM's paths."""

import socket

import PIL.Image
import pytest
from selfright.config import ModelConfig

from selfright.compat import checkpoints, images, utilities, watermark


def test_a_tokenizer_is_loaded_by_name_with_the_settings_that_lm_eval_passes(smollm):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = checkpoints.get_tokenizer(name, tokenizer_mode="auto", revision=None)
    with_start = checkpoints.get_tokenizer(smollm, add_bos_token=True)
    assert plain.name_or_path == name
    assert with_start.encode("Hello") == [plain.bos_token_id, *plain.encode("Hello")]
    assert plain.encode("a b c", truncation=True, max_length=2) == plain.encode(" b c")
    assert "<|im_start|>" in checkpoints.resolve_chat_template(plain, None, None, model_config=None)
    plain.chat_template = None
    assert checkpoints.resolve_chat_template(plain, None, None, model_config=None) is None
    with pytest.raises(ValueError, match="get_tokenizer's legacy is not supported"):
        checkpoints.get_tokenizer(smollm, legacy=True)


def test_a_model_is_described_without_loading_it(smollm):
    config = ModelConfig(model=smollm, seed=0, dtype="float16")
    assert (config.get_vocab_size(), config.get_hidden_size()) == (49152, 576)
    assert (config.max_model_len, config.runner_type) == (8192, "generate")
    assert config.hf_config == checkpoints.get_config(smollm)


def test_an_image_survives_its_url_with_clear_parts_white():
    picture = PIL.Image.new("RGBA", (2, 1))
    picture.putpixel((1, 0), (9, 8, 7, 255))
    fetched = images.fetch_image(images.encode_image_url(picture, image_mode=None))
    assert fetched.tobytes() == bytes([255, 255, 255, 9, 8, 7])
    with pytest.raises(ValueError, match=r"The image photo\.png cannot be read"):
        images.fetch_image("photo.png")


def test_an_asset_is_fetched_once(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "ASSETS_URL", tmp_path.as_uri())
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "cache"))
    PIL.Image.new("RGB", (3, 2)).save(tmp_path / "sign.jpg")
    assert images.ImageAsset("sign").pil_image.size == (3, 2)
    (tmp_path / "sign.jpg").unlink()
    assert images.ImageAsset("sign").pil_image.size == (3, 2)


def test_an_open_port_can_be_bound():
    socket.create_server(("127.0.0.1", utilities.get_open_port())).close()


def test_philox_gives_its_authors_known_answer():
    counter = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344)
    expected = (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    assert watermark.philox(counter, 0xA4093822, 0x299F31D0) == expected


def test_a_watermark_score_is_the_one_that_vllm_computes():
    found = watermark.GumbelWatermarkDetector(2**40 + 7, 5).detect([n * n % 7 for n in range(30)])
    assert (found.score, found.p_value) == pytest.approx((15.256724439615954, 0.16831225392818694))
    assert (found.num_scored_tokens, found.is_watermarked) == (12, False)
