"""The live page, in a real browser."""

import json
import time

import pytest

from tests.support.server import Server, wait_until

KEY = "s3cret-ü"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b> &amp;'


@pytest.fixture(scope="module")
def site(tiny_model):
    flags = ("--api-key", KEY, "--root-path", "/llm", "--reasoning-parser", "qwen3")
    env = {"SELFRIGHT_FREEZE_TIMEOUT": "600"}
    with Server(tiny_model, *flags, "--kv-cache-memory-bytes", "16M", env=env) as server:
        yield server


@pytest.fixture
def page(browser, site):
    """Unlocked, with its options open. It must throw nothing, and ask no other server."""
    page = browser.new_page()
    page.set_default_timeout(60_000)
    asked, thrown = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: thrown.append(error))
    page.goto(f"{site.url}/llm")
    for key in ("wrong", KEY):
        page.wait_for_selector("#key")
        assert page.locator("#model option").count() == 0
        page.fill("#key", key)
        page.press("#key", "Enter")
    page.wait_for_selector("#state:text('Ready')")
    page.click("#options summary")
    yield page
    assert not thrown and all(url.startswith(f"{site.url}/llm") for url in asked)
    page.close()


def ask(page, message, forced):
    page.fill("#extra", json.dumps({"structured_outputs": {"choice": [forced]}}))
    page.fill("#message", message)
    page.press("#message", "Enter")


def test_a_reply_streams_through_a_kill_and_its_markup_is_text(page, site):
    text = " ".join(f"{MARKUP} {number}" for number in range(12))
    page.fill("#max-tokens", "2000")
    worker = site.worker
    worker.suspend()
    ask(page, MARKUP, f"<think>{MARKUP}</think>{text}")

    def part_shown():
        worker.resume()
        time.sleep(0.01)
        worker.suspend()
        return page.text_content(".content")

    part = wait_until(part_shown)
    assert text.startswith(part) and len(part) < len(text)
    worker.kill()

    page.wait_for_selector(".assistant .note:text('first after')")
    assert page.text_content(".content") == text
    assert page.text_content(".user") == page.text_content(".reasoning .text") == MARKUP
    assert page.locator("#transcript :is(img, script, b)").count() == 0
    assert page.evaluate("window.ran") is None
    page.wait_for_selector("#restarts li:has-text('SIGKILL'):has-text('recovered in')")
    assert page.locator(".chart .restart").count() == page.locator(".chart").count() == 6
    assert page.text_content(".chart .scale span:last-child") != "peak 0"
    assert '/page/status HTTP/1.1" 200' not in site.log


def test_a_tool_call_takes_its_result_and_an_error_is_shown(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.select_option("#tool-choice", "auto")
    call = {"name": "tide_times", "arguments": {"port": "<i>Poole</i>"}}
    ask(page, "Tides?", f"<tool_call>{json.dumps(call)}</tool_call>")
    page.wait_for_selector(".call input")
    assert page.text_content(".call .code") == 'tide_times({"port": "<i>Poole</i>"})'

    page.fill("#extra", '{"guided_choice": ["At noon."]}')
    page.fill(".call input", "12:00")
    with page.expect_request("**/chat/completions") as sent:
        page.press(".call input", "Enter")
    _, calling, result = sent.value.post_data_json["messages"]
    assert (result["tool_call_id"], result["content"]) == (calling["tool_calls"][0]["id"], "12:00")
    page.wait_for_selector(".content:text('At noon.')")
    page.wait_for_selector("#send")

    page.fill("#temperature", "1e9")
    ask(page, "Again", "x")
    assert "temperature" in page.text_content(".note.error")
    assert page.input_value("#message") == "Again"
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
