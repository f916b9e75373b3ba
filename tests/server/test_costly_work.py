"""No grammar or template can take the front end: each has limits, and stops with its client."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.costly import DOUBLING, LOOPS, doubling
from tests.support.server import Server, wait_until
from tests.support.traffic import CHAT, COMPLETIONS, HELLO, capped, post, refusal, send

FLAGS = ("--trust-request-chat-template", "--kv-cache-memory-bytes", "64M")


@pytest.fixture(scope="module")
def trusting(tiny_model):
    limits = ("--chat-template-timeout", 0.3, "--schema-compile-timeout", 1)
    with Server(tiny_model, *FLAGS, *limits) as running:
        yield running


def helpers(server):
    found = []
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "selfright.system.bounded.child" in child.cmdline():
                found.append(child)
    return found


def slow_helpers(server):
    """Those that have worked for longer than a first attempt may."""
    found = []
    for helper in helpers(server):
        with contextlib.suppress(psutil.NoSuchProcess):
            if helper.nice() > psutil.Process().nice() and sum(helper.cpu_times()[:2]) > 0.3:
                found.append(helper)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def helpers_capped(server, cpu_seconds, mebibytes):
    """As `capped`, for the children that do the front end's costly work. Memory is of any one."""
    sizes, done = [0], threading.Event()

    def spent():
        ended = psutil.Process(server.process.pid).cpu_times()[2:4]
        return sum(ended) + sum(sum(helper.cpu_times()[:2]) for helper in helpers(server))

    def watch():
        while not done.wait(0.05):
            for helper in helpers(server):
                with contextlib.suppress(psutil.NoSuchProcess):
                    sizes.append(helper.memory_info().rss)

    before, watcher = spent(), threading.Thread(target=watch)
    watcher.start()
    try:
        with capped(server, cpu_seconds=2, mebibytes=50):
            yield
    finally:
        done.set()
        watcher.join()
    assert spent() - before < cpu_seconds
    assert max(sizes) / 2**20 < mebibytes


def test_a_grammar_that_doubles_forty_times(tiny):
    body = {"prompt": "a", "structured_outputs": {"grammar": DOUBLING}}
    with helpers_capped(tiny, cpu_seconds=12, mebibytes=350):
        error = refusal(tiny.http.post(COMPLETIONS, json=body))
    assert "did not compile within" in error["message"]
    assert error["param"] == "structured_outputs.grammar"


def tagged(**format):
    return {"structural_tag": {"type": "structural_tag", "format": format}}


@pytest.mark.parametrize(
    "constraint",
    [
        {"grammar": f"root ::= a0\n{doubling(40, 'a', ' ::=')}"},
        {"grammar": f"start: <|im_start|> A0\n{doubling(40)}"},
        {"json": {"properties": {f"p{number}": {} for number in range(10_000)}}},
        tagged(
            type="tag",
            begin="<",
            content={"type": "or", "elements": [{"type": "any_text"}] * 10_000},
            end=[str(number) for number in range(10_000)],
        ),
    ],
    ids=["gbnf", "special token", "schema", "structural tag"],
)
@pytest.mark.wide(sample=1)
def test_other_costly_constraints_in_a_chat(trusting, constraint):
    body = {"messages": HELLO, "structured_outputs": constraint}
    with helpers_capped(trusting, cpu_seconds=4, mebibytes=500):
        message = refusal(trusting.http.post(CHAT, json=body))["message"]
    assert "did not compile within" in message or "--max-schema-bytes" in message


@pytest.mark.wide
def test_sixteen_endless_templates_are_refused_while_others_are_served(trusting):
    def endless(number):  # some are padded, to stand in the queue of large requests
        messages = [{"role": "user", "content": "a" * (70_000 * (number % 2))}]
        return trusting.http.post(CHAT, json={"messages": messages, "chat_template": LOOPS})

    with helpers_capped(trusting, cpu_seconds=20, mebibytes=100), ThreadPoolExecutor(16) as pool:
        replies = [pool.submit(endless, number) for number in range(16)]
        wait_until(lambda: any(reply.done() for reply in replies))
        assert post(trusting, CHAT, messages=HELLO, max_tokens=1)["choices"]
        assert post(trusting, "/tokenize", messages=HELLO, padding="a" * 70_000)["count"]
        assert not all(reply.done() for reply in replies)
        for reply in replies:
            assert "0.3 s (--chat-template-timeout)" in refusal(reply.result())["message"]


@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{{ 10 ** (10 ** 10) }}", "--chat-template-timeout"),  # one call into C, while compiling
        ("{{ 'a'.center(10 ** 10) }}", "MiB of memory"),
        ("{% for i in range(20) %}{{ 'a' * (10 ** 6 + i) }}{% endfor %}", "characters"),
        ("a" * (2**20 + 1), "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_other_costly_templates(trusting, template, limit):
    body = {"messages": HELLO, "chat_template": template}
    with helpers_capped(trusting, cpu_seconds=3, mebibytes=200):
        assert limit in refusal(trusting.http.post(CHAT, json=body))["message"]


def test_a_killed_helper_is_replaced(trusting):
    post(trusting, CHAT, messages=HELLO, max_tokens=1)
    for helper in helpers(trusting):
        helper.kill()
    assert post(trusting, CHAT, messages=HELLO, max_tokens=1)["choices"]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.wide(sample=1)
def test_work_stops_with_its_client_and_with_the_server(tiny_model, ending):
    patient = ("--chat-template-timeout", 600, "--shutdown-timeout", 0)
    with Server(tiny_model, *FLAGS, *patient) as server:
        with send(server, CHAT, messages=HELLO, chat_template=LOOPS):
            [helper] = wait_until(lambda: slow_helpers(server))
        wait_until(lambda: is_gone(helper), 5)

        with send(server, CHAT, messages=HELLO, chat_template="{{ 10 ** (10 ** 10) }}") as client:
            wait_until(lambda: slow_helpers(server))
            every_helper = helpers(server)
            server.process.send_signal(ending)
            server.wait_exit(15)
            assert ending == signal.SIGKILL or client.recv(100).startswith(b"HTTP/1.1 503")
            wait_until(lambda: all(map(is_gone, every_helper)), 5)
