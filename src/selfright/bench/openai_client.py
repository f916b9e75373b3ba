"""A small client for any OpenAI-compatible server, which the command-line tools share."""

from __future__ import annotations

import http.client
import json
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from selfright.protocol.errors import ConfigError, RequestFailedError
from selfright.system.streams import printable

_SILENCE_SECONDS = 600


class OpenAIClient:
    """`flag` is the option that gave the URL. A URL with no path gets `root`."""

    def __init__(
        self, url: str, api_key: str | None, flag: str = "--url", root: str = "/v1"
    ) -> None:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError(
                f"{flag} must be like http://localhost:8000{root}; got {url!r}."
            ) from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("The API key must be printable ASCII on one line.")
        self._url = parts._replace(path=parts.path.rstrip("/") or root).geturl()
        self._api_key = api_key
        self._flag = flag
        local = parts.hostname in ("localhost", "127.0.0.1", "::1")  # which no proxy can reach
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if local else None)
        )

    def models(self, route: str = "models") -> dict[str, str]:
        """Each served name, and where its weights came from if the server says."""
        with self._open(route) as reply:
            listed = json.load(reply)["data"]
            if not listed:
                raise ValueError
            return {str(model["id"]): str(model.get("root") or model["id"]) for model in listed}

    def stream(self, route: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The reply's chunks, as they come. Each has a list of `choices`, which may be empty."""
        with self._open(route, body | {"stream": True}) as reply:
            for line in reply:
                if not line.startswith(b"data:"):
                    continue
                if line[5:].strip() == b"[DONE]":
                    return
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise RequestFailedError(f"The reply broke off: {_message(line[5:])}")
                yield chunk | {"choices": [dict(choice) for choice in chunk.get("choices") or ()]}
        raise RequestFailedError("The server closed the connection in the middle of its reply.")

    @contextmanager
    def _open(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        url = f"{self._url}/{route.lstrip('/')}"
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with self._opener.open(request, timeout=_SILENCE_SECONDS) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            advice = " Give the server's key with --api-key." if error.code == 401 else ""
            message = _message(error.read(2**16))
            raise RequestFailedError(f"{url} answered {error.code}: {message}{advice}") from None
        except (OSError, http.client.HTTPException) as error:
            raise RequestFailedError(
                f"{url} did not answer: {getattr(error, 'reason', error)}. Start a server with "
                f"`selfright serve MODEL`, or name a running one with {self._flag}."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestFailedError(
                f"{url} does not answer as an OpenAI server does. Check {self._flag}."
            ) from None


def _message(body: bytes) -> str:
    try:
        text = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = body[:200].decode(errors="replace")
    return printable(text)
