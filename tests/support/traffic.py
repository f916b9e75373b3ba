"""Ways to talk to a Server that no SDK offers, and to watch it meanwhile."""

import contextlib
import json
import socket
import threading

import psutil

from tests.support.server import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def refusal(response, status=400):
    """The error in OpenAI's envelope."""
    assert response.status_code == status, response.text[:1000]
    error = strict_json(response.text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def data_of(lines):
    """The events of a stream, which must end with [DONE]."""
    *events, last = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert last == "[DONE]"
    return [strict_json(event) for event in events]


def streamed(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    return data_of(response.text.split("\n"))


def connect(server, receive_buffer=None):
    connection = socket.socket()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    return connection


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def send(server, path, receive_buffer=None, **body):
    """A socket with a request on its way, and nothing read yet."""
    connection = connect(server, receive_buffer)
    data = json.dumps(body).encode()
    connection.sendall(head(path, len(data)) + data)
    return connection


def wait_for_load(server, requests):
    wait_until(
        lambda: server.http.get("/load").json()["server_load"] == requests,
        what=f"{requests} live requests",
    )


@contextlib.contextmanager
def paused(server):
    """Holds the worker still. The server must have been told to be patient with it."""
    worker = server.worker
    worker.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()


@contextlib.contextmanager
def capped(server, cpu_seconds, mebibytes):
    """Fails if the front end takes more than this. Its CPU time is fair on a busy machine too."""
    process = psutil.Process(server.process.pid)
    sizes, done = [process.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    started = sum(process.cpu_times()[:2])
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    assert sum(process.cpu_times()[:2]) - started < cpu_seconds
    assert (max(sizes) - sizes[0]) / 2**20 < mebibytes
