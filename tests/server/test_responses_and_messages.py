"""Both APIs on a server that has images, a thinking template, a key and a small store."""

import base64
import io
import signal

import anthropic
import openai
import pytest
from PIL import Image

from tests.support.checkpoints import random_checkpoint
from tests.support.server import Server

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"ignore_eos": True, "min_tokens": 100_000}


@pytest.fixture(scope="module")
def qwen(shared_data, tmp_path_factory):
    template = tmp_path_factory.mktemp("qwen") / "template.jinja"
    source = (shared_data / "templates" / "Qwen3.5-4B.jinja").read_text()
    template.write_text(source.replace("<|image_pad|>", "<file_sep>"))  # the checkpoint's image id
    flags = [
        *("--chat-template", template, "--api-key", "key", "--shutdown-timeout", 0),
        *("--max-response-store-bytes", "16K", "--kv-cache-memory-bytes", "256M"),
        *("--hf-overrides.max_pixels", 2**21),  # the checkpoint's own area is tiny
    ]
    with Server(random_checkpoint("qwen3_5", tokenizer=True), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def responses(qwen):
    with qwen.openai("key") as client:
        yield client.responses


@pytest.fixture(scope="module")
def messages(qwen):
    with anthropic.Anthropic(base_url=qwen.url, api_key="key", max_retries=0) as client:
        yield client.messages


def test_a_wrong_x_api_key_is_an_authentication_error(qwen):
    client = anthropic.Anthropic(base_url=qwen.url, api_key="wrong", max_retries=0)
    with client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.create(model="", max_tokens=1, messages=HI)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_thinking_follows_each_apis_switch_and_default(responses, messages):
    def first_block(**options):
        return messages.create(model="", max_tokens=3, messages=HI, **options).content[0].type

    def first_item(**options):
        return responses.create(input="Hi", max_output_tokens=3, **options).output[0].type

    assert first_block() == first_block(thinking={"type": "disabled"}) == "text"
    assert first_block(output_config={"effort": "high"}) == "text"
    assert first_block(thinking={"type": "adaptive"}) == "thinking"
    assert first_item() == first_item(reasoning={"effort": "low"}) == "reasoning"
    assert first_item(reasoning={"effort": "none"}) == "message"


def test_an_image_reaches_the_model_alike_through_both(responses, messages):
    def answers(colour):
        file = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(file, "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        source = {"type": "base64", "media_type": "image/png", "data": data}
        turns = [{"role": "user", "content": [{"type": "image", "source": source}]}]
        greedy = {"temperature": 0}
        message = messages.create(model="", max_tokens=6, messages=turns, extra_body=greedy)
        part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
        response = responses.create(
            input=[{"role": "user", "content": [part]}],
            reasoning={"effort": "none"},
            max_output_tokens=6,
            **greedy,
        )
        counted = messages.count_tokens(model="", messages=turns).input_tokens
        assert counted == response.usage.input_tokens
        assert message.content[0].text == response.output_text
        return response.output_text

    assert answers("red") != answers("blue")


def test_a_photo_keeps_its_pixels_unless_the_request_shrinks_it(qwen, responses, messages):
    file = io.BytesIO()
    Image.new("RGB", (1536, 1024)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    url = f"data:image/png;base64,{data}"
    source = {"type": "base64", "media_type": "image/png", "data": data}
    turns = [{"role": "user", "content": [{"type": "image", "source": source}]}]
    smaller = {"mm_processor_kwargs": {"max_pixels": 384 * 256}}

    def in_chat(extra=None, **image):
        content = [{"type": "image_url", "image_url": {"url": url, **image}}]
        body = {"messages": [{"role": "user", "content": content}], **(extra or {})}
        body["chat_template_kwargs"] = {"enable_thinking": False}
        return qwen.http.post("/tokenize", json=body, headers={"x-api-key": "key"}).json()["count"]

    text = in_chat() - 48 * 32
    assert 0 < text < 100 and in_chat(smaller) == text + 12 * 8
    assert text + 200 < in_chat(detail="low") <= text + 256
    assert messages.count_tokens(model="", messages=turns).input_tokens == in_chat()
    counted = messages.count_tokens(model="", messages=turns, extra_body=smaller)
    assert counted.input_tokens == in_chat(smaller)
    part = {"type": "input_image", "image_url": url, "detail": "low"}
    response = responses.create(
        input=[{"role": "user", "content": [part]}],
        reasoning={"effort": "none"},
        max_output_tokens=1,
    )
    assert response.usage.input_tokens == in_chat(detail="low")


def test_a_role_that_the_template_lacks_is_named(qwen):
    with qwen.openai("key") as client, pytest.raises(openai.BadRequestError, match="'human'"):
        client.chat.completions.create(model="", messages=[*HI, {"role": "human", "content": "?"}])


def test_the_store_forgets_what_was_least_recently_used(responses):
    def create(text="Hi", **options):
        return responses.create(input=text, max_output_tokens=1, **options).id

    used, unused = create(), create()
    for _ in range(12):
        responses.retrieve(used)
        create()
    huge = " something" * 1700
    too_large = create(huge)
    assert responses.create(input=huge, max_output_tokens=1).store is False
    assert responses.retrieve(used).id == used
    for gone in (unused, too_large):
        with pytest.raises(openai.NotFoundError, match="--max-response-store-bytes"):
            responses.retrieve(gone)
    with pytest.raises(openai.BadRequestError, match="--max-response-store-bytes"):
        create(huge, background=True)


def test_running_background_responses_are_bounded_and_never_dropped(responses):
    def start():
        return responses.create(input=" something" * 900, background=True, extra_body=ENDLESS)

    first = start()
    with pytest.raises(openai.InternalServerError, match="--max-response-store-bytes") as refusal:
        start()
    assert refusal.value.status_code == 503
    assert responses.cancel(first.id).status == "cancelled"
    responses.delete(start().id)


def test_a_stream_that_is_cut_short_ends_in_each_apis_error_event(qwen, responses, messages, spec):
    """This stops the server, so it comes last."""
    first = responses.create(input="Hi", stream=True, extra_body=ENDLESS)
    second = messages.create(
        model="", max_tokens=10**6, messages=HI, stream=True, extra_body=ENDLESS
    )
    qwen.process.send_signal(signal.SIGTERM)
    events = []
    with pytest.raises(openai.APIError):
        events.extend(event.to_dict() for event in first)
    assert (events[-1]["type"], events[-1]["response"]["status"]) == ("response.failed", "failed")
    spec.validate(events[-1], "ResponseStreamEvent")
    with pytest.raises(anthropic.APIStatusError) as failure:
        list(second)
    assert failure.value.body["error"]["type"] == "overloaded_error"
