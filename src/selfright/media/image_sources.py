"""Turns an image's URL into its bytes, reaching only the hosts and files that the flags allow."""

from __future__ import annotations

import base64
import contextlib
import http.client
import os
import socket
import stat
import threading
import time
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit

from selfright import __version__
from selfright.protocol.config import EngineConfig
from selfright.protocol.errors import RequestError

FETCH_SECONDS = 10.0  # for one image, redirects included
MAX_REDIRECTS = 5
_MAX_URL_LENGTH = 8192
_REDIRECTS = (301, 302, 303, 307, 308)


def read_url(url: str, config: EngineConfig) -> bytes:
    if url[:5].lower() == "data:":
        return _read_data(url, config)
    parts = _split(url)
    if parts.scheme == "file":
        return _read_file(parts, config)
    if parts.scheme in ("http", "https"):
        return _download(url, config)
    raise RequestError("its URL must start with data:, https:, http: or file:")


def check_size(size: int, config: EngineConfig) -> None:
    if size > config.max_image_bytes:
        raise RequestError(
            f"it is larger than the limit of {config.max_image_bytes:,} bytes (--max-image-bytes)"
        )


def _split(url: str) -> SplitResult:
    if len(url) > _MAX_URL_LENGTH:
        raise RequestError(
            f"its URL is longer than {_MAX_URL_LENGTH} characters, and does not start with data:"
        )
    try:
        return urlsplit(url)
    except ValueError as error:
        raise RequestError(f"its URL is malformed ({error})") from None


def _read_data(url: str, config: EngineConfig) -> bytes:
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("a data URL must have the form data:image/png;base64,DATA")
    try:
        # Some encoders break lines, and some leave out the padding.
        letters = payload.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
    except UnicodeEncodeError:
        raise RequestError("its data is not valid base64") from None
    check_size(len(letters) * 3 // 4, config)
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise RequestError("its data is not valid base64") from None


def _read_file(url: SplitResult, config: EngineConfig) -> bytes:
    if config.allowed_local_media_path is None:
        raise RequestError("local files are read only from under --allowed-local-media-path")
    try:
        path = Path(os.path.realpath(unquote(url.path)))
    except ValueError:
        raise RequestError("its path is malformed") from None
    allowed = os.path.realpath(config.allowed_local_media_path)
    if url.netloc not in ("", "localhost") or not path.is_relative_to(allowed):
        raise RequestError("its file is not under --allowed-local-media-path")
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        with open(path, "rb", opener=lambda at, flags: os.open(at, flags | os.O_NONBLOCK)) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                raise RequestError("it is not a plain file")
            data = file.read(config.max_image_bytes + 1)
    except OSError as error:
        raise RequestError(f"its file cannot be read ({error.strerror})") from None
    check_size(len(data), config)
    return data


def _download(url: str, config: EngineConfig) -> bytes:
    deadline = time.monotonic() + FETCH_SECONDS
    allowed = {domain.lower() for domain in config.allowed_media_domains}
    for _ in range(MAX_REDIRECTS + 1):
        parts = _split(url)
        if parts.scheme not in ("http", "https"):
            raise RequestError("it redirects to a URL that is not http or https")
        if parts.hostname not in allowed:
            raise RequestError(
                f"its host, {parts.hostname!r}, is not one of --allowed-media-domains. "
                "Send it as a data URL, or allow the host"
            )
        try:
            data, location = _get(parts, deadline, config)
            if location is None:
                return data
            url = urljoin(url, location)
        except RequestError:
            raise
        except TimeoutError:
            raise RequestError(
                f"it did not arrive from {parts.hostname} within {FETCH_SECONDS:g} s"
            ) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise RequestError(
                f"it cannot be fetched from {parts.hostname} ({type(error).__name__}: {error})"
            ) from None
    raise RequestError(f"it redirects more than {MAX_REDIRECTS} times")


def _get(url: SplitResult, deadline: float, config: EngineConfig) -> tuple[bytes, str | None]:
    """The body, or else where to look next."""
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    port = url.port or kind.default_port
    connection = kind(url.hostname or "", port, timeout=max(deadline - time.monotonic(), 0.001))
    with contextlib.closing(connection):
        connection.connect()
        # A socket's timeout restarts with every byte, so a slow drip needs cutting off.
        cutoff = threading.Timer(deadline - time.monotonic(), _shut_down, [connection.sock])
        cutoff.start()
        try:
            return _exchange(connection, url, config)
        finally:
            cutoff.cancel()
            if time.monotonic() >= deadline:
                raise TimeoutError


def _exchange(
    connection: http.client.HTTPConnection, url: SplitResult, config: EngineConfig
) -> tuple[bytes, str | None]:
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = {"User-Agent": f"selfright/{__version__}"}
    connection.request("GET", quote(target, safe="%/:=&?~+!$,;'@()*[]"), headers=headers)
    with connection.getresponse() as response:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            return b"", location
        if response.status != 200:
            raise RequestError(f"{url.hostname} answered with status {response.status}")
        check_size(response.length or 0, config)
        data = bytearray()
        while chunk := response.read(2**16):
            data += chunk
            check_size(len(data), config)
    return bytes(data), None


def _shut_down(connected: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
