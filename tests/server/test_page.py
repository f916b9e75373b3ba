"""The live page and the API's reference, in a real browser."""

import contextlib
import json
import re
import time

import pytest

from selfright.server.app import ROUTES
from selfright.server.operations.samples import SAMPLES
from tests.support.server import Server, wait_until
from tests.support.traffic import CHAT, paused, wait_for_load
from tests.support.wide import wide_only, wide_test

KEY = "s3cret-ü"
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>bold</b> &amp;'
FLAGS = ("--api-key", KEY, "--root-path", "/llm", "--reasoning-parser", "qwen3")
SMALL = ("--kv-cache-memory-bytes", "16M", "--threads", 1)
# One pixel.
PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de"
    "0000000c49444154789c63f8cfc0000003010100c9fe92ef0000000049454e44ae426082"
)


@pytest.fixture(scope="module")
def site(tiny_model):
    with Server(tiny_model, *FLAGS, *SMALL, env={"SELFRIGHT_FREEZE_TIMEOUT": "600"}) as server:
        server.http.headers = {"x-api-key": KEY.encode()}
        yield server


@contextlib.contextmanager
def opened(browser, url, **options):
    """It must throw nothing, and ask no other server."""
    with browser.new_page(**options) as page:
        page.set_default_timeout(60_000)
        asked, thrown = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: thrown.append(error))
        page.goto(url)
        yield page
        assert not thrown and all(each.startswith(url) for each in asked)


def give_key(page, key=KEY):
    page.fill("#key", key)
    page.press("#key", "Enter")


@pytest.fixture(scope="module")
def tab(browser, site):
    with opened(
        browser, f"{site.url}/llm", permissions=["clipboard-read", "clipboard-write"]
    ) as page:
        for key in ("wrong", KEY):
            page.wait_for_selector("#key")
            assert page.locator("#model option").count() == 0
            assert all(page.is_disabled(name) for name in ("#message", "#send", "#attach"))
            give_key(page, key)
        page.wait_for_selector("#state:text('Ready')")
        yield page


@pytest.fixture
def page(tab):
    """Unlocked and empty, with its options open. Tests share it, since a new one costs a second."""
    if tab.is_enabled("#clear"):
        tab.click("#clear")
    tab.evaluate("""() => {
        document.getElementById("composer").reset();
        document.getElementById("options").open = true;
    }""")
    return tab


def force(page, reply):
    page.fill("#extra", json.dumps({"structured_outputs": {"choice": [reply]}}))


def send(page, message=None):
    """The messages that were sent."""
    if message is not None:
        page.fill("#message", message)
    with page.expect_request("**/chat/completions") as sent:
        page.press("#message", "Enter")
    return sent.value.post_data_json["messages"]


def settled(page):
    page.wait_for_selector("#transcript[aria-busy=false]")
    return page.locator(".user, .content").all_text_contents()


def focused(page):
    return page.evaluate("document.activeElement.id")


def test_a_reply_streams_through_a_kill_and_its_markup_is_text(page, site):
    text = " ".join(f"{MARKUP} {number}" for number in range(12))
    page.fill("#max-tokens", "2000")
    worker = site.worker
    worker.suspend()
    force(page, f"<think>{MARKUP}</think>{text}")
    send(page, MARKUP)

    def part_shown():
        worker.resume()
        time.sleep(0.01)
        worker.suspend()
        return page.text_content(".content")

    part = wait_until(part_shown)
    assert text.startswith(part) and len(part) < len(text)
    worker.kill()

    assert settled(page) == [MARKUP, text]
    assert page.text_content(".reasoning .text") == MARKUP and page.is_hidden(".reasoning .text")
    assert page.locator("#transcript :is(img, script, b)").count() == 0
    assert page.evaluate("window.ran") is None
    page.wait_for_selector("#restarts li:has-text('SIGKILL'):has-text('recovered in')")
    assert page.locator(".chart .restart").count() == page.locator(".chart").count() == 6
    page.wait_for_selector(".chart:first-child .scale :last-child:not(:text-is('peak 0'))")
    assert '/page/status HTTP/1.1" 200' not in site.log


def test_a_double_click_sends_once_and_the_keyboard_keeps_its_place(page, site):
    force(page, "Aye.")
    page.fill("#message", "One")
    with paused(site):
        page.dblclick("#send")
        wait_for_load(site, 1)
    assert settled(page) == ["One", "Aye."] and focused(page) == "message"

    with paused(site):
        page.fill("#message", "Two")
        for key in ("Tab", "Enter", "Tab", "Enter"):  # Send, and then Stop
            page.keyboard.press(key)
            assert focused(page) in (("send", "stop") if key == "Tab" else ("message",))
    assert settled(page) == ["One", "Aye."] and page.input_value("#message") == "Two"
    page.click("#clear")
    assert not settled(page) and focused(page) == "message"
    page.click("#notice button")
    assert settled(page) == ["One", "Aye."]


def test_the_request_holds_what_the_page_shows_after_a_stop_or_a_failure(page, site):
    force(page, "Aye.")
    with paused(site):
        send(page, "First")
        page.fill("#message", "A draft")
        page.dblclick("#stop")
    assert not settled(page)
    page.route("**/chat/completions", lambda route: route.abort(), times=1)
    send(page)
    assert not settled(page)
    sent = send(page)
    assert [*(message["content"] for message in sent), "Aye."] == settled(page)
    assert settled(page) == ["First\n\nA draft", "Aye."]

    # A reply that breaks off is kept, and Retry replaces it.
    half = {"choices": [{"delta": {"content": "Half"}}]}
    page.route(
        "**/chat/completions", lambda r: r.fulfill(body=f"data: {json.dumps(half)}\n"), times=1
    )
    send(page, "Second")
    assert settled(page)[2:] == ["Second", "Half"]
    with page.expect_request("**/chat/completions") as again:
        page.click("button:text('Retry'):visible")
    shown = settled(page)
    assert [m["content"] for m in again.value.post_data_json["messages"]] == shown[:-1]
    assert shown[2:] == ["Second", "Aye."]


def test_markdown_is_rendered_and_copied_and_stays_over_a_reload(page):
    code = "if a < b:\n    print('<b>**x**</b>')"
    reply = (
        "## Plan\n2. **Row** to `the_pier`\n   - *slowly*, snake_case_name\n\n3. Moor\n"
        f"```python\n{code}\n```\n> [chart](https://sea.example/a) [x](javascript:alert(1))\n\n"
        "| a | b |\n|---|---|\n| 2 * 3 * 4 | ![p](https://sea.example/p.png) |"
    )
    force(page, reply)
    send(page, "How?")
    settled(page)
    page.fill("#message", "Unsent")
    page.reload()
    page.wait_for_selector("#state:text('Ready')")

    def texts(selector):
        return page.locator(f".content {selector}").all_text_contents()

    assert texts("> :is(h4, ol[start='2'], figure, blockquote, .table)") == texts("> *")
    assert texts("ol > li :is(strong, code, ul em)") == ["Row", "the_pier", "slowly"]
    assert len(texts("ol > li")) == 2 and texts("pre") == [code]
    assert texts("a") == ["chart", "p"] and texts("td") == ["2 * 3 * 4", "p"]
    assert not texts(":is(img, b)") and len(texts("em")) == 1
    for selector, copied in (("figure .copy", code), (".foot .copy", reply)):
        page.click(selector)
        page.wait_for_selector(f"{selector}:text('Copied')")
        assert page.evaluate("navigator.clipboard.readText()") == copied
    assert [message["content"] for message in send(page)] == ["How?", reply, "Unsent"]
    settled(page)
    almost_a_fence = "~" * 20_000 + "`"  # a pattern that backtracked would freeze the page
    render = """text => import("./page/markdown.js").then(({ showMarkdown }) => {
        const shown = document.createElement("div");
        return showMarkdown(shown, text) ?? shown.firstChild.tagName;
    })"""
    assert page.evaluate(render, almost_a_fence) == "P"


def test_a_tool_call_takes_its_result_on_a_narrow_screen(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.select_option("#tool-choice", "auto")
    call = {"name": "tide_times", "arguments": {"port": "<i>Poole</i>"}}
    force(page, f"<tool_call>{json.dumps(call)}</tool_call>")
    send(page, "Tides?")
    page.fill(".call input", "12:00")
    assert page.text_content(".call .code") == 'tide_times({"port": "<i>Poole</i>"})'

    force(page, "At noon.")
    with page.expect_request("**/chat/completions") as sent:
        page.press(".call input", "Enter")
    _, calling, result = sent.value.post_data_json["messages"]
    assert (result["tool_call_id"], result["content"]) == (calling["tool_calls"][0]["id"], "12:00")
    assert settled(page)[-1] == "At noon."
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("max-tokens", "0"),
        ("temperature", "1e9"),
        *wide_only(("extra", "{"), ("extra", '{"top_p": 7}')),
    ],
)
def test_a_bad_option_is_opened_with_its_error(page, field, value):
    page.fill(f"#{field}", value)
    page.click("#options summary")
    page.fill("#message", "Again")
    page.click("#send")
    page.wait_for_selector("#option-error:not(:empty)")
    assert focused(page) == field and page.get_attribute(f"#{field}", "aria-invalid") == "true"
    assert not settled(page) and page.input_value("#message") == "Again"


@pytest.mark.wide
def test_a_restarted_server_is_unreachable_and_then_current(browser, tiny_model):
    with Server(tiny_model, *SMALL) as first, opened(browser, first.url) as page:
        first.worker.kill()
        page.wait_for_selector("#restarts li:has-text('SIGKILL')")
        first.stop()
        page.wait_for_selector("#state:text('Server unreachable')")
        send(page, "Anyone?")
        page.wait_for_selector("#notice:text('Server unreachable')")
        assert page.is_hidden("#figures")

        with Server(tiny_model, *SMALL, "--port", first.port, "--served-model-name", "second"):
            page.wait_for_selector("#state:text('Ready')")
            assert (page.text_content("#notice"), page.input_value("#model")) == ("", "second")
            assert page.locator("#restarts li").count() == 1
            page.wait_for_selector(".chart:first-child b:text-is('0')")
            page.click("#options summary")
            page.fill("#max-tokens", "1")
            assert len(send(page)) == 1
            page.wait_for_selector(".assistant .note:has-text('1 token ·')")
            page.wait_for_selector(".chart:nth-child(3) .scale :last-child:not(:text-is('peak 0'))")
            for chart in ("first-child", "nth-child(3)"):  # of a rate, and of a time
                path = page.get_attribute(f".chart:{chart} .line", "d")
                assert re.fullmatch(r"M[\d.]+,100.0( [HV][\d.]+)+", path) and "V9.1" in path


@wide_test
def test_the_menu_picks_a_model_and_the_list_loads_one(browser, pool):
    with opened(browser, pool.url) as page:
        page.wait_for_selector("#models li:has-text('broken') .state.failed")
        assert page.input_value("#model") == "chat"
        page.select_option("#model", "rerank")
        page.wait_for_selector("#hint:has-text('does not chat')")
        assert page.is_disabled("#message")
        pool.http.post("/models/unload", json={"model": "embed"})
        page.click("[aria-label='Load embed']")
        page.wait_for_selector("#models li:has-text('embed') .state.loaded")
        page.select_option("#model", "other")
        send(page, "Hello")
        page.wait_for_selector("#notice:has-text('--skip-tokenizer-init')")


@wide_test
def test_an_image_is_sent_and_a_recording_becomes_text(browser, tiny):
    """The tiny model takes neither, so its status and the transcript are supplied here."""

    def with_more_models(route):
        status = tiny.http.get("/page/status").json()
        [model] = status["models"]
        speech = model | {"name": "ears", "names": ["ears"], "purpose": "transcribe"}
        route.fulfill(json=status | {"models": [speech, model | {"takes_images": True}]})

    def attach(name, kind):
        page.set_input_files("#files", {"name": name, "mimeType": kind, "buffer": PNG})

    with opened(browser, tiny.url) as page:
        page.wait_for_selector("#state:text('Ready')")
        assert page.is_disabled("#attach")
        attach("a.wav", "audio/wav")
        page.wait_for_selector("#notice:has-text('needs a speech model')")
        page.route("**/page/status", with_more_models)
        page.route("**/audio/transcriptions", lambda r: r.fulfill(json={"text": " What is it?"}))
        page.wait_for_selector("#attach:enabled")
        attach("a.png", "image/png")
        page.wait_for_selector("#attached img")
        attach("a.wav", "audio/wav")
        wait_until(lambda: page.input_value("#message"))
        [image, text] = send(page)[0]["content"]
        assert image["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
        assert text == {"type": "text", "text": "What is it?"}
        page.wait_for_selector("#notice.error:has-text('image')")  # refused, and given back
        assert page.evaluate("document.querySelector('#attached img').naturalWidth") == 1
        page.unroute_all(behavior="wait")


def test_the_reference_asks_for_the_key_and_sends_its_sample(browser, site):
    with opened(browser, f"{site.url}/llm") as page:
        page.click("nav a")
        page.wait_for_url("**/llm/docs")
        give_key(page)
        route = page.locator(".route", has=page.locator(f".code:text-is('POST {CHAT}')"))
        route.locator("summary").click()
        route.locator("button").click()
        route.locator("pre", has_text="chat.completion").wait_for()
        assert route.locator("pre").text_content().startswith("HTTP 200")


@pytest.mark.wide
def test_every_sample_for_a_model_is_accepted(pool):
    for route in ROUTES:
        sample = SAMPLES[route.bodies[0]] if route.bodies and not route.form else {}
        if sample.get("model", "") is None and route.path != "/classify":  # none here has a head
            pools = route.handler.__module__.startswith("selfright.server.pooling")
            reply = pool.http.post(route.path, json=sample | {"model": "embed" if pools else None})
            assert reply.status_code == 200, (route.path, reply.text)
